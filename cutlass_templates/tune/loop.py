"""The autotune loop: rank, build, check, time, and time the finalists again."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from typing import Any, Protocol

from cutlass_templates import log, settings
from cutlass_templates.bench.timer import Timing
from cutlass_templates.build import files, pool
from cutlass_templates.build.binaries import find_binary
from cutlass_templates.build.nvcc import InterruptedBuildError
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.candidates import CandidateFamilies
from cutlass_templates.codegen.families.family import CANDIDATES
from cutlass_templates.codegen.families.user_template import TaggedConfig
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import (
    BuildError,
    CantImplementError,
    DeviceError,
    FrozenMissError,
    InvalidInputError,
    TooFewSMsError,
)
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.tune import kernels, searches, winners
from cutlass_templates.tune.ranking import rank
from cutlass_templates.tune.result import AutotuneResult, Candidate, progress

Caller = CUTLASSTemplateCaller


class Benchmarker(Protocol):
    """The part of tuning that needs the GPU."""

    def check(self, caller: Caller) -> str | None:
        """What is wrong with the kernel's result, if anything."""

    def time(self, callers: Sequence[Caller], rounds: int) -> Mapping[Caller, Timing]: ...


def _effort(effort: str | None) -> str:
    effort = effort or settings.effort()
    if effort not in CANDIDATES:
        raise InvalidInputError(f"unknown effort {effort!r}; use one of {', '.join(CANDIDATES)}")
    return effort


def is_built(template: CUTLASSTemplate, config: Any) -> bool:
    try:
        return find_binary(template.generate(config).request._job) is not None
    except CantImplementError:
        return False


def _shortlist(template: CUTLASSTemplate, effort: str, top: int | None = None) -> list[Any]:
    usual = searches.count(template, effort)
    count = top if top and effort != "none" else usual
    configs = list(template.configs())[: max(count, usual)]
    if isinstance(template, CandidateFamilies) and template.is_prebuilt:
        configs = [each for each in configs if is_built(template, each)] or configs
    return configs[:count]


def _past(template: CUTLASSTemplate, effort: str, top: int | None) -> list[searches.Stored]:
    """The searches at this effort or above that tried at least `top` configs, the best first."""
    found = searches.find(template, effort)
    if not found or not top or effort == "none" or settings.frozen():
        return found
    least = len(_shortlist(template, effort, top))
    return [each for each in found if each.tried >= least]


def _first_checked(past: Sequence[searches.Stored]) -> AutotuneResult | None:
    for each in past:
        if each.checked:
            trials.vouch(each.checked.request._job)
            return each.result(each.checked)
    for each in past if settings.frozen() else ():
        if each.today and each.is_same_problem:
            return each.result(kernels.without_binary(each.entries[0], each.today))
    return None


def _due_for_check(past: Sequence[searches.Stored]) -> Caller | None:
    """The best past winner, if its source has changed and this process can build it."""
    if past and not past[0].is_checked and (today := past[0].today) and kernels.can_build(today):
        return today
    return None


def stored(
    template: CUTLASSTemplate, effort: str | None = None, top: int | None = None
) -> AutotuneResult | None:
    """A past winner that can run with no check. If its source has changed, as it was built then."""
    return _first_checked(_past(template, _effort(effort), top))


def to_build(template: CUTLASSTemplate, effort: str | None, top: int | None) -> list[Any]:
    """The configs whose binaries a search of `top` would need: just the winner, once it is done."""
    effort = _effort(effort)
    configs = _shortlist(template, effort, top)[: 1 if effort == "none" else None]
    past = _past(template, effort, len(configs))
    if past and past[0].today and (past[0].is_checked or _due_for_check(past)):
        return [past[0].today.config]
    return [] if _first_checked(past) else configs


def prebuild(template: CUTLASSTemplate, effort: str | None = None) -> None:
    """Starts to build what `tune` will need, in the background."""
    if settings.frozen():
        return
    past = _past(template, _effort(effort), None)
    if due := _due_for_check(past):
        pool.prefetch(due.request._job)
    elif not _first_checked(past):
        for config in to_build(template, effort, None):
            pool.prefetch(template.generate(config).request._job)


def passes_check(caller: Caller, benchmarker: Benchmarker, gpu_index: int | None) -> bool:
    """Builds and checks a past winner whose source has changed."""
    log.counters["checked"] += 1
    with trials.expecting(gpu_index):
        try:
            pool.submit(caller.request._job).result()
            reason = benchmarker.check(caller)
        except (InterruptedBuildError, TooFewSMsError):
            raise  # they say nothing about the kernel
        except (BuildError, CantImplementError, DeviceError) as error:
            reason = str(error)
    if reason:
        log.logger().warning("%s is rejected for %s: %s", caller, caller.request.problem, reason)
    return not reason


