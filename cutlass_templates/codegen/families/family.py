"""`Family`: a kind of kernel, with what it supports and how it ranks among the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass_templates.build.toolchain import Compiler
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import BuildError
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings

#: How many of our configs each effort tries, at most. `none` takes the first that is right.
CANDIDATES = {"none": 4, "fast": 6, "default": 16, "max": 96}

#: By effort, how many more of its best configs a family enters than at the effort below.
Quotas = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Family:
    """The first family that supports a problem is its primary one, and fills most of a search.

    Each of the others adds the few candidates that its `quotas` ask for.
    """

    name: str
    #: Raises CantImplementError for what the family does not support. It needs no compiler.
    template: Callable[[GemmProblem, Device, Siblings], CUTLASSTemplate]
    #: Raises BuildError where the family cannot be built.
    find_compiler: Callable[[], Compiler]
    #: A frozen dataclass of numbers, flags and words. None for a user's family.
    config_type: type | None = None
    #: The compute capabilities that it has kernels for.
    capabilities: tuple[int, ...] = ()
    #: The types of A and B. Empty if all its problems are an earlier family's too.
    dtypes: tuple[str, ...] = ()
    features: frozenset[Feature] = frozenset()
    #: If it is only for problems with this feature, its refusal of any other is not worth a word.
    speciality: Feature | None = None
    #: Raises CantImplementError for types and layouts that it takes on no GPU.
    check_types: Callable[[GemmProblem], None] = lambda problem: None
    #: For its template of a problem, where another family is the primary one.
    quotas: Callable[[Any], Quotas] = lambda template: {}
    #: Whether its candidates go before the primary family's, so that an untimed run takes its best.
    goes_first: bool = False

    def has_features(self, problem: GemmProblem) -> bool:
        return self.features.issuperset(problem.features)

    def multiplies(self, problem: GemmProblem) -> bool:
        """Whether it takes the problem's operands, whatever the epilogue and the sizes."""
        return problem.dtype in self.dtypes and self.has_features(problem)

    def fingerprint(self) -> str | None:
        """That of its compiler, if this machine has one."""
        try:
            return self.find_compiler().fingerprint
        except BuildError:
            return None
