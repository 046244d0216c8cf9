"""The records of past searches: what each tried, and which of them stand for a new search."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from cutlass_templates import settings
from cutlass_templates.bench.timer import Timing
from cutlass_templates.build import files
from cutlass_templates.codegen.canonical import canonical, launch_key, matches
from cutlass_templates.codegen.families.built_in import FAMILIES
from cutlass_templates.codegen.families.candidates import CandidateFamilies
from cutlass_templates.codegen.families.family import CANDIDATES
from cutlass_templates.codegen.families.registry import family_name
from cutlass_templates.codegen.template import CUTLASSTemplate, is_ours
from cutlass_templates.errors import CantImplementError
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune import first_release, kernels, winners
from cutlass_templates.tune.kernels import Caller, Entry
from cutlass_templates.tune.result import AutotuneResult, Candidate


def count(template: CUTLASSTemplate, effort: str) -> int:
    """How many of the template's configs this effort tries."""
    if isinstance(template, CandidateFamilies):
        return template.count(effort)
    return min(CANDIDATES[effort], len(template.configs()))


def _users_templates(template: CUTLASSTemplate) -> dict[str, CUTLASSTemplate]:
    if isinstance(template, CandidateFamilies):
        return {each.family: each for each in template.users_templates}
    return {} if is_ours(type(template)) else {"": template}


def _state(template: CUTLASSTemplate) -> dict[str, Any]:
    """Of a user's template. When that changes, so may its rank, and the search is made again."""
    configs, signatures = list(template.configs())[: CANDIDATES["max"]], []
    for config in configs:
        with contextlib.suppress(CantImplementError):
            signatures.append(template._signature(config))
    return {"signature": files.digest(signatures), "configs": [*map(kernels.untagged, configs)]}


@dataclass(frozen=True)
class Search:
    """Nothing here depends on our sources or our configs, so an upgrade loses no winner."""

    effort: str
    order: str
    #: Those that competed, the primary one first.
    families: list[str]
    #: The state of each user's template among them.
    templates: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, template: CUTLASSTemplate, effort: str) -> "Search":
        states = {name: _state(each) for name, each in _users_templates(template).items()}
        if isinstance(template, CandidateFamilies):
            return cls(effort, template.order, template.entered, states)
        return cls(effort, "any", [*map(family_name, list(template.configs())[:1])], states)

    def includes(self, wanted: "Search") -> bool:
        """Whether it tried all that `wanted` would, apart from the effort.

        Of our families only the primary one counts, as machines differ in their compilers.
        """
        return (
            self.order in (wanted.order, "any")
            and self.families[:1] == wanted.families[:1]
            and all(
                self.templates.get(name, {}).get("signature") == state["signature"]
                and matches(self.templates[name]["configs"], state["configs"])
                for name, state in wanted.templates.items()
            )
        )


def _entry(candidate: Candidate) -> Entry:
    return {
        **kernels.describe_config(candidate.config),
        "name": candidate.name,
        "runtime_args": canonical(candidate.runtime_args),
        "samples_us": None if candidate.time_us is None else list(candidate.time_us.samples_us),
        "rejection": candidate.rejection and candidate.rejection.partition("\n")[0],
    }


def _write(template: CUTLASSTemplate, search: Search, winner: Caller, tried: list[Entry]) -> None:
    """A winner whose source has changed gets a new file. The old one still serves old packages."""
    signatures = {name: state["signature"] for name, state in search.templates.items()}
    kernel = (winner.name, launch_key(winner.request._launch))
    key = files.digest(asdict(replace(search, templates=signatures)), kernel)
    record = {
        **winners.subject(template),
        "search": canonical(search),
        "winner": tried[0] | kernels.describe(winner, template),
        "others": tried[1:],
    }
    winners.write(winners.folder(template) / f"{key}.json", record)


def save(template: CUTLASSTemplate, effort: str, result: AutotuneResult) -> None:
    _write(template, Search.of(template, effort), result.winner, [*map(_entry, result.candidates)])


