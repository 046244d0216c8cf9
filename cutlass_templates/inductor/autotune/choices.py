"""Adds our best kernel to Inductor's own autotune choices for mm, addmm and bmm."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch

from cutlass_templates import compat, log
from cutlass_templates.bench.neighbours import returning_memory
from cutlass_templates.bench.timer import require_time
from cutlass_templates.codegen import torch_ops
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.compat import (
    ExternKernelCaller,
    SubgraphChoiceCaller,
    TritonTemplateCaller,
    V,
    config,
    get_algorithm_selector_cache,
)
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import benchmark, precedents, selection, triton_search
from cutlass_templates.inductor.autotune.calibration import BaselineChoices, cublas_among
from cutlass_templates.inductor.autotune.outcome import Outcome, Route
from cutlass_templates.inductor.fallback import (
    falling_back,
    require_usable,
    require_worth_building,
)
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.lowering import custom_ops, dispatch
from cutlass_templates.inductor.passes import minor, recording
from cutlass_templates.inductor.passes.epilogue import CHOICE_OPS, can_be_a_choice
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.epilogue.ir import Builder, Kind
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.workload import recorder

Kept = Callable[[Sequence[Any]], list[Any]]


def _without_triton(choices: Sequence[Any]) -> list[Any]:
    return [x for x in choices if not isinstance(x, TritonTemplateCaller | SubgraphChoiceCaller)]


def _hint(size: Any) -> int:
    value = sympy.sympify(size)
    if not value.is_Integer:
        shape_env = V.graph.sizevars.shape_env
        known = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val
        value = V.graph.sizevars.simplify(value).xreplace(known)
    if not sympy.sympify(value).is_Integer:
        raise CantImplementError("a size depends on the data")
    return int(value)


def _layout(node: Any) -> shapes.Operand:
    layout = node.get_layout()
    return [*map(_hint, layout.size)], [*map(_hint, layout.stride)], _hint(layout.offset)


def _bias_kind(bias: Any) -> Kind:
    """Dynamo makes sizes of 1 constants, so the hints hold for every call."""
    shape, strides, _ = _layout(bias)
    varies = [size != 1 and stride != 0 for size, stride in zip(shape, strides, strict=True)]
    rows, cols = [False, False, *varies][-2:]
    return ("m,n" if cols else "m") if rows else ("n" if cols else "")


def _problem(kernel_inputs: Any) -> tuple[GemmProblem, list[Any]]:
    """The problem, and the nodes that our kernel reads."""
    *bias, a, b = kernel_inputs.nodes()
    for operand in (a, b):
        # Inductor would choose a computed operand's strides later, and we would have to copy it.
        if compat.is_storage_and_layout(operand):
            compat.as_storage_and_layout(operand, freeze=True)
    problem = shapes.plain_problem(_layout(a), _layout(b), a.get_dtype())
    require_worth_building(problem, kernel_inputs.device())
    problem = replace(problem, out_dtype=shapes.dtype_name(kernel_inputs.out_dtype()))
    if not bias:
        return problem, [a, b]
    alpha, beta = (kernel_inputs.get_scalar(name) for name in ("alpha", "beta"))
    builder = Builder(problem.graph.is_wide)
    result = torch_ops.scaled_product(builder, "acc", alpha, beta)
    if beta == 0:
        return replace(problem, epilogue=unparse(builder.finish([result]))), [a, b]
    term = torch_ops.scaled(builder, builder.input("x0", _bias_kind(bias[0])), beta)
    epilogue = unparse(builder.finish([builder.op("add", result, term)]))
    dtypes = {"x0": shapes.dtype_name(bias[0].get_dtype())}
    return replace(problem, epilogue=epilogue, input_dtypes=dtypes), [*bias, a, b]


class _Choice(ExternKernelCaller):  # type: ignore[misc]
    """Our kernel among Inductor's choices."""

    def __init__(
        self,
        ours: CUTLASSTemplateCaller,
        spec: str,
        inputs: Sequence[Any],
        layout: Any,
        others: BaselineChoices,
        on_win: Callable[[], object],
    ) -> None:
        dispatch.PLAIN_CHOICE.ordered_kwargs_for_cpp_kernel = ()
        super().__init__(dispatch.PLAIN_CHOICE, inputs, layout, {"spec": spec})
        self.name = ours.name
        self.description = str(ours.config)
        self.others = others
        self._on_win = on_win
        self._input_count = len(inputs)

    def benchmark(self, *args: torch.Tensor, out: torch.Tensor) -> float:
        inputs = args[-self._input_count :]
        with falling_back(self.name, []):
            ms = self.others.our_ms(self.name, partial(self.to_callable(), out=out), inputs)
            return require_time(float(super().benchmark(*inputs, out=out)) if ms is None else ms)
        return math.inf

    def output_node(self) -> Any:
        self._on_win()
        output = super().output_node()
        custom_ops.with_import(output.data.data)
        return output


