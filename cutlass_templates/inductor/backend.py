"""`backend="cutlass"` and `ct.inductor_options()`. Both come down to the same graph passes.

These are loaded on first use, so that a torch which lacks a private name still compiles.
"""

import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from cutlass_templates import compat, log, settings
from cutlass_templates.errors import InvalidInputError


def _post_grad() -> ModuleType | None:
    """None if this release of torch lacks something that the pass needs."""
    try:
        if missing := compat.missing():
            raise ImportError(f"it lacks {', '.join(missing)}")
        return importlib.import_module("cutlass_templates.inductor.post_grad")
    except (ImportError, AttributeError) as error:
        if settings.strict():
            raise
        log.warn_once(
            f"leaving GEMMs to plain Inductor: this release does not work with torch "
            f"{torch.__version__} ({error})",
            topic="torch's release",
        )
        return None


def _asked_for(
    mode: str | None, options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's options with those of the mode, and without."""
    modes = compat.list_mode_options()
    if mode is not None and mode not in modes:
        raise InvalidInputError(f"unknown mode {mode!r}; use one of {', '.join(modes)}")
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return dict(modes[mode or "default"]) | given, given


def inductor_options(
    mode: str | None = "max-autotune", options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Options that add our kernels to `torch.compile`'s default backend.

    Args:
        mode: One of torch.compile's modes, which torch does not take beside `options`.
        options: More Inductor options. A `post_grad_custom_post_pass` among them is kept.
    """
    result, given = _asked_for(mode, options)
    if post_grad := _post_grad():
        result |= post_grad.options_beside(result, given)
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
        self._uses_cuda_graphs |= patches.get("triton.cudagraphs", compat.config.triton.cudagraphs)
        if post_grad := _post_grad():
            effort = "default" if post_grad.autotunes(_asked_for(mode, options)[0]) else "fast"
            return post_grad.compile_graph(gm, example_inputs, patches, effort)
        return compat.inductor_compile(gm, list(example_inputs), patches)

    def reset(self) -> None:
        if self._uses_cuda_graphs:
            compat.reset_cudagraph_trees()


backend = _Backend()
