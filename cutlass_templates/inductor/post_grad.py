"""Our graph passes as Inductor sees them, and the compilation that survives their failure."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from cutlass_templates import compat, settings
from cutlass_templates.bench.neighbours import returning_memory
from cutlass_templates.build.files import digest
from cutlass_templates.build.package import source_hash
from cutlass_templates.codegen.families import registered, registry
from cutlass_templates.compat import (
    CustomGraphPass,
    InductorError,
    compile_fx,
    compile_fx_inner,
    config,
)
from cutlass_templates.inductor import cache_artifacts
from cutlass_templates.inductor import fresh_cache as _  # noqa: F401  (joins fresh_cache)
from cutlass_templates.inductor.autotune import choices, descent, ptxas
from cutlass_templates.inductor.fallback import (
    falling_back,
    give_memory_back,
    report_failure,
    retry_token,
)
from cutlass_templates.inductor.loss import returned_logits, unaligned_logits
from cutlass_templates.inductor.loss import rewrite as loss_rewrite
from cutlass_templates.inductor.passes import (
    attention_masks,
    dispatch_combine,
    early_b,
    fusion,
    gradient_rows,
    mm_plus_mm,
    padding,
    recording,
    row_masks,
)
from cutlass_templates.inductor.passes.rollback import Checkpoint
from cutlass_templates.inductor.task import sum_order_for
from cutlass_templates.runtime.isolation.supervisor import keeping_workers
from cutlass_templates.workload import recorder

_PASS = "post_grad_custom_post_pass"
_JOINT_PASS = "joint_custom_post_pass"
#: This module calls one of torch's deprecated functions as it times choices.
_AUTOTUNER = r"torch\._inductor\.select_algorithm"
#: torch tells a pass of this class whether the graph is for inference. 2.11 has no such class.
_INFERENCE_AWARE: Any = compat.CustomInferenceAwareGraphPass
#: The graphs on which another pass manager has run our pass.
_hosted: WeakSet[torch.fx.Graph] = WeakSet()


def _passes(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,) if setting else ()


def _is_active() -> bool:
    return any(isinstance(each, CutlassPass) for each in _passes(getattr(config, _PASS)))


def _sum_orders() -> list[str]:
    return [sum_order_for(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]


@dataclass(frozen=True)
class CutlassPass(_INFERENCE_AWARE or CustomGraphPass):  # type: ignore[misc]
    """Runs on every forward and backward graph, just before the same thread lowers it."""

    #: The user's own passes, which run first.
    chained: tuple[Any, ...] = ()

    def __call__(self, graph: torch.fx.Graph, is_inference: bool = False) -> None:
        for each in self.chained:
            if _INFERENCE_AWARE and isinstance(each, _INFERENCE_AWARE):
                each(graph, is_inference=is_inference)
            else:
                each(graph)
        mm_plus_mm.keep_alphas(graph)
        checkpoint, failures = Checkpoint(graph), list[str]()
        with falling_back("the graph", failures), keeping_workers(), returning_memory():
            cache_artifacts.merge_loaded()
            if not _is_active():
                _hosted.add(graph)
            choices.install(lambda: _is_active() or compat.V.graph.graph in _hosted)
            (recording.note_graph if recorder.targets() else fusion.fuse)(graph)
        if failures:
            checkpoint.restore(failures[0])

    def uuid(self) -> str | None:
        """None turns Inductor's graph cache off, for a recording or a chained pass with no uuid."""
        theirs = [
            each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.chained
        ]
        with falling_back("the graph cache", []):
            if all(theirs) and not recorder.targets():
                return digest(*self._identity(), [*map(repr, theirs)])
        return None

    @staticmethod
    def _identity() -> tuple[object, ...]:
        chosen = (settings.effort(), settings.force(), settings.strict(), settings.families())
        # Another cache or compiler, or a cache that is no longer frozen, may give other decisions.
        own = digest([*map(str, settings.cache_dirs())], settings.frozen(), registry.fingerprint())
        machine = cache_artifacts.graph_key(own, retry_token())
        return source_hash(), chosen, _sum_orders(), registered.fingerprints(), machine


