"""The real nvcc, on kernels that are built together."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build import batch, pool
from cutlass_templates.build.binaries import find_binary, get_binary
from cutlass_templates.build.nvcc import CompileJob
from examples.custom_template import SimpleGemmTemplate
from tests.compile.test_kernels import sass
from tests.drawn import kernels
from tests.host.helpers import wait_for

SUMMED = ct.GemmProblem(512, 512, 256, epilogue="t = acc + bias[n]; t, sum(t * t, n)")


def filling(name, value="1"):
    source = f'#include <cstdint>\nextern "C" __global__ void {name}(int* x) {{ *x = {value}; }}'
    return CompileJob(name, source, (), "sm_90a", is_batchable=True)


def instructions(binary):
    return sorted(re.findall(r"/\*[0-9a-f]{4}\*/ +(.*?) *;", sass(binary.path)))


def two_jobs(family):
    if family == "cute":
        template = ct.CuteGemmTemplate(SUMMED, "h100")
        return [template.generate(x).request._job for x in template.configs()[:2]]
    name = next(x for x in kernels.NAMES if x.startswith(family))
    job = kernels.callers(name, 0)[0].request._job
    return [job, replace(job, name="other", source=job.source.replace(job.name, "other"))]


@pytest.mark.parametrize("family", ["cute", "gemv"])
def test_each_cubin_has_its_own_kernels_as_they_are_built_alone(family, setting, tmp_path):
    jobs = two_jobs(family)
    together = dict(batch.build(jobs))
    assert (list(together), log.counters["compiled"]) == (jobs, 2)
    assert [find_binary(job) for job in jobs] == [*together.values()]
    assert jobs[1].name.encode() not in together[jobs[0]].cubin
    setting("CACHE_DIR", tmp_path / "alone")
    assert instructions(together[jobs[0]]) == instructions(get_binary(jobs[0]))


def test_a_users_template_is_built_alone():
    class Own(ct.CuteGemmTemplate):
        pass

    for kind in (Own, SimpleGemmTemplate):
        job = kind(ct.GemmProblem(512, 512, 256), "h100").generate().request._job
        assert batch.kind(job) != batch.kind(replace(job, source=job.source + "\n"))


def test_racing_batches_build_each_job_once():
    jobs = [filling(f"fill{i}_") for i in range(3)]
    with ThreadPoolExecutor(2) as threads:
        built = [*threads.map(lambda x: dict(batch.build(x)), (jobs, jobs[::-1]))]
    assert (sorted(map(len, built)), log.counters["compiled"]) == ([0, 3], 3)


@pytest.fixture
def queued(setting, monkeypatch):
    """Submits jobs while a pool's workers are busy. Gives their futures, and the batches' sizes."""
    own, sizes, build = pool._Pool(), [], batch.build
    monkeypatch.setattr(batch, "build", lambda jobs: sizes.append(len(jobs)) or build(jobs))

    def submit(jobs, workers=1):
        setting("JOBS", workers)
        with own._lock:
            futures = [own.submit(job) for job in jobs]
        own._executor.shutdown()
        return futures, sizes

    return submit


def test_a_long_queue_goes_in_even_batches(queued):
    jobs = [filling(f"fill{i}_") for i in range(batch.MAX_JOBS + 2)]
    futures, sizes = queued(jobs)
    assert sizes == [3, 3]
    assert all(job.name in x.result().report for job, x in zip(jobs, futures, strict=True))


def test_with_a_worker_for_each_job_there_is_no_batch(queued):
    futures, sizes = queued([filling("one"), filling("two")], workers=2)
    assert (sizes, [each.result().is_new for each in futures]) == ([], [True, True])


@pytest.fixture
def gathered(setting, monkeypatch):
    """A pool of two workers that builds nothing, and the sizes of the batches that they take."""
    setting("JOBS", 2)
    own, sizes = pool._Pool(), []

    def build(futures):
        sizes.extend([len(futures)] if futures else [])
        for future in futures.values():
            future.set_result(None)

    monkeypatch.setattr(own, "_build", build)
    yield own, sizes
    own._executor.shutdown()


def test_jobs_that_are_gathered_start_in_batches(gathered):
    own, sizes = gathered
    with own.gathering():
        futures = [own.prefetch(filling(f"fill{i}_")) for i in range(6)]
        assert not wait(futures, 0.2).done
    assert not wait(futures, 120).not_done
    assert (max(sizes), sum(sizes)) == (3, 6)


def test_gathering_holds_back_no_long_queue_and_no_job_that_is_waited_for(gathered):
    own, _ = gathered
    with own.gathering():
        assert not wait([own.submit(filling("needed"))], 120).not_done
    wait_for(lambda: not own._pending)
    with own.gathering():
        assert not wait([own.prefetch(filling(f"fill{i}_")) for i in range(15)], 120).not_done


def test_a_source_that_does_not_compile_fails_alone(queued):
    (good, bad, last), sizes = queued([filling("good"), filling("bad", "unknown"), filling("last")])
    assert (sizes, good.result().is_new, last.result().is_new) == ([3], True, True)
    with pytest.raises(ct.BuildError, match=r'nvcc failed on bad: kernel.cu\(2\).*"unknown"'):
        bad.result()
