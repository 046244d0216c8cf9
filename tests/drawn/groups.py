"""Each form of grouped product as a batch, in which every row meets every group."""

import itertools

import torch


def as_batch(problem, values, ends):
    """The operands that differ from those given."""
    a, names = values["a"], [x.name for x in problem.inputs[1:] if x.role == "operand"]
    found = {}
    if "gathered" in problem._grouping:
        table, indices = (x[0] if x.dim() == 3 else x for x in (a.double(), values["indices"]))
        rows, count = table.new_zeros(len(indices), table.shape[-1]), len(table)
        is_inside = (-count <= indices[:, 0]) & (indices[:, 0] < count)
        rows[is_inside] = table[indices[is_inside, 0].long()]
        found["a"] = rows
    if "interleaved" in problem._grouping:
        found |= {name: values["gate"][..., i::2] for i, name in enumerate(names)}
    if "k" in problem._grouping:
        at, limits = torch.arange(a.shape[-1], device=a.device), torch.tensor([0, *ends])
        limits = limits.to(a.device)[:, None, None]
        is_inside = (limits[:-1] <= at) & (at < limits[1:])
        found["a"] = a.where(is_inside, 0)
        found |= {name: values[name].where(is_inside.mT, 0) for name in names}
    return found


def zero_past(end, product):
    return product.where(torch.arange(product.shape[-2], device=product.device)[:, None] < end, 0)


def parts(problem, ends, rows):
    """Where in the batch the result's values lie."""
    if not problem.format.has_row_groups:
        return [...]
    ends = [*ends[:-1], rows] if problem.format.filled else ends
    return [(i, slice(*span)) for i, span in enumerate(itertools.pairwise([0, *ends]))]