@dataclass(frozen=True)
class JointPass(CustomGraphPass):  # type: ignore[misc]
    """Runs on a graph while its forward and any backward are still one."""

    #: The user's own passes, which run first.
    chained: tuple[Any, ...] = ()

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.chained:
            each(graph)
        if _is_active():
            with falling_back("the graph", []):
                dispatch_combine.simplify(graph)
        if _is_active() and compat.is_training(graph) and not recorder.targets():
            with falling_back("the graph", []), returning_memory():
                attention_masks.drop_in_training(graph)

    def uuid(self) -> str | None:
        return CutlassPass(self.chained).uuid()


def autotunes(options: Mapping[str, Any]) -> bool:
    """Whether the user, with these options, asks Inductor to search for GEMMs."""
    return any(options.get(x, getattr(config, x)) for x in ("max_autotune", "max_autotune_gemm"))


def options_beside(present: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What we add to the options that are `present`: those of a mode, and those `given`."""
    ptxas.share_with_workers()
    descent.install()
    cache_artifacts.merge_loaded()
    added: dict[str, Any] = {}
    if "unsplit" in _sum_orders():
        # These change the graph with M: they pad a GEMM, and turn one row's into a sum.
        added |= {"shape_padding": False, "coordinate_descent_tuning": False}
    searches = autotunes(present)
    if not searches:
        added |= {"max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}
        added |= {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
        warnings.filterwarnings("ignore", "TypedStorage", UserWarning, _AUTOTUNER)
    added = {name: value for name, value in added.items() if name not in given}
    if not searches:
        # Inductor takes choices only when it autotunes. Its own stay those of this mode.
        added["max_autotune_gemm"] = True
    for option, ours in ((_PASS, CutlassPass), (_JOINT_PASS, JointPass)):
        theirs = _passes(present.get(option, getattr(config, option)))
        if not any(isinstance(each, ours) for each in theirs):
            added[option] = ours(theirs)
    return added


def _compile_or_leave(
    gm: torch.fx.GraphModule, *args: Any, padded_widths: Collection[int], **kwargs: Any
) -> Any:
    """Compiles a forward or backward graph. If that fails with us, it is tried without."""
    if kwargs.get("is_backward"):
        gradient_rows.mark(gm.graph, padded_widths)
    if kwargs.get("is_inference"):
        padding.free_outputs(gm.graph)
        early_b.mark_parameters(gm.graph, kwargs.get("static_input_idxs") or ())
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
        checkpoint.restore(
            f"left to the baseline, since Inductor met a {type(failure).__name__} with us"
        )
        module.recompile()
    passes = _passes(getattr(config, _PASS))
    theirs = [
        x for each in passes for x in (each.chained if isinstance(each, CutlassPass) else [each])
    ]
    with config.patch({_PASS: theirs if len(theirs) > 1 else next(iter(theirs), None)}):
        compiled = compile_fx_inner(gm, *args, **kwargs)  # an error here is the baseline's own
    report_failure("the graph", failure)
    return compiled


def compile_graph(
    gm: torch.fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any], effort: str
) -> Any:
    """`effort` holds unless the user has set one, also for a backward graph that compiles later."""
    inner = partial(_compile_or_leave, padded_widths=unaligned_logits.among(example_inputs))
    with settings.usual_effort(effort):
        with falling_back("the graph", []), returning_memory(), config.patch(options):
            row_masks.move_to_results(gm)
        with keeping_workers(), returning_memory(), config.patch(options):
            returned = loss_rewrite.fuse_losses(gm) + unaligned_logits.detach(gm)
        compiled = compile_fx(gm, example_inputs, settings.usual_effort(effort)(inner), options)
    return returned_logits.with_gradients(compiled, returned)
