import time

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.timer import measure
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from examples.custom_template import SimpleConfig, SimpleGemmTemplate
from tests.gpu.helpers import assert_exact, exact, ints


def test_tuning_leaves_no_trace_and_is_done_once(setting, cache_dir, capsys):
    setting("CACHE_DIR", cache_dir)
    problem = ct.GemmProblem(1024, 1024, 512, epilogue="relu(acc + bias[n])")
    ints(8, 8).double() @ ints(8, 8).double()  # cuBLAS keeps a workspace from its first call on
    torch.cuda.empty_cache()
    random_state, memory = torch.cuda.get_rng_state(), torch.cuda.memory_reserved()
    result = ct.autotune(problem, effort="fast")
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert torch.cuda.memory_reserved() <= memory
    assert all(each.time_us > 0 and not each.rejection for each in result.candidates)
    assert result.winner.name in capsys.readouterr().err

    log.counters.clear()
    again = ct.autotune(problem, effort="fast")
    assert (again.cached, again.candidates) == (True, result.candidates)
    assert not log.counters


class Saboteur(SimpleGemmTemplate):
    """Tile 16 writes nothing, and tile 32 misses the end of K. Both are faster than tile 8."""

    def render(self, config):
        source = super().render(config)
        if config.tile == 16:
            return source.replace("float acc = 0;", "float acc = 0; return;")
        return (
            source.replace("k < params.k;", "k + kTile < params.k;")
            if config.tile == 32
            else source
        )


def test_a_fast_wrong_kernel_cannot_win(setting, cache_dir):
    setting("CACHE_DIR", cache_dir)
    problem = ct.GemmProblem(500, 300, 193, dtype="fp32", epilogue="relu(acc + bias[n])")
    result = ct.autotune(Saboteur(problem), effort="fast")
    reasons = {each.config.tile: each.rejection for each in result.candidates}
    assert result.winner.config == SimpleConfig(8)
    assert "is nan" in reasons[16]
    assert "wrong result" in reasons[32]
    assert "1024 threads" in reasons[64]
    a, b, bias = (ints(*x, dtype=torch.float32) for x in ((500, 193), (193, 300), (300,)))
    assert_exact(result.winner(a, b, bias), torch.relu(exact(a, b) + bias))


def test_a_kernel_is_checked_with_its_flag_on_and_off():
    right, wrong = (
        ct.GemmProblem(
            128, 128, 64, epilogue=f"where(flag, acc, {x})", input_dtypes={"flag": "bool"}
        )
        for x in ("-acc", "2 * acc")
    )
    check = GpuBenchmarker(right, torch.device("cuda", 0)).check
    assert check(ct.CuteGemmTemplate(right).generate()) is None
    assert "wrong result" in check(ct.CuteGemmTemplate(wrong).generate())


def test_the_benchmarker_captures_the_host_out_of_the_timing():
    calls = []

    def work(x):
        calls.append(time.monotonic())
        return x + 1

    timing = measure({"work": work}, [(ints(8),)], rounds=50)["work"]
    assert len(timing.samples_us) == 50
    assert len(calls) == 2  # once to warm up, and once into the graph


def test_an_empty_graph_is_refused():
    with pytest.raises(ct.InvalidInputError, match="nothing to time"):
        measure({"idle": lambda x: None}, [(ints(8),)])
