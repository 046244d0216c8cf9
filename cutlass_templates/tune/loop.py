"""The autotune loop: rank, build, check, time, and time the finalists again."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path
from typing import Any, Protocol

from cutlass_templates import log, settings
from cutlass_templates.bench.timer import Timing
from cutlass_templates.build import files, pool
from cutlass_templates.build.binaries import find_binary
from cutlass_templates.build.nvcc import InterruptedBuildError
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.registry import CandidateFamilies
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
from cutlass_templates.tune import winners
from cutlass_templates.tune.ranking import rank
from cutlass_templates.tune.result import AutotuneResult, Candidate, progress

#: How many of the best-ranked configs each effort tries. `none` takes the first that is right.
CANDIDATES = {"none": 4, "fast": 6, "default": 16, "max": 96}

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
    count = top if top and effort != "none" else CANDIDATES[effort]
    configs = list(template.configs())[: max(count, CANDIDATES[effort])]
    if isinstance(template, CandidateFamilies) and template.is_prebuilt:
        configs = [each for each in configs if is_built(template, each)] or configs
    return configs[:count]


def _record_path(template: CUTLASSTemplate, effort: str) -> Path:
    configs = list(template.configs())[: CANDIDATES[effort]]
    return winners.winner_path(template, [effort == "none", *configs])


def _tried(result: AutotuneResult) -> int:
    return len({str(each.config) for each in result.candidates})


def stored(
    template: CUTLASSTemplate, effort: str | None = None, top: int | None = None
) -> AutotuneResult | None:
    """The widest search at this effort or above, if it tried at least `top` configs."""
    efforts = settings.EFFORTS[settings.EFFORTS.index(effort := _effort(effort)) :]
    paths = dict.fromkeys(_record_path(template, each) for each in reversed(efforts))
    found = filter(None, (winners.load(path, template) for path in paths))
    result = max(found, key=_tried, default=None)
    if (
        result
        and top
        and effort != "none"
        and _tried(result) < len(_shortlist(template, effort, top))
    ):
        return None
    if result:
        trials.vouch(result.winner.request._job)
    return result or (winners.load_any(template) if settings.frozen() else None)


def to_build(template: CUTLASSTemplate, effort: str | None, top: int | None) -> list[Any]:
    """The configs whose binaries a search of `top` would need: just the winner, once it is done."""
    effort = _effort(effort)
    configs = _shortlist(template, effort, top)[: 1 if effort == "none" else None]
    is_known = winners.listed(winners.folder(template))
    result = stored(template, effort, len(configs)) if is_known else None
    return [result.winner.config] if result else configs


def prebuild(template: CUTLASSTemplate, effort: str | None = None) -> None:
    """Starts to build what `tune` will need, in the background."""
    if not settings.frozen() and not stored(template, effort):
        for config in to_build(template, effort, None):
            pool.submit(template.generate(config).request._job)


def tune(
    template: CUTLASSTemplate,
    benchmarker: Benchmarker,
    effort: str | None = None,
    top: int | None = None,
    gpu_index: int | None = None,
) -> AutotuneResult:
    """The stored result, or else a new one. Processes that share a cache tune a problem once.

    With `top`, that many configs are tried, and the winner stands for this effort all the same.
    Given the judge's `gpu_index`, its trial worker starts while the candidates are built.
    """
    if result := stored(template, effort, top):
        return result
    if settings.frozen():
        raise FrozenMissError(
            f"the cache has no winner for {template.problem} on {template.device.name}, "
            f"and {settings.PREFIX}FROZEN forbids tuning"
        )
    effort = _effort(effort)
    path, configs = _record_path(template, effort), _shortlist(template, effort, top)
    with files.locked(path.parent.name):
        if result := stored(template, effort, top):
            return result
        search = _Search(template, benchmarker)
        with trials.expecting(gpu_index):
            result = search.first_right(configs) if effort == "none" else search.fastest(configs)
        log.counters["tuned"] += 1
        # A candidate whose build was cut short, or that lacked SMs, deserves its chance next time.
        if not any(isinstance(x, InterruptedBuildError | TooFewSMsError) for x in search.errors):
            winners.save(path, template, result)
        search.errors.clear()  # they refer to the search, which holds the judge's tensors
    return result


class _Search:
    def __init__(self, template: CUTLASSTemplate, benchmarker: Benchmarker) -> None:
        self.template = template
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

    def _variants(self, leader: Caller) -> list[Caller]:
        return [
            variant
            for knobs in self.template.runtime_variants(leader.config)
            if (variant := self.template.generate(leader.config, **knobs)).runtime_args
            != leader.runtime_args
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
            reason, is_faulty = str(error), isinstance(error, trials.TrialError)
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
