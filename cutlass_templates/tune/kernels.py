"""A kernel as a record names it, and the two ways back: from its template, or from its binary."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cutlass_templates import log, settings
from cutlass_templates.bench.request import CUTLASSBenchmarkRequest
from cutlass_templates.build.binaries import find_binary
from cutlass_templates.build.stored_jobs import StoredJob
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.canonical import canonical, launch_key, matches
from cutlass_templates.codegen.families.built_in import FAMILIES
from cutlass_templates.codegen.families.candidates import CandidateFamilies
from cutlass_templates.codegen.families.registry import family_name
from cutlass_templates.codegen.families.user_template import RegisteredTemplate, TaggedConfig
from cutlass_templates.codegen.template import CUTLASSTemplate, is_ours
from cutlass_templates.errors import (
    BuildError,
    CantImplementError,
    InvalidInputError,
    OtherSizesError,
)
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.tune import first_release

Caller = CUTLASSTemplateCaller
#: A kernel's `name`, `family`, `config` and `runtime_args`. A winner has more: see `describe`.
Entry = dict[str, Any]


def untagged(config: Any) -> Any:
    return config.value if isinstance(config, TaggedConfig) else config


def describe_config(config: Any) -> Entry:
    return {"family": family_name(config), "config": canonical(untagged(config))}


def _artifact(caller: Caller) -> dict[str, Any] | None:
    with contextlib.suppress(CantImplementError):
        return Artifact.of(caller.request._job, caller.request._launch).to_json()
    return None


def describe(caller: Caller, template: CUTLASSTemplate) -> Entry:
    """All that a later release needs to launch it, with or without the template."""
    config, owner = caller.config, _owner(template, family_name(caller.config))
    entry = {
        **describe_config(config),
        "name": caller.name,
        "runtime_args": canonical(caller.runtime_args),
        "text": str(config),
        "artifact": _artifact(caller),
    }
    if isinstance(owner, RegisteredTemplate):
        entry |= {"module": config.module, "signature": owner._signature(config)}
    return entry


def _owner(template: CUTLASSTemplate | None, family: str) -> CUTLASSTemplate | None:
    return template.members.get(family) if isinstance(template, CandidateFamilies) else template


def config_of(entry: Entry, template: CUTLASSTemplate | None) -> Any:
    """None if the template has no such config today."""
    if (owner := _owner(template, entry["family"])) is None:
        return None
    if isinstance(owner, RegisteredTemplate) or not is_ours(type(owner)):
        return next((x for x in owner.configs() if matches(entry["config"], untagged(x))), None)
    kind = FAMILIES[entry["family"]].config_type if entry["family"] in FAMILIES else None
    with contextlib.suppress(TypeError, InvalidInputError):
        return kind and kind(**entry["config"])
    return None


def from_template(entry: Entry, template: CUTLASSTemplate | None) -> Caller | None:
    """The entry's config as today's template generates it. Its source may have changed."""
    if template is None or (config := config_of(entry, template)) is None:
        return None
    with contextlib.suppress(CantImplementError, InvalidInputError, TypeError):
        return template.generate(config, **(entry["runtime_args"] or {}))
    return None


def is_unchanged(entry: Entry, today: Caller) -> bool:
    """Whether the source and the launch are those that passed the entry's check."""
    return today.name == entry["name"] and entry.get("artifact") in (None, _artifact(today))


def can_build(caller: Caller) -> bool:
    """Whether this process may have the kernel's binary, and may check it."""
    if settings.frozen():
        return False
    try:
        return bool(caller.request._job.find_compiler())
    except BuildError:
        return find_binary(caller.request._job) is not None


def from_binary(
    entry: Entry,
    problem: GemmProblem,
    siblings: Siblings,
    template: CUTLASSTemplate | None,
    today: Caller | None,
) -> Caller | None:
    """The very binary that passed the entry's check, if the cache has it. It needs no template."""
    family, module = entry["family"], str(entry.get("module", ""))
    owner, artifact = _owner(template, family), None
    if entry.get("artifact"):
        try:
            artifact = Artifact.from_json(entry["artifact"])
        except InvalidInputError as error:
            log.warn_once(str(error))
    elif today and owner and not isinstance(owner, RegisteredTemplate):
        is_same_launch = entry.get("launch") in (None, launch_key(today.request._launch))
        artifact = first_release.artifact(entry["name"], today, owner) if is_same_launch else None
    if not artifact or artifact.name != entry["name"] or not (job := artifact.job()):
        return None
    values = entry["runtime_args"] or {}
    request = CUTLASSBenchmarkRequest(
        problem, job, artifact.launch, tuple(values.items()), siblings
    )
    config = TaggedConfig(family, entry["config"], str(entry.get("text", family)), module)

    def require_own_sizes(sizes: Mapping[str, int]) -> None:
        if sizes != problem.sizes():
            raise OtherSizesError(
                f"{config} was tuned for {problem}, and only its template can say whether it is "
                f"right at other sizes; import the version of {module} that was tuned"
            )

    if family and family not in FAMILIES:
        is_same = today and owner and owner._signature(today.config) == entry.get("signature")
        guard = today.request._require_sizes if today and is_same else require_own_sizes
        request = replace(request, _require_sizes=guard)
    if today:
        return replace(today, request=request, runtime_args=values)
    return Caller(request, config, values, template.input_reorder if template else None)


def without_binary(entry: Entry, today: Caller) -> Caller:
    """It has the entry's name and config, and raises BuildError if it is built or called."""
    job = StoredJob(entry["name"], "", (), today.request._job.arch, stored_key="none")
    return replace(today, request=replace(today.request, _job=job))
