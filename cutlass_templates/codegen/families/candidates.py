"""`CandidateFamilies`: the template through which several families compete for a problem."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from cutlass_templates import settings
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families import registered
from cutlass_templates.codegen.families.family import CANDIDATES, Family
from cutlass_templates.codegen.families.user_template import (
    RegisteredTemplate,
    TaggedConfig,
    shares_kernels,
)
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.launch import Launch


def _take(configs: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(configs, max(0, count)))


def _in_turns(lists: Sequence[list[Any]]) -> list[Any]:
    """The first of each list, then the second of each, and so on."""
    return [each for row in itertools.zip_longest(*lists) for each in row if each is not None]


class CandidateFamilies(CUTLASSTemplate):
    """The families that support a problem, as one template.

    Each effort tries the candidates of the effort below it, and some more. Our families share the
    effort's count, and each registered template adds up to that many of its own. Under a fixed
    `order` only the primary family competes, and only with configs that give the same bits.

    Args:
        members: The template of each family that supports the problem.
        entered: The names of those that compete, the primary one first.
        is_prebuilt: Whether only the cache's binaries can be tried, as there is no compiler.
    """

    _features = frozenset(Feature)

    def __init__(
        self,
        members: Mapping[Family, CUTLASSTemplate],
        entered: Sequence[str],
        order: Order = "any",
        is_prebuilt: bool = False,
    ) -> None:
        self._templates = dict(members)
        self._families = {family.name: family for family in members}
        self.members = {family.name: template for family, template in members.items()}
        self.entered = list(entered if order == "any" else entered[:1])
        self.order = order
        self.is_prebuilt = is_prebuilt
        self._first = next(iter(members.values()))
        self._siblings = self._first._siblings
        super().__init__(self._first.problem, self._first.device)

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    @property
    def users_templates(self) -> list[RegisteredTemplate]:
        """The users' templates that compete."""
        templates = (self.members[name] for name in self.entered)
        return [each for each in templates if isinstance(each, RegisteredTemplate)]

    def built_elsewhere(self) -> list["CandidateFamilies"]:
        """If this machine lacks a compiler: the searches that machines with one would make."""
        first, *others = self._templates
        if first.fingerprint():
            return []
        own_compiler = (x for x in others if x.find_compiler is not first.find_compiler)
        choices = [list(self.members), *([x.name] for x in own_compiler if not x.fingerprint())]
        return [CandidateFamilies(self._templates, names, self.order, True) for names in choices]

    def configs(self) -> list[Any]:
        return [config for added in self._added.values() for config in added]

    def count(self, effort: str) -> int:
        """How many of `configs` this effort tries."""
        efforts = settings.EFFORTS[: settings.EFFORTS.index(effort) + 1]
        return sum(len(self._added[each]) for each in efforts)

    @cached_property
    def _added(self) -> dict[str, list[Any]]:
        """The configs that each effort adds, and under "" those that no effort reaches."""
        name, *others = self.entered
        primary = self._primary_configs(self.members[name])
        users = [iter(each.configs()) for each in self.users_templates if each.family != name]
        ours = [
            (family, quotas, iter(self.members[family.name].configs()))
            for family in map(self._families.__getitem__, others)
            if (quotas := family.quotas(self.members[family.name]))
        ]
        result, below = {}, 0
        for effort, count in CANDIDATES.items():
            before, after = list[list[Any]](), list[list[Any]]()
            for family, quotas, configs in ours:
                # Once the primary family's list has run out, a higher effort adds nothing.
                if quotas.get(effort, 0) <= len(primary):
                    taken = _take(configs, quotas.get(effort, 0))
                    (before if family.goes_first else after).append(taken)
            room = max(0, count - below - sum(map(len, (*before, *after))))
            theirs = [_take(each, count - below) for each in users]
            result[effort] = _in_turns([*before, primary[:room], *theirs, *after])
            primary, below = primary[room:], count
        return self._with_long_shots_put_off(result) | {"": primary}

    def _with_long_shots_put_off(self, added: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Moves them from the default effort to `max`. Nothing takes their place."""
        primary = self.members[self.entered[0]]
        own = [x for each in added.values() for x in each if self._owner(x) is primary]
        long_shots = [
            x
            for x in added["default"]
            if x in own and primary._seldom_beats(x, own[: own.index(x)])
        ]
        kept = [x for x in added["default"] if x not in long_shots]
        return added | {"default": kept, "max": [*long_shots, *added["max"]]}

    def _primary_configs(self, primary: CUTLASSTemplate) -> list[Any]:
        configs = list(primary.configs())
        if self.order == "any":
            return configs
        wanted = 1 if self.order == "unsplit" else primary._sum_order(configs[0])
        if not (alike := [each for each in configs if primary._sum_order(each) == wanted]):
            raise CantImplementError("torch forbids split-K, and each config here may split K")
        return alike

    def launch(self, config: Any) -> Launch:
        return self._owner(config).launch(config)

    def runtime_variants(self, config: Any) -> list[dict[str, Any]]:
        return self._owner(config).runtime_variants(config)

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        config = self.configs()[0] if config is None else config
        return self._owner(config).generate(config, **runtime_args)

    def _owner(self, config: Any) -> CUTLASSTemplate:
        name = config.family if isinstance(config, TaggedConfig) else None
        for family, template in self._templates.items():
            if family.name == name or type(config) is family.config_type:
                return template
        raise CantImplementError(f"no family runs {config} for {self.problem}")

    def _on(self, device: Device) -> "CandidateFamilies":
        members = {family: each._on(device) for family, each in self._templates.items()}
        return CandidateFamilies(members, self.entered, self.order, self.is_prebuilt)

    @property
    def _stored_name(self) -> str:
        return self._first._stored_name

    def _shares_kernels_at(self, sizes: Mapping[str, int]) -> bool:
        named, kinds = settings.families(), registered.classes()
        return all(
            shares_kernels(kind, self.problem, self.problem.with_sizes(sizes), self.device)
            for name, kind in kinds.items()
            if not named or name in named
        )
