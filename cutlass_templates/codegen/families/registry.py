"""The table of kernel families, and the template through which several compete for a problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_templates import settings
from cutlass_templates.build.dsl import find_dsl
from cutlass_templates.build.toolchain import Compiler, find_toolchain
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.collective import collective_template
from cutlass_templates.codegen.families.dsl import dsl_template
from cutlass_templates.codegen.families.gemv import GemvTemplate
from cutlass_templates.codegen.families.hopper import cute_template
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import BuildError, CantImplementError, InvalidInputError
from cutlass_templates.runtime.switches import sum_order
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.collective import CollectiveConfig
from cutlass_templates.spec.config import GemmConfig, Order
from cutlass_templates.spec.device import CAPABILITIES, Device
from cutlass_templates.spec.dsl_config import CuteDSLGemmConfig
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.gemv_config import GemvConfig
from cutlass_templates.spec.launch import Launch
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings


@dataclass(frozen=True)
class Family:
    name: str
    #: Raises CantImplementError for what the family cannot serve. It needs no compiler.
    template: Callable[[GemmProblem, Device, Siblings], CUTLASSTemplate]
    #: A frozen dataclass of numbers, flags and words, whose field names are its own.
    config_type: type
    #: Raises BuildError where the family cannot be built.
    find_compiler: Callable[[], Compiler]
    capabilities: tuple[int, ...]

    def fingerprint(self) -> str | None:
        """That of its compiler, if this machine has one."""
        try:
            return self.find_compiler().fingerprint
        except BuildError:
            return None


#: The first family that can serve a problem leads it, and names its folder among the winners.
FAMILIES = {
    family.name: family
    for family in (
        Family("cute", cute_template, GemmConfig, find_toolchain, (90,)),
        Family("collective", collective_template, CollectiveConfig, find_toolchain, CAPABILITIES),
        Family("dsl", dsl_template, CuteDSLGemmConfig, find_dsl, (90,)),
        Family("gemv", GemvTemplate, GemvConfig, find_toolchain, (90,)),
    )
}  # fmt: skip


def family_of(config: object) -> Family:
    for family in FAMILIES.values():
        if type(config) is family.config_type:
            return family
    raise InvalidInputError(f"{config!r} is the config of no family")


def fingerprint() -> list[object]:
    """What decides, beside our own sources, which kernels this process could choose."""
    return [family.fingerprint() for family in FAMILIES.values()]


def has_kernels_for(device: Device) -> bool:
    return any(device.capability in family.capabilities for family in FAMILIES.values())


class CandidateFamilies(CUTLASSTemplate):
    """The families that can serve a problem, as one template.

    Its configs are those of the first family that is entered, with the best of the others put in
    at the places that they ask for. The tuner takes the first few, so a place decides the effort
    from which a guest is tried. Under a fixed `order` there are no guests, and only configs that
    give the same bits.
    """

    _features = frozenset(Feature)

    def __init__(
        self,
        members: Mapping[str, CUTLASSTemplate],
        entered: Sequence[str],
        order: Order = "any",
        is_prebuilt: bool = False,
    ) -> None:
        self._order = order
        #: Whether it was built on another machine, so that only the cache's binaries can be tried.
        self.is_prebuilt = is_prebuilt
        self._members = dict(members)
        self._entered = entered
        self._lead = next(iter(members.values()))
        self._siblings = self._lead._siblings
        super().__init__(self._lead.problem, self._lead.device)

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    @property
    def is_led(self) -> bool:
        return self._members[self._entered[0]] is self._lead

    def built_elsewhere(self) -> list["CandidateFamilies"]:
        """If this machine cannot build the first family: as on those that have other compilers."""
        first, *others = (FAMILIES[name] for name in self._members)
        if first.fingerprint():
            return []
        own_compiler = (x for x in others if x.find_compiler is not first.find_compiler)
        choices = [list(self._members), *([x.name] for x in own_compiler if not x.fingerprint())]
        return [CandidateFamilies(self._members, entered, self._order, True) for entered in choices]

    def configs(self) -> list[Any]:
        first, *guests = (self._members[name] for name in self._entered)
        result = list(first.configs())
        if self._order != "any":
            wanted = 1 if self._order == "unsplit" else first._sum_order(result[0])
            if not (alike := [each for each in result if first._sum_order(each) == wanted]):
                raise CantImplementError("torch forbids split-K, and each config here splits K")
            return alike
        places = {
            place: config
            for guest in guests
            for place, config in zip(guest._guest_places(), guest.configs(), strict=False)
        }
        for place in sorted(places):
            if place <= len(result):
                result.insert(place, places[place])
        return result

    def launch(self, config: Any) -> Launch:
        return self._owner(config).launch(config)

    def runtime_variants(self, config: Any) -> list[dict[str, Any]]:
        return self._owner(config).runtime_variants(config)

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        config = self.configs()[0] if config is None else config
        return self._owner(config).generate(config, **runtime_args)

    def _owner(self, config: Any) -> CUTLASSTemplate:
        if (name := family_of(config).name) not in self._members:
            raise CantImplementError(f"the {name} family cannot serve {self.problem}")
        return self._members[name]

    def _on(self, device: Device) -> "CandidateFamilies":
        members = {name: each._on(device) for name, each in self._members.items()}
        return CandidateFamilies(members, self._entered, self._order, self.is_prebuilt)

    @property
    def _stored_name(self) -> str:
        return self._lead._stored_name

    @cached_property
    def _fingerprint(self) -> str:
        return self._lead._fingerprint

    def _search_identity(self, configs: Sequence[Any]) -> Sequence[Any]:
        """Guests are left out, so a winner is found whichever compilers a machine has."""
        if self._order != "any":
            return [self._order, *configs]
        if not self.is_led:
            return configs
        count = sum(not isinstance(each, bool) for each in configs)
        return [*configs[: len(configs) - count], *self._lead.configs()[:count]]

    def _loadable_configs(self) -> Sequence[Any]:
        if self._order != "any":
            return self.configs()
        names = self._entered if settings.families() and not settings.frozen() else self._members
        return [config for name in names for config in self._members[name].configs()]


def candidate_families(
    problem: GemmProblem, device: Device, siblings: Siblings = ALONE, order: Order | None = None
) -> CandidateFamilies:
    """Enters the families that the setting names, or else those that this machine can build.

    The default `order` follows torch's switches.
    """
    members, refusals = {}, {}
    for name, family in FAMILIES.items():
        try:
            members[name] = family.template(problem, device, siblings)
        except CantImplementError as error:
            refusals[name] = str(error)
    named = settings.families()
    entered = [name for name in members if not named or name in named]
    if not entered:
        reasons = [why for name, why in refusals.items() if not named or name in named]
        raise CantImplementError(
            "; ".join(dict.fromkeys(reasons)) or f"there is no {named[0]} family"
        )
    if not named and not settings.frozen() and len(entered) > 1:
        entered = [name for name in entered if FAMILIES[name].fingerprint()] or entered[:1]
    return CandidateFamilies(
        members, entered, order or sum_order(torch_dtype(DTYPES[problem.dtype]))
    )
