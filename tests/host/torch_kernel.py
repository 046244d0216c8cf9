"""Does in torch, on the CPU, what a kernel would do for a plan."""

import itertools

import torch

from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.sparse import SparseWeight


def _view(value, view):
    if isinstance(value, SparseWeight):
        return value.to_dense()
    return value.as_strided(*view) if view else value


def _spread(scales, like, rows, cols):
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(cols, -1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def compute(plan, values):
    problem = plan._program.problem
    for member, binding in enumerate(plan._bindings):
        own = {
            slot.argument: _view(value, binding.views.get(slot.argument.field))
            for slot, value in zip(plan._slots, values, strict=True)
            if slot.member == member
        }
        leaves = {argument.name: value for argument, value in own.items()}
        weights = [value for argument, value in own.items() if argument.dims == ("k", "n")]
        for name, weight in zip(problem.graph.products, weights, strict=True):
            a, b = leaves["a"].double(), weight.double()
            if problem.block_scales:
                a = a * _spread(leaves["a_blocks"], a, 1, 128)
                b = b * _spread(leaves["b_blocks"], b, 128, int(problem.block_scales[:-4]))
            leaves[name] = a @ b
        parts = [...]
        if problem.grouped:
            ends = leaves["offsets"].flatten().tolist()
            parts = [(i, slice(*rows)) for i, rows in enumerate(itertools.pairwise([0, *ends]))]
        outs = [value for argument, value in own.items() if argument.role == "output"]
        for out, result in zip(outs, evaluate(problem.graph, leaves, torch.float64), strict=True):
            if tensors.is_fp8(out):
                result = result.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
            for part in parts:
                out[part].copy_(result.expand(out.shape)[part])
