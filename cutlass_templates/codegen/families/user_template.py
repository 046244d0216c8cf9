"""`RegisteredTemplate`: a user's template, as one of the families that compete for a problem."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from cutlass_templates import log, settings
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.canonical import canonical
from cutlass_templates.codegen.families.family import CANDIDATES
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError, OtherSizesError
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.launch import Launch
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings


@dataclass(frozen=True)
class TaggedConfig:
    """A config with its family's name, for one whose type does not tell the family."""

    family: str
    #: The template's own config or, where there is no template to make one, its JSON.
    value: Any = field(compare=False)
    text: str = field(compare=False)
    #: The module that defines the template, for messages.
    module: str = field(default="", compare=False)
    #: Plain data need not be hashable, so configs compare by this.
    _json: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_json", json.dumps(canonical(self.value), sort_keys=True))

    def __str__(self) -> str:
        return self.text


class RegisteredTemplate(CUTLASSTemplate):
    """It has only the configs that generate, each tagged with the name of the user's class.

    Our kernels are right at any size, so a winner also serves sizes near its own. A user's may not
    be, so its template is asked again at each new size, and must give the same kernel there.
    """

    _features = frozenset(Feature)

    def __init__(
        self, kind: type[CUTLASSTemplate], problem: GemmProblem, gpu: Device, siblings: Siblings
    ) -> None:
        super().__init__(problem, gpu)
        self.kind, self.family = kind, kind.__name__.lower()
        if siblings.sizes:
            raise CantImplementError(f"{kind.__name__} cannot run several GEMMs in one launch")
        with self._as_refusal():
            self._own = kind(problem, gpu)
        is_fused = not problem.graph.is_identity
        if problem.graph.is_wide and is_fused and self._own._number_type != "double":
            raise CantImplementError(f"{kind.__name__} would compute an fp64 epilogue in fp32")
        self._refusal = "it has no configs"
        if next(self._usable(), None) is None:
            raise CantImplementError(f"{kind.__name__} has no kernel for it: {self._refusal}")

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    @contextlib.contextmanager
    def _as_refusal(self) -> Iterator[None]:
        """A fault in one template must not keep the other families from a problem."""
        try:
            yield
        except CantImplementError:
            raise
        except Exception as error:
            if settings.strict():
                raise
            cause = f"{self.kind.__name__} failed on {self.problem} with {error!r}"
            log.warn_once(f"a registered template is left out: {cause}", topic=self.family)
            raise CantImplementError(cause) from error

    @cached_property
    def _listed(self) -> list[TaggedConfig]:
        name, module = self.kind.__name__, self.kind.__module__
        with self._as_refusal():
            return [
                TaggedConfig(self.family, x, f"{name}: {x}", module) for x in self._own.configs()
            ]

    def _usable(self) -> Iterator[TaggedConfig]:
        for config in dict.fromkeys(self._listed):
            try:
                self.generate(config)
            except CantImplementError as error:
                self._refusal = str(error)
            else:
                yield config

    @cached_property
    def _configs(self) -> list[TaggedConfig]:
        return list(itertools.islice(self._usable(), max(CANDIDATES.values())))

    def configs(self) -> list[TaggedConfig]:
        return self._configs

    def launch(self, config: TaggedConfig) -> Launch:
        return self._own.launch(config.value)

    def runtime_variants(self, config: TaggedConfig) -> list[dict[str, Any]]:
        return self._own.runtime_variants(config.value)

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        config = self.configs()[0] if config is None else config
        with self._as_refusal():
            caller = self._own.generate(config.value, **runtime_args)

        own_sizes = self.problem.sizes()

        @lru_cache(maxsize=4096)
        def serves(**sizes: int) -> bool:
            other = template_or_none(self.kind, self.problem.with_sizes(sizes), self.device)
            return other is not None and other._kernel_of(config) == self._kernel_of(config)

        def require_sizes(sizes: Mapping[str, int]) -> None:
            if sizes != own_sizes and not serves(**sizes):
                raise OtherSizesError(
                    f"{config} was tuned for {self.problem}, and its template gives another "
                    f"kernel or none for {self.problem.with_sizes(sizes)}"
                )

        request = replace(caller.request, _require_sizes=require_sizes)
        return CUTLASSTemplateCaller(request, config, caller.runtime_args)

    def _kernel_of(self, config: TaggedConfig) -> object:
        """Equal for two templates that would run the same binary in the same way."""
        with contextlib.suppress(CantImplementError):
            if config in self._listed:
                caller = self.generate(config)
                return caller.name, caller.request._launch, caller.runtime_args
        return None

    def _signature(self, config: TaggedConfig) -> str:
        with self._as_refusal():
            return self._own._signature(config.value)

    def _sum_order(self, config: TaggedConfig) -> object:
        is_known = type(self._own)._sum_order is not CUTLASSTemplate._sum_order
        return self._own._sum_order(config.value) if is_known else config

    def _on(self, device: Device) -> "RegisteredTemplate":
        return RegisteredTemplate(self.kind, self.problem, device, ALONE)

    @property
    def _stored_name(self) -> str:
        """For a problem that none of our families supports, whichever templates are registered."""
        return "registered templates"


def template_or_none(
    kind: type[CUTLASSTemplate], problem: GemmProblem, gpu: Device
) -> RegisteredTemplate | None:
    with contextlib.suppress(CantImplementError):
        return RegisteredTemplate(kind, problem, gpu, ALONE)
    return None


def shares_kernels(
    kind: type[CUTLASSTemplate], problem: GemmProblem, other: GemmProblem, gpu: Device
) -> bool:
    """Whether each kernel that the template gives for `other` would also be given for `problem`."""
    own, theirs = (template_or_none(kind, each, gpu) for each in (problem, other))
    if own is None or theirs is None:
        return own is theirs
    return all(own._kernel_of(each) == theirs._kernel_of(each) for each in theirs.configs())
