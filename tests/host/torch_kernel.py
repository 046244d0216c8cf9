"""Does in torch, on the CPU, what a kernel would do for a plan."""

import ctypes
import struct
from dataclasses import replace

import torch

from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.sparse import SparseWeight
from cutlass_templates.spec.launch import APPEND_FORMAT, CONDITIONAL
from tests.drawn import groups
from tests.drawn.decoding import weights_of


def _view(value, view):
    if isinstance(value, SparseWeight):
        return value.to_dense()
    return value.as_strided(*view) if view else value


def viewed(arguments, values, binding):
    """By name, each as the kernel addresses it."""
    pairs = zip(arguments, values, strict=False)
    return {x.name: _view(value, binding.views.get(x.field)) for x, value in pairs}


def _spread(scales, like, rows, cols):
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(cols, -1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def products_of(problem, inputs):
    results = []
    for weight in (each for each in problem.inputs[1:] if each.role == "operand"):
        a, b = inputs["a"].double(), inputs[weight.name].double()
        if problem.block_scales:
            a = a * _spread(inputs["a_blocks"], a, 1, 128)
            b = b * _spread(inputs["b_blocks"], b, 128, int(problem.block_scales[:-4]))
        if norm := problem.graph.norm:
            gain = inputs[norm.gain].double() + norm.offset if norm.gain else 1
            results.append((a * gain) @ b * (a.square().mean(-1, True) + norm.eps).rsqrt())
        else:
            pairs = range(1, len(problem._added_k) + 1)
            added = sum(inputs[f"a{i}"].double() @ inputs[f"b{i}"].double() for i in pairs)
            results.append(a @ b + problem._added_scale * added)
    return results


def append(packed, result, head):
    """As ct/append.cuh, by addresses. Gives whether there was a cache."""
    cache, positions, *strides, tokens, capacity, index_stride, step = struct.unpack(
        APPEND_FORMAT, packed
    )
    for row in range(len(result) if cache else 0):
        sequence, token = divmod(row, tokens)
        at = ctypes.c_int64.from_address(positions + 8 * token * index_stride).value + token * step
        assert -capacity <= at < capacity
        for index, values in enumerate(result[row].view(-1, head)):
            offset = sequence * strides[0] + index * strides[1] + at % capacity * strides[2]
            ctypes.memmove(cache + 2 * offset, values.data_ptr(), 2 * head)
    return bool(cache)


def multiply(a, b, out, adds=False):
    """Only CUDA multiplies bf16 into fp32."""
    out.addmm_(a.float(), b.float(), beta=int(adds))


def compute(plan, values):
    problem = plan._program.problem
    for member, binding in enumerate(plan._bindings):
        own = [x for slot, x in zip(plan._slots, values, strict=True) if slot.member == member]
        leaves = viewed((*problem.inputs, *problem.outputs), own, binding)
        if replace(CONDITIONAL, value=1) in plan._program.launch.args and not leaves["is_needed"]:
            for each in problem.reduced_outputs:
                leaves[each.name].fill_(torch.nan)
            continue
        if problem._quantized:
            names = (each.name for each in problem.inputs)
            leaves |= weights_of(problem, dict(zip(names, own, strict=False)))
        parts = [...]
        if problem.grouped:
            ends = leaves["offsets"].flatten().tolist()
            leaves |= groups.as_batch(problem, leaves, ends)
            parts = groups.parts(problem, ends, leaves["a"].shape[-2])
        products = products_of(problem, leaves)
        if "filled" in problem._grouping:
            products = [groups.zero_past(ends[-1], each) for each in products]
        leaves |= zip(problem.graph.products, products, strict=True)
        first_column = plan._program.siblings.first_columns[member]
        results = evaluate(problem.graph, leaves, torch.float64, first_column)
        for argument, result in zip(problem.outputs, results, strict=True):
            out = leaves[argument.name]
            if argument.reduced_axis:
                result = result.unsqueeze(-1 if argument.reduced_axis == "n" else -2)
            if tensors.is_fp8(out):
                result = result.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
            for part in parts:
                out[part].copy_(result.expand(out.shape)[part])