@dataclass(frozen=True)
class Stored:
    """A past search, as this template sees it."""

    template: CUTLASSTemplate
    search: Search
    #: The winner first.
    entries: list[Entry]
    #: False if it was made for the problem's unrounded form, whose binary gives other numbers.
    is_same_problem: bool = True

    @cached_property
    def tried(self) -> int:
        return len({files.digest(each["family"], each["config"]) for each in self.entries})

    @cached_property
    def today(self) -> Caller | None:
        """The winner, as the template generates it now."""
        return kernels.from_template(self.entries[0], self.template)

    @cached_property
    def is_checked(self) -> bool:
        """Whether `today` is the very kernel that passed the search's check."""
        today = self.today
        return bool(self.is_same_problem and today and kernels.is_unchanged(self.entries[0], today))

    @cached_property
    def checked(self) -> Caller | None:
        """The kernel that passed the check: today's, or else an earlier binary from the cache."""
        if self.is_checked or not self.is_same_problem:
            return self.today if self.is_checked else None
        problem, siblings = self.template.problem, self.template._siblings
        return kernels.from_binary(self.entries[0], problem, siblings, self.template, self.today)

    def result(self, winner: Caller) -> AutotuneResult:
        first, *others = (
            Candidate(
                each["config"] if config is None else config,
                each["name"],
                each["runtime_args"],
                Timing(each["samples_us"]) if each["samples_us"] else None,
                each["rejection"],
            )
            for each in self.entries
            for config in [kernels.config_of(each, self.template)]
        )
        first = replace(first, config=winner.config, name=winner.name)
        return AutotuneResult(self.template.problem, winner, (first, *others), cached=True)

    def save_as_checked(self, winner: Caller) -> None:
        _write(self.template, self.search, winner, self.entries)


def _of_first_release(template: CUTLASSTemplate, record: dict[str, Any]) -> Stored:
    listed, wanted = (record["winner"], *record["others"]), Search.of(template, "none")
    entries = [{**each, "family": first_release.family(each["config"])} for each in listed]
    found = Stored(template, wanted, entries)
    effort = first_release.effort(found.tried, bool(entries[0]["samples_us"]))
    if not is_ours(type(template)):
        # A user's template that was tuned alone: its configs must be the ones that were tried.
        configs = wanted.templates[""]["configs"][: found.tried]
        if all(any(matches(each["config"], x) for each in entries) for x in configs):
            return replace(found, search=Search(**canonical(wanted) | {"effort": effort}))
    ranked = [*map(family_name, template.configs())]
    tried = [*{files.digest(each["config"]): each["family"] for each in entries}.values()]
    primary = first_release.primary_family(tried, ranked, "".join(wanted.families[:1]))
    return replace(found, search=Search(effort, "any", [primary]))


def _records(template: CUTLASSTemplate, problem: GemmProblem) -> list[dict[str, Any]]:
    own = winners.subject_of(problem, template._stored_name, template.device, template._siblings)
    found = map(winners.read, winners.listed(winners.folder_of(own)))
    return [each for each in found if each and "winner" in each]


def _past(template: CUTLASSTemplate) -> Iterator[Stored]:
    records = _records(template, template.problem)
    for record in (searched := [each for each in records if "search" in each]):
        search = Search(*(record["search"][each.name] for each in fields(Search)))
        yield Stored(template, search, [record["winner"], *record["others"]])
    if searched and not is_ours(type(template)):
        return  # an older record cannot tell whether its template has been edited since
    yield from (_of_first_release(template, each) for each in records if "search" not in each)
    if unrounded := first_release.unrounded(template.problem):
        older = (each for each in _records(template, unrounded) if "search" not in each)
        yield from (replace(_of_first_release(template, x), is_same_problem=False) for x in older)


def _may_run(found: Stored, wanted: Search) -> bool:
    """Whether the winner is of a family, and sums in an order, that the template allows."""
    template, family = found.template, found.entries[0]["family"]
    if found.today is None:  # its config is gone, so it serves only where nothing can be built
        can_build = family not in FAMILIES or FAMILIES[family].fingerprint()
        is_allowed = isinstance(template, CandidateFamilies) or family in wanted.families
        is_in_order = wanted.order in ("any", found.search.order)
        return (settings.frozen() or not can_build) and is_allowed and is_in_order
    if wanted.order != "any":
        return found.today.config in template.configs()
    is_restricted = isinstance(template, CandidateFamilies) and settings.families()
    return settings.frozen() or not is_restricted or family in wanted.families


def find(template: CUTLASSTemplate, effort: str) -> list[Stored]:
    """The searches that stand for one at this effort, the best first. When frozen, any does."""
    if not (found := list(_past(template))):
        return []
    wanted = Search.of(template, effort)

    def serves(each: Stored) -> bool:
        order = settings.EFFORTS.index
        is_wide = each.search.effort != "none" and each.tried >= count(template, effort)
        is_enough = is_wide or order(each.search.effort) >= order(effort)
        return is_enough and each.search.includes(wanted)

    def rank(each: Stored) -> tuple[int, ...]:
        is_timed, has_template = each.search.effort != "none", each.today is not None
        width = (each.tried, len(each.search.families))
        return serves(each), has_template, each.is_checked, is_timed, *width

    usable = (x for x in found if (settings.frozen() or serves(x)) and _may_run(x, wanted))
    return sorted(usable, key=rank, reverse=True)
