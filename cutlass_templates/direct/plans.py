"""From a call's tensors to its tuned kernel. A warm call is one lookup and one launch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates import settings
from cutlass_templates.direct import folding, problem_inference
from cutlass_templates.direct.problem_inference import Variant
from cutlass_templates.errors import TooFewSMsError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.binding import bind
from cutlass_templates.runtime.cusparselt import from_semi_structured
from cutlass_templates.runtime.program import Outputs, Plan, Program, remember
from cutlass_templates.runtime.switches import sum_order
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem
from cutlass_templates.spec.signature import result_shape
from cutlass_templates.tune import api, loop, winners
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import Row

#: By the signature of a call: its plan, and the order in which the plan takes its named inputs.
_plans: dict[Any, tuple[Plan, tuple[str, ...]]] = {}
#: By the problem that was tuned, the GPU and the order of summation.
_programs: dict[tuple[GemmProblem, torch.device, Order], Program] = {}
recorder.on_switch += [_plans.clear, _programs.clear]


def run(
    a: torch.Tensor,
    weights: Sequence[Any],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
    variant: Variant,
    extras: Collection[str] = (),
    order: Order | None = None,
) -> Sequence[torch.Tensor]:
    """`inputs` holds the extras too. The default `order` follows torch's switches."""
    signature = tensors.signature((a, *weights, *inputs.values(), *(outs or ())))
    order = order or sum_order(a.dtype)
    key = (epilogue, out_dtype, len(weights), variant, order, tuple(inputs), signature)
    if (entry := _plans.get(key)) is None:
        rest = (outs, out_dtype, variant, extras)
        if len(weights) == 1 and isinstance(weights[0], SparseSemiStructuredTensor):
            return run(a, [from_semi_structured(weights[0])], epilogue, inputs, *rest)
        is_quantized = problem_inference.QUANTIZED in dict(variant)
        problem_inference.check_operands(a, weights, epilogue, is_quantized)
        if (is_quantized or not extras) and folding.needs_folding(a, weights[0]):
            return _run_folded(a, weights, epilogue, inputs, *rest)
        problem = problem_inference.describe(a, weights, epilogue, inputs, *rest)
        names = tuple(each.name for each in problem.inputs[1 + len(weights) :])
        ordered = (a, *weights, *[inputs[name] for name in names])
        bind(problem, ordered, outs)  # bad input is refused before anything is tuned
        program, is_final = _program(problem, a.device, order)
        entry = (program.plan(ordered, outs), names)
        if is_final:
            remember(_plans, key, entry)
    plan, names = entry
    try:
        return plan((a, *weights, *[inputs[name] for name in names]), outs)
    except TooFewSMsError:
        return run(a, weights, epilogue, inputs, outs, out_dtype, variant, extras, "unsplit")


def _run_folded(
    a: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
    variant: Variant,
    extras: Collection[str],
) -> Sequence[torch.Tensor]:
    graph = problem_inference.graph_of(epilogue)
    a, weights, inputs, product_shape = folding.fold(a, weights, graph, inputs)
    if outs is None:
        results = run(a, weights, epilogue, inputs, None, out_dtype, variant, extras)
        return folding.unfolded(results, graph, product_shape)
    problem_inference.check_output_count(outs, graph)
    flat = []
    for i, out in enumerate(outs):
        own = graph.stored_domain(i).dims
        shape = result_shape(own, product_shape)
        tensors.check_output("out", tensors.require_tensor("out", out), shape)
        flat.append(out.detach().reshape(result_shape(own, (*a.shape[:-1], product_shape[-1]))))
    results = run(a, weights, epilogue, inputs, flat, out_dtype, variant, extras)
    for out, result in zip(outs, results, strict=True):
        if out.data_ptr() != result.data_ptr():  # its strides allowed no view
            out.detach().copy_(result.view(out.shape))
    return outs


def _program(problem: GemmProblem, device: torch.device, order: Order) -> tuple[Program, bool]:
    """A program for any M, and whether it is the tuned one."""
    sizes = problem.sizes()
    is_empty = not all(sizes.values())
    template = api.template_for(problem, device)
    if problem.operand_alignment < TMA_ALIGNMENT_BYTES and not winners.is_known(template):
        # A workload need not give alignments, and any kernel can serve through a copy.
        aligned = api.template_for(replace(problem, operand_alignment=TMA_ALIGNMENT_BYTES), device)
        if winners.is_known(aligned):
            problem, template = aligned.problem, aligned
    if not is_empty:
        if order == "repeatable":  # which size came first must not decide the bits
            problem = problem.with_sizes({x: winners.bucket(sizes[x]) for x in ("batch", "m")})
        else:
            problem = problem.with_sizes(winners.representative(template))
        recorder.note(Row.of(problem, sum_order=order))
        if program := _programs.get((problem, device, order)):
            return program, True
        template = api.template_for(problem, device, order=order)

    is_final = True
    if is_empty:
        winner = template.generate()
    elif driver.is_capturing(device.index) and not settings.frozen():
        result = loop.stored(template)
        winner, is_final = (result.winner, True) if result else (template.generate(), False)
    else:
        winner = api.tuned(template, device, "none" if recorder.targets() else None)
    program = winner.request._program.for_any_size
    return (
        remember(_programs, (problem, device, order), program) if is_final else program
    ), is_final
