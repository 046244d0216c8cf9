"""Kernels for the other sizes that a symbolic M may take.

A config that wins at M = 16 is several times too slow at M = 8192, and the reverse. So each bucket
of M gets its own, and all are built before compilation ends.
"""

import math

import torch

from cutlass_templates import settings
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune import api, loop

#: The largest M of each bucket, and the M that it is tuned at.
BUCKETS = {16: 16, 64: 64, 256: 192, 1024: 768, math.inf: 4096}
#: Tuning a bucket must not need far more memory than the model's own call does.
_MAX_TUNED_VALUES = 2**28

#: Pairs of the largest M and its kernel, in rising order.
Kernels = list[tuple[float, CUTLASSTemplateCaller]]


def around(winner: CUTLASSTemplateCaller, device: torch.device) -> Kernels:
    """`winner` keeps the bucket of the M that it was tuned at. The others are tuned briefly."""
    problem: GemmProblem = winner.request.problem
    sizes = problem.sizes()
    own = next(limit for limit in BUCKETS if sizes["m"] <= limit)
    most = max(sizes["m"], _MAX_TUNED_VALUES // (sizes["batch"] * max(sizes["n"], sizes["k"])))
    effort = "fast" if settings.effort() == "default" else None
    templates = {
        limit: api.template_for(problem.with_sizes({"m": min(m, most)}), device)
        for limit, m in BUCKETS.items()
        if limit != own
    }
    for template in templates.values():
        loop.prebuild(template, effort)
    return [(x, winner if x == own else api.tuned(templates[x], device, effort)) for x in BUCKETS]
