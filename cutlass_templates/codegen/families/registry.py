"""Questions to all the kernel families: ours, then those that users have registered."""

from cutlass_templates import settings
from cutlass_templates.codegen.families import registered
from cutlass_templates.codegen.families.built_in import FAMILIES
from cutlass_templates.codegen.families.candidates import CandidateFamilies
from cutlass_templates.codegen.families.family import Family
from cutlass_templates.codegen.families.user_template import TaggedConfig, template_or_none
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.switches import sum_order
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.device import Device, named_device
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings


def families() -> dict[str, Family]:
    return FAMILIES | registered.families()


def named_families() -> tuple[str, ...]:
    """Those that the setting allows. Empty when it allows all."""
    names, known = settings.families(), families()
    if unknown := [name for name in names if name not in known]:
        raise InvalidInputError(
            f"unknown family {unknown[0]!r}; use one of {', '.join(known)}, "
            "or register its template first"
        )
    return names


def family_name(config: object) -> str:
    """Empty for the config of a user's template that is tuned alone."""
    if isinstance(config, TaggedConfig):
        return config.family
    return next((x.name for x in FAMILIES.values() if type(config) is x.config_type), "")


def fingerprint() -> list[object]:
    """What decides, beside our own sources, which kernels this process could choose."""
    return [*(family.fingerprint() for family in families().values()), registered.fingerprints()]


def has_kernels_for(device: Device) -> bool:
    is_ours = any(device.capability in family.capabilities for family in FAMILIES.values())
    return is_ours or bool(registered.families())


def has_registered_template(problem: GemmProblem) -> bool:
    """Whether one supports the problem on the current GPU or, with none, on an H100."""
    if not (kinds := registered.classes().values()):
        return False
    device = driver.resolve(None) if driver.has_gpu() else named_device("h100")
    return any(template_or_none(kind, problem, device) for kind in kinds)


def check_types(problem: GemmProblem) -> None:
    """Raises CantImplementError for types that no family takes on any GPU."""
    able = [x for x in FAMILIES.values() if x.dtypes and x.has_features(problem)]
    try:
        if not able:
            wanted = " and ".join(each.value for each in problem.features)
            raise CantImplementError(f"no kernel can {wanted}")
        widest = max(reversed(able), key=lambda family: len(family.dtypes))
        next((x for x in able if x.multiplies(problem)), widest).check_types(problem)
    except CantImplementError:
        if not has_registered_template(problem):
            raise


def candidate_families(
    problem: GemmProblem, device: Device, siblings: Siblings = ALONE, order: Order | None = None
) -> CandidateFamilies:
    """Enters the families that the setting names, or else those that this machine can build.

    The default `order` follows torch's switches.
    """
    named, members, refusals = named_families(), {}, {}
    for name, family in families().items():
        try:
            members[family] = family.template(problem, device, siblings)
        except CantImplementError as error:
            if family.speciality in (None, *problem.features) or set(named) == {name}:
                refusals[name] = str(error)
    entered = [family for family in members if not named or family.name in named]
    if not entered:
        reasons = [why for name, why in refusals.items() if not named or name in named]
        raise CantImplementError("; ".join(dict.fromkeys(reasons)))
    if not named and not settings.frozen() and len(entered) > 1:
        entered = [family for family in entered if family.fingerprint()] or entered[:1]
    order = order or sum_order(torch_dtype(DTYPES[problem.dtype]))
    return CandidateFamilies(members, [family.name for family in entered], order)
