"""`backend="cutlass"` and `ct.inductor_options()`. Both come down to one graph pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import InductorError

from cutlass_templates import settings
from cutlass_templates.bench.neighbours import returning_memory
from cutlass_templates.build.files import digest
from cutlass_templates.build.package import source_hash
from cutlass_templates.codegen.families import FAMILIES
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.inductor import choices, fusion, ptxas, recording
from cutlass_templates.inductor import templates as _  # noqa: F401  (joins fresh_cache)
from cutlass_templates.inductor.fallback import (
    give_memory_back,
    leaving_to_stock,
    report_failure,
    retry_token,
)
from cutlass_templates.inductor.rollback import Checkpoint
from cutlass_templates.runtime.supervisor import keeping_workers
from cutlass_templates.workload import recorder

_PASS = "post_grad_custom_post_pass"


def _passes(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,) if setting else ()


def _is_active() -> bool:
    return any(isinstance(each, CutlassPass) for each in _passes(getattr(config, _PASS)))


@dataclass(frozen=True)
class CutlassPass(CustomGraphPass):  # type: ignore[misc]
    """Runs on every forward and backward graph, just before the same thread lowers it."""

    #: The user's own passes, which run first.
    chained: tuple[Any, ...] = ()

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.chained:
            each(graph)
        checkpoint, failures = Checkpoint(graph), list[str]()
        with leaving_to_stock("the graph", failures), keeping_workers(), returning_memory():
            choices.install(_is_active)
            (recording.note_graph if recorder.targets() else fusion.fuse)(graph)
        if failures:
            checkpoint.restore(failures[0])

    def uuid(self) -> str | None:
        """None turns Inductor's graph cache off, for a recording or a chained pass with no uuid."""
        theirs = [
            each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.chained
        ]
        with leaving_to_stock("the graph cache", []):
            if all(theirs) and not recorder.targets():
                return digest(*self._identity(), [*map(repr, theirs)])
        return None

    @staticmethod
    def _identity() -> tuple[object, ...]:
        compilers = [family.fingerprint() for family in FAMILIES.values()]
        caches = [*map(str, settings.cache_dirs())]
        chosen = (
            settings.effort(),
            settings.force(),
            settings.frozen(),
            settings.strict(),
            settings.families(),
            caches,
        )
        return source_hash(), chosen, compilers, retry_token()


def inductor_options(
    mode: str | None = "max-autotune", options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Options that add our kernels to `torch.compile`'s default backend.

    Args:
        mode: One of torch.compile's modes, which torch does not take beside `options`.
        options: More Inductor options. A `post_grad_custom_post_pass` among them is kept.
    """
    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise InvalidInputError(f"unknown mode {mode!r}; use one of {', '.join(modes)}")
    ptxas.share_with_workers()
    result = dict(modes[mode or "default"])
    result |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    if not any(result.get(x, getattr(config, x)) for x in ("max_autotune", "max_autotune_gemm")):
        # Inductor keeps a table only when it autotunes. Stock stays what this mode would run.
        result["max_autotune_gemm"] = True
        result.setdefault("max_autotune_gemm_backends", "ATEN")
        result.setdefault("max_autotune_conv_backends", "ATEN")
    theirs = _passes(result.get(_PASS, getattr(config, _PASS)))
    if not any(isinstance(each, CutlassPass) for each in theirs):
        result[_PASS] = CutlassPass(theirs)
    return result


def _compile_or_leave(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles a forward or backward graph. If that fails with us, it is tried without."""
    modules = [each for each in gm.modules() if isinstance(each, torch.fx.GraphModule)]
    checkpoints = [Checkpoint(each.graph) for each in modules]
    try:
        with keeping_workers(), returning_memory():
            return compile_fx_inner(gm, *args, **kwargs)
    except InductorError as error:
        if settings.strict():
            raise
        failure = error.inner_exception
    give_memory_back(failure)
    for module, checkpoint in zip(modules, checkpoints, strict=True):
        checkpoint.restore(f"left to stock, since Inductor met a {type(failure).__name__} with us")
        module.recompile()
    passes = _passes(getattr(config, _PASS))
    theirs = [
        x for each in passes for x in (each.chained if isinstance(each, CutlassPass) else [each])
    ]
    with config.patch({_PASS: theirs if len(theirs) > 1 else next(iter(theirs), None)}):
        compiled = compile_fx_inner(gm, *args, **kwargs)  # an error here is stock's own
    report_failure("the graph", failure)
    return compiled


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
        return compile_fx(gm, example_inputs, _compile_or_leave, config_patches=patches)

    def reset(self) -> None:
        if self._uses_cuda_graphs:
            reset_cudagraph_trees()


backend = _Backend()
