"""Each store of the cache behind one interface, so that a kind of fault is tested on them all."""

import contextlib
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import cutlass_templates as ct
from cutlass_templates import log, settings, testing
from cutlass_templates.bench import timer
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.codegen.families.registry import FAMILIES, candidate_families
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device
from cutlass_templates.spec.siblings import ALONE
from cutlass_templates.testing import timing
from cutlass_templates.tune import loop, winners
from tests.host.stand_in import Benchmarker

PROBLEM = ct.GemmProblem(500, 512, 512, epilogue="relu(acc + bias[n])")
H100 = named_device("h100")
#: A forked process keeps the stand-ins, and need not import torch again.
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Store:
    #: Gives what is stored, and makes it first if need be.
    use: Callable[[], object]
    #: Its one record, from the root of the cache.
    pattern: str
    #: The counter that shows it being made.
    work: str

    def record(self):
        (path,) = settings.cache_dir().glob(self.pattern)
        return path

    def use_and_count(self):
        before = log.counters[self.work]
        return self.use(), log.counters[self.work] - before


def served(family, problem):
    """The problem, in a form that the family takes."""
    return replace(problem, _quantized="int8") if family == "quantized" else problem


def template_of(family, problem=PROBLEM):
    return FAMILIES[family].template(served(family, problem), H100, ALONE)


def job_of(family):
    return template_of(family).generate().request._job


def _binary(family):
    return get_binary(job_of(family)).cubin


def _winner(family):
    with settings.overridden(FAMILY=family):
        result = loop.tune(
            candidate_families(served(family, PROBLEM), H100), Benchmarker(), "fast", top=1
        )
    result.winner.precompile()
    return result.winner.name, str(result).replace(" (cached)", "")


def _race():
    ours = ct.CuteGemmTemplate(PROBLEM, H100).generate()
    return benchmark.run(Task(PROBLEM), ours, benchmark.Against.INDUCTOR, torch.device("cpu"))


def _bucket():
    return winners.representative(ct.CuteGemmTemplate(PROBLEM, H100))


def _own_kernel(x, us):
    x += 1


def _function():
    return testing.tune(_own_kernel, {"us": [4, 3]}, testing.JitArguments(torch.zeros(4)))


_WINNER = "winners/*/" + "[0-9a-f]" * 64 + ".json"
STORES = {
    **{
        f"{x}-binary": Store(partial(_binary, x), "binaries/*/*/entry.json", "compiled")
        for x in FAMILIES
    },
    **{f"{x}-winner": Store(partial(_winner, x), _WINNER, "tuned") for x in FAMILIES},
    "race": Store(_race, "winners/*/race-*.json", "benchmarked"),
    "bucket": Store(_bucket, "winners/buckets/*.json", "written"),
    "function": Store(_function, _WINNER, "tuned"),
}


def stand_in_for_the_gpu(monkeypatch):
    """A config of the toolkit takes as many microseconds as its first parameter's value."""

    def measure_calls(contenders, warmup_calls, calls):
        for call in contenders.values():
            call()
        return {x: timer.Timing([float(next(iter(x.config.values())))]) for x in contenders}

    def measure(*_):
        log.counters["benchmarked"] += 1
        return benchmark.Outcome(1.0, 2.0)

    def write(*args, original=winners.write):
        log.counters["written"] += 1
        original(*args)

    monkeypatch.setattr(timer, "measure_calls", measure_calls)
    monkeypatch.setattr(benchmark, "_measure", measure)
    monkeypatch.setattr(winners, "write", write)
    monkeypatch.setattr(timing, "launching_on", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(driver, "current_index", lambda: 0)
    monkeypatch.setattr(driver, "describe", lambda index: H100)
