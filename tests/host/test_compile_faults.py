"""The models that GEMM backends tend to get wrong, through the real Inductor on the CPU."""

import itertools

from tests import fault_cases
from tests.host.stand_in import ints

#: These are large, or leave Inductor some C++ to compile. They run on the GPU.
SLOW = (
    "windows",
    "bias",
    "n_50257",
    "columns_of_a_cat",
    "in_place",
    "both_ways",
    "empty_k",
    "every_other",
)


def test_awkward_models_are_exact(gpu, setting):
    setting("FORCE", 1)
    names, seeds = [name for name in fault_cases.CASES if name not in SLOW], itertools.count()
    fault_cases.check(names, lambda *shape: ints(*shape, seed=next(seeds)))
    assert len(gpu.launches) == sum(fault_cases.CASES[name].launches for name in names)