def tune(
    template: CUTLASSTemplate,
    benchmarker: Benchmarker,
    effort: str | None = None,
    top: int | None = None,
    gpu_index: int | None = None,
) -> AutotuneResult:
    """The stored result, or else a new one. Processes that share a cache tune a problem once.

    A stored winner whose source has changed is checked again, and only if it fails is there a new
    search. With `top`, that many configs are tried, and the winner stands for this effort all the
    same. Given the benchmarker's `gpu_index`, its trial worker starts while the kernels are built.
    """
    effort = _effort(effort)
    past = _past(template, effort, top)
    if not _due_for_check(past) and (result := _first_checked(past)):
        return result
    if settings.frozen():
        raise FrozenMissError(
            f"the cache has no winner for {template.problem} on {template.device.name}, "
            f"and {settings.PREFIX}FROZEN forbids tuning"
        )
    with files.locked(winners.folder(template).name):
        past = _past(template, effort, top)
        if due := _due_for_check(past):
            if passes_check(due, benchmarker, gpu_index):
                past[0].save_as_checked(due)
                return past[0].result(due)
        elif result := _first_checked(past):
            return result
        search, configs = _Search(template, benchmarker, effort), _shortlist(template, effort, top)
        with trials.expecting(gpu_index):
            result = search.first_right(configs) if effort == "none" else search.fastest(configs)
        log.counters["tuned"] += 1
        # A candidate whose build was cut short, or that lacked SMs, deserves its chance next time.
        if not any(isinstance(x, InterruptedBuildError | TooFewSMsError) for x in search.errors):
            searches.save(template, effort, result)
        search.errors.clear()  # they refer to the search, which holds the benchmarker's tensors
    return result


class _Search:
    def __init__(self, template: CUTLASSTemplate, benchmarker: Benchmarker, effort: str) -> None:
        self.template = template
        self.effort = effort
        self.benchmarker = benchmarker
        self.rejected: list[Candidate] = []
        self.errors: list[Exception] = []

    def first_right(self, configs: Sequence[Any]) -> AutotuneResult:
        for config in configs:
            for caller in self._build_and_check([config], lambda: None):
                return self._result([(caller, None)])
        raise self._failure()

    def fastest(self, configs: Sequence[Any]) -> AutotuneResult:
        with progress(f"tuning {self.template.problem}", len(configs) + 2) as advance:
            callers = self._build_and_check(configs, advance)
            ranking = rank(callers, self.benchmarker.time, self._reject, self._variants, advance)
        if not ranking:
            raise self._failure()
        return self._result(ranking)

    def _variants(self, finalists: Sequence[Caller]) -> list[Caller]:
        """Each needs a check of its own, so a fast search tries only those of the leader."""
        return [
            variant
            for finalist in finalists[: 1 if self.effort == "fast" else None]
            for knobs in self.template.runtime_variants(finalist.config)
            if (variant := self.template.generate(finalist.config, **knobs)).runtime_args
            != finalist.runtime_args
            and self._is_right(variant)
        ]

    def _build_and_check(self, configs: Sequence[Any], advance: Callable[[], None]) -> list[Caller]:
        """The callers that build and are right. Each is checked while the others still build."""
        builds: dict[Future[Any], list[Caller]] = {}
        callers = []
        for config in configs:
            try:
                callers.append(self.template.generate(config))
            except CantImplementError as error:
                self.rejected.append(Candidate(config, rejection=str(error)))
                advance()
            else:
                builds.setdefault(pool.submit(callers[-1].request._job), []).append(callers[-1])
        right = set()
        for build in as_completed(builds):
            for caller in builds[build]:
                if self._is_right(caller, build):
                    right.add(caller)
                advance()
        return [caller for caller in callers if caller in right]

    def _is_right(self, caller: Caller, build: Future[Any] | None = None) -> bool:
        try:
            if build:
                build.result()
            reason = self.benchmarker.check(caller)
        except (BuildError, CantImplementError, DeviceError) as error:
            self.errors.append(error)
            reason = str(error)
            # A user who has registered a template wants to hear why it does not build.
            is_users = isinstance(caller.config, TaggedConfig) and isinstance(error, BuildError)
            is_faulty = is_users or isinstance(error, trials.TrialError)
        else:
            is_faulty = bool(reason)
        if is_faulty:
            log.logger().warning(
                "%s is rejected for %s: %s", caller, caller.request.problem, reason
            )
        if reason:
            self._reject(caller, reason)
        return not reason

    def _reject(self, caller: Caller, reason: str) -> None:
        self.rejected.append(
            Candidate(caller.config, caller.name, caller.runtime_args, None, reason)
        )

    def _result(self, ranking: Sequence[tuple[Caller, Timing | None]]) -> AutotuneResult:
        kept = [Candidate(x.config, x.name, x.runtime_args, us) for x, us in ranking]
        return AutotuneResult(self.template.problem, ranking[0][0], (*kept, *self.rejected), False)

    def _failure(self) -> Exception:
        if self.errors and len(self.errors) == len(self.rejected):
            return self.errors[0]  # no kernel even ran, so one cause is likely behind them all
        reasons = "".join(f"\n  {each.config}: {each.rejection}" for each in self.rejected)
        return CantImplementError(
            f"no config works for {self.template.problem}:{reasons or ' the template has none'}"
        )
