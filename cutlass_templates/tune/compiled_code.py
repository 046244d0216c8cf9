"""The kernels that compiled code names, which an upgrade or an edit may have changed since."""

import contextlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch

from cutlass_templates import settings
from cutlass_templates.build import files
from cutlass_templates.codegen.canonical import launch_key
from cutlass_templates.codegen.families import registry
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import (
    BuildError,
    CantImplementError,
    CapturingError,
    InvalidInputError,
)
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.tune import api, kernels, winners
from cutlass_templates.tune.kernels import Caller, Entry

#: In place of a template's name, in the records of these checks. No search reads them.
_SUBJECT = "compiled code"


def identity(caller: Caller) -> Entry:
    """Hashes of its source and of its launch."""
    return {"name": caller.name, "launch": launch_key(caller.request._launch)}


@lru_cache(maxsize=1)
def _winners_by_name(paths: tuple[Path, ...]) -> dict[str, list[Entry]]:
    result: dict[str, list[Entry]] = {}
    for record in filter(None, map(files.read_record, paths)):
        if record.get("winner", {}).get("artifact"):
            result.setdefault(record["winner"]["name"], []).append(record["winner"])
    return result


def _with_artifact(entry: Entry) -> Entry | None:
    """The entry, with the artifact that a winner of any problem has for the same kernel."""
    paths = (x for root in settings.cache_dirs() for x in root.glob(f"winners/*/{winners.WINNER}"))
    for winner in _winners_by_name(tuple(sorted(paths))).get(entry["name"], ()):
        with contextlib.suppress(InvalidInputError):
            if launch_key(Artifact.from_json(winner["artifact"]).launch) == entry.get("launch"):
                return winner | entry
    return None


@dataclass(frozen=True)
class CompiledCall:
    """One call in compiled code. An entry with `sizes` was tuned at those, not the problem's."""

    problem: GemmProblem
    siblings: Siblings
    device: torch.device

    def kernel(self, entry: Entry, tune_m: int) -> Caller:
        """The entry's kernel if it is unchanged, and otherwise one that has passed a check.

        If today's form of it fails that check, the problem is tuned again with `tune_m` rows.
        """
        template = self._template(entry)
        today = kernels.from_template(entry, template)
        if today and identity(today).items() <= entry.items():
            return _vouched(today)
        renamed = entry | (identity(today) if today else {})
        gpu = driver.describe(self.device.index)
        subject = winners.subject_of(self.problem, _SUBJECT, gpu, self.siblings)
        path = winners.folder_of(subject) / f"{files.digest(entry, renamed)}.json"
        if found := self._checked_before(path):
            return found

        if (obstacle := self._obstacle(entry, today)) is None:
            with files.locked(path.parent.name):
                if found := self._checked_before(path):
                    return found
                if not (today and template and api.passes_check(today, self.device)):
                    problem = self.problem.with_sizes({"m": tune_m})
                    template = api.template_for(problem, self.device, self.siblings)
                    today = api.tuned(template, self.device)
                winner = kernels.describe(today, template) | {"sizes": template.problem.sizes()}
                winner |= {"samples_us": None, "rejection": None}
                winners.write(path, {**subject, "winner": winner, "others": []})
            return today

        # Nothing can be checked now, so only a binary that has passed a check before may run.
        earlier = (winners.read(path) or {}).get("winner")
        for each in filter(
            None, (_with_artifact(entry) or entry, _with_artifact(renamed), earlier)
        ):
            own = self._template(each)
            made = kernels.from_template(each, own)
            found = kernels.from_binary(each, self._problem(each), self.siblings, own, made)
            if found and found.request._job.arch == gpu.arch:
                return _vouched(found)
        raise obstacle

    def _problem(self, entry: Entry) -> GemmProblem:
        return self.problem.with_sizes(entry["sizes"]) if "sizes" in entry else self.problem

    def _template(self, entry: Entry) -> CUTLASSTemplate | None:
        gpu = driver.describe(self.device.index)
        with contextlib.suppress(CantImplementError):
            if family := registry.families().get(entry["family"]):
                return family.template(self._problem(entry), gpu, self.siblings)
        return None

    def _checked_before(self, path: Path) -> Caller | None:
        if entry := (winners.read(path) or {}).get("winner"):
            today = kernels.from_template(entry, self._template(entry))
            if today and kernels.is_unchanged(entry, today):
                return _vouched(today)
        return None

    def _obstacle(self, entry: Entry, today: Caller | None) -> Exception | None:
        """Why the kernel cannot be checked now, if it cannot."""
        if (family := registry.families().get(entry["family"])) is None:
            return CantImplementError(
                f"this model was compiled with the template {entry['family']!r}, which is not "
                f"registered; import {entry.get('module', 'its module')} before the model runs"
            )
        changed = f"{entry['name']} has changed since the model was compiled, and needs a check"
        if settings.frozen() or not (kernels.can_build(today) if today else family.fingerprint()):
            return BuildError(f"{changed}; call the model once with a compiler, and FROZEN unset")
        if driver.is_capturing(self.device.index):
            return CapturingError(f"{changed}; call the model once before it is captured")
        return None


def _vouched(caller: Caller) -> Caller:
    trials.vouch(caller.request._job)
    return caller
