"""`backend="cutlass"` and `ct.inductor_options()`. Both come down to one graph pass.

The pass is loaded on first use, so that a torch which lacks a private name still compiles.
"""

import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._inductor import config

from cutlass_templates import log, settings
from cutlass_templates.errors import InvalidInputError


def _graph_pass() -> ModuleType | None:
    try:
        return importlib.import_module("cutlass_templates.inductor.graph_pass")
    except (ImportError, AttributeError) as error:
        if settings.strict():
            raise
        log.warn_once(
            f"leaving GEMMs to stock Inductor: this release does not work with torch "
            f"{torch.__version__} ({error})",
            topic="torch's release",
        )
        return None


def inductor_options(
    mode: str | None = "max-autotune", options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Options that add our kernels to `torch.compile`'s default backend.

    Args:
        mode: One of torch.compile's modes, which torch does not take beside `options`.
        options: More Inductor options. A `post_grad_custom_post_pass` among them is kept.
    """
    modes = torch._inductor.list_mode_options()
    if mode is not None and mode not in modes:
        raise InvalidInputError(f"unknown mode {mode!r}; use one of {', '.join(modes)}")
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    result = dict(modes[mode or "default"]) | given
    if graph_pass := _graph_pass():
        result |= graph_pass.options_beside(result, given)
    return result


class _Backend:
    __name__ = "cutlass"

    def __init__(self) -> None:
        self._uses_cuda_graphs = False

    def __call__(
        self,
        gm: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **_others: Any,
    ) -> Any:
        patches = inductor_options(mode, options)
        self._uses_cuda_graphs |= patches.get("triton.cudagraphs", config.triton.cudagraphs)
        if graph_pass := _graph_pass():
            return graph_pass.compile_graph(gm, example_inputs, patches)
        return torch._inductor.compile(gm, list(example_inputs), patches)

    def reset(self) -> None:
        if self._uses_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