class Choices:
    """Stands in front of the thread's own choices handler, and adds to it only while active."""

    def __init__(self, inner: Any, is_active: Callable[[], bool]) -> None:
        self._inner = inner
        self._is_active = is_active
        self._last_node: Any = None
        #: Which of Inductor's choices the last GEMM keeps.
        self._kept: Kept = list

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def get_template_configs(
        self, kernel_inputs: Any, templates: Any, op_name: str, *args: Any, **kwargs: Any
    ) -> list[Any]:
        theirs = list(
            self._inner.get_template_configs(kernel_inputs, templates, op_name, *args, **kwargs)
        )
        # Inductor turns its search off while it lowers a choice of its own, such as decompose-K.
        searches = config.max_autotune or config.max_autotune_gemm
        if op_name not in CHOICE_OPS or not searches or not self._is_active():
            return theirs
        with falling_back(op_name, []), returning_memory():
            return self._with_ours(kernel_inputs, theirs)
        return theirs

    def _with_ours(self, kernel_inputs: Any, theirs: list[Any]) -> list[Any]:
        if recorder.targets():
            return _record(kernel_inputs, theirs)
        if _is_for_the_pass(kernel_inputs):
            return theirs
        # From torch 2.13 on, one addmm asks several times. The first time includes cuBLAS.
        asking = (
            id(V.graph),
            id(V.graph.current_node),
            [id(x) for x in kernel_inputs.nodes()[-2:]],
        )
        if asking == self._last_node:
            return self._kept(theirs)
        self._last_node, self._kept = asking, list
        ours, self._kept = _offer(kernel_inputs, theirs)
        return [*self._kept(theirs), *filter(None, [ours])]


def _is_for_the_pass(kernel_inputs: Any) -> bool:
    """Such a GEMM has been timed by the pass."""
    m = kernel_inputs.nodes()[-2].get_size()[-2]
    return not can_be_a_choice() or not sympy.sympify(m).is_Integer


def _title(kernel_inputs: Any) -> str:
    a, b = kernel_inputs.nodes()[-2:]
    sizes = V.graph.sizevars.optimization_hints([*a.get_size()[:-1], *b.get_size()[:-3:-1]])
    return f"{'x'.join(map(str, sizes))} {shapes.dtype_text(a.get_dtype())}"


def _record(kernel_inputs: Any, theirs: list[Any]) -> list[Any]:
    """Notes the GEMM, and spares Inductor a search whose result would be thrown away."""
    with contextlib.suppress(CantImplementError):
        if not _is_for_the_pass(kernel_inputs):
            recording.note_plain(Task(_problem(kernel_inputs)[0]))
    return cublas_among(theirs) if "ATEN" in config.max_autotune_gemm_backends.upper() else theirs


def _times(outcome: Outcome | None) -> dict[str, float]:
    return {"ours_us": outcome.ours_us, "stock_us": outcome.stock_us} if outcome else {}


def _offer(kernel_inputs: Any, theirs: Sequence[Any]) -> tuple[_Choice | None, Kept]:
    """Our choice, if it beats cuBLAS, and which of Inductor's should meet it."""
    node, device = V.graph.current_node, kernel_inputs.device()
    entry = report.take(node)
    # Other nodes become GEMMs only now, as a 1x1 convolution does.
    earlier = entry if entry and nodes.is_gemm(node) else Decision(gemm=_title(kernel_inputs))
    reasons: list[str] = []

    def record(*notes: str, **fields: Any) -> None:
        nonlocal entry
        kept = map(report.as_passed_over, earlier.notes) if "kernel" in fields else earlier.notes
        unique = tuple(dict.fromkeys([*kept, *notes]))
        entry = report.revise(entry, [node], Decision(gemm=earlier.gemm, notes=unique, **fields))

    with falling_back(node, reasons), minor.effort_for([node]):
        require_usable(device)
        problem, inputs = _problem(kernel_inputs)
        task = Task(problem)
        found = selection.compare(
            task, benchmark.Against.CUBLAS if cublas_among(theirs) else None, device
        )
        ours, outcome = found.ours, found.outcome
        race = precedents.Race((task,), device, against=benchmark.Against.CUBLAS)
        kept = _without_triton if triton_search.is_needless_for(node, task, outcome) else list
        if outcome and not outcome.is_won:
            precedents.remember(race)
            record("we are no faster than cuBLAS", **_times(outcome))
            log.logger().info(
                "%s: left to the baseline, as we are no faster than cuBLAS; %s", task, outcome
            )
            return None, kept
        record("another of Inductor's choices is faster", **_times(outcome))
        log.logger().info(
            "%s: %s joins Inductor's choices; %s", task, ours, outcome or "not compared with cuBLAS"
        )

        others = BaselineChoices(outcome)

        def on_win() -> None:
            precedents.remember(race)
            fused = None if problem.graph.is_identity else problem.epilogue
            record(fused=fused, kernel=ours.name, config=str(ours.config), **_times(others.outcome))
            log.logger().info("%s: %s wins among Inductor's choices", task, ours)

        spec = dispatch.make_spec(task, [Route(math.inf, ours)])
        layout = kernel_inputs.output_layout(flexible=False)
        choice = _Choice(ours, spec, inputs, layout, others, on_win)
        return choice, (lambda _: []) if task.is_forced else kept
    record(*reasons)
    return None, list


def _with_ours_last(choices: list[Any]) -> list[Any]:
    """Inductor times its choices in order, and ours is scaled from the best of the others."""
    ours = [choice for choice in choices if isinstance(choice, _Choice)]
    others = [choice for choice in choices if not isinstance(choice, _Choice)]
    for choice in ours:
        choice.others.watch(others)
    return [*others, *ours]


def install(is_active: Callable[[], bool]) -> None:
    """Puts `Choices` in front of this thread's handler, once."""
    if not isinstance(V.choices, Choices):
        V.set_choices_handler(Choices(V.choices, is_active))
    V.choices._last_node = None
    if _with_ours_last not in (selector := get_algorithm_selector_cache()).preprocessing_fns:
        selector.add_preprocessing_fn(_with_ours_last)
