"""One plain kernel of each family, for tests of what surrounds a launch."""

from tests import dsl_cases, kernel_cases
from tests.collective_cases import CASES

_RR = {"layout": "rr", "dtype": "bf16"}
#: Each makes a new caller for bf16 operands of any size, both row-major.
CALLERS = {
    "cute": lambda: kernel_cases.template_for_any_size(_RR).generate(kernel_cases.PINGPONG),
    "split": lambda: kernel_cases.template_for_any_size(_RR).generate(kernel_cases.WORKSPACE),
    "dsl": lambda: dsl_cases.template_for_any_size(_RR).generate(dsl_cases.PINGPONG),
    "collective": CASES["sm80_2_bytes"].on_hopper,
}
