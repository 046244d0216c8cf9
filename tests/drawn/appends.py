"""Seeded KV caches for a kernel that can append: layouts, lengths and positions."""

import torch

from cutlass_templates.runtime.append import Append


def _bits(tensor):
    return tensor.view(torch.int16)


def _draw(rng, result, head):
    """An `Append`, the allocation of its cache, and each token's position."""
    rows, heads = len(result), result.shape[1] // head
    sequences = rng.choice([x for x in range(1, rows + 1) if rows % x == 0])
    tokens = rows // sequences
    capacity, pitch = tokens + rng.choice([0, 1, 5]), head + rng.choice([0, 0, 2, 8, 1])
    whole = result.new_full((sequences, heads + 1, capacity, pitch), 7)
    if rng.random() < 0.5:
        whole = whole.transpose(1, 2).contiguous().transpose(1, 2)
    if rng.random() < 0.5:
        given = rng.randint(-capacity, capacity - tokens)
        positions = torch.tensor(given, device=result.device)
        places = range(given, given + tokens)
    else:
        places = [x - rng.choice([0, capacity]) for x in rng.sample(range(capacity), tokens)]
        positions = torch.tensor([places, places], device=result.device).T.contiguous()[:, 0]
    return Append(whole[:, 1:, :, :head], positions), whole, [x % capacity for x in places]


def fault(program, inputs, rng):
    """What is wrong when its results also go to caches, if anything."""
    plain, head = program(inputs), program.problem.graph.head
    if not all(each.dim() == 2 and each.numel() for each in plain):
        return None
    drawn = [_draw(rng, each, head) if rng.random() < 0.8 else None for each in plain]
    results = program.plan(inputs, None).appending(inputs, [x and x[0] for x in drawn])
    for each, found, expected in zip(drawn, results, plain, strict=True):
        if not torch.equal(_bits(found), _bits(expected)):
            return "it gives another result when it appends"
        if each:
            append, whole, places = each
            wanted = _bits(torch.full_like(whole, 7))
            tokens = _bits(expected).view(len(whole), len(places), -1, head)
            wanted[:, 1:, places, :head] = tokens.transpose(1, 2)
            if not torch.equal(_bits(whole), wanted):
                cache = f"{tuple(append.cache.shape)}:{append.cache.stride()}"
                return f"the cache {cache} is wrong after an append at {append.positions}"
    return None
