"""torch.compile on a GPU that is really short of memory, or whose kernels cannot be launched."""

import pytest
import torch
from torch._inductor.graph import GraphLowering

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import fusion
from cutlass_templates.tune import api, loop
from tests import narrow_models as models
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


def function(a, b):
    return (a @ b).relu()


@pytest.fixture
def own_cache(setting, shared_cache, cache_dir):
    setting("CACHE_DIR", cache_dir)
    setting("BASE_CACHE_DIRS", shared_cache)
    setting("FORCE", 1)


def test_a_model_that_leaves_no_room_to_tune_runs_on_the_baseline(own_cache, setting, logged):
    setting("STRICT", 0)
    a, b = ints(64, 4096), ints(65536, 4096).T
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300 * 2**20  # tuning needs a B of its own, of 512
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        found = torch.compile(function, backend="cutlass")(a, b)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_exact(found, exact(a, b).relu())
    warned = [x.message for x in logged.records if x.levelname == "WARNING" and "cutlass" in x.name]
    assert ["ran out of memory" in each for each in warned] == [True]

    torch.compiler.reset()
    compiled = torch.compile(function, backend="cutlass")
    assert_exact(compiled(a, b), found)
    assert our_launches(lambda: compiled(a, b)) == 1


def test_a_failure_after_code_was_generated_is_compiled_again(own_cache, setting, monkeypatch):
    def codegen(graph, real=GraphLowering.codegen):
        if "cutlass_fused" in (code := real(graph))[0].value:
            raise RuntimeError("injected")
        return code

    setting("STRICT", 0)
    monkeypatch.setattr(GraphLowering, "codegen", codegen)
    a, b = ints(512, 152), ints(264, 152).T
    compiled = torch.compile(lambda a, b: function(a.abs(), b), backend="cutlass")
    assert_exact(compiled(a, b), exact(a.abs(), b).relu())
    assert "met a RuntimeError" in str(ct.report())


def test_compiling_cold_or_warm_leaves_the_same_state(own_cache, setting):
    setting("FORCE", 0)
    setting("EFFORT", "fast")
    a, b = ints(512, 152), ints(264, 152).T
    copies, states = (a.clone(), b.clone()), []
    for _ in range(2):
        torch.compiler.reset()
        torch.manual_seed(1)
        states.append(torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()]))
        assert_exact(torch.compile(function, backend="cutlass")(a, b), exact(a, b).relu())
        states.append(torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()]))
    assert all(torch.equal(each, states[0]) for each in states)
    assert all(map(torch.equal, (a, b), copies))
    assert any(each.ours_us for each in ct.report())


@pytest.mark.parametrize("name", models.MODELS)
def test_each_format_runs_eagerly_when_it_cannot_be_launched(name, setting, monkeypatch):
    def refuse(*_):
        raise ct.DeviceError("injected")

    setting("FORCE", 1)
    monkeypatch.setattr(api, "tuned", lambda template, *_: template.generate())
    monkeypatch.setattr(loop, "prebuild", lambda *_: None)
    monkeypatch.setattr(dispatch.pool, "submit", refuse)
    model, inputs, _ = models.MODELS[name]
    inputs = [each.cuda() for each in inputs]
    graph = survey.trace(lambda *values: model(*values), *inputs)
    fusion.fuse(graph.graph)
    graph.recompile()
    setting("STRICT", 0)
    assert_exact(graph(*inputs).float().cpu(), models.expected(name))
    assert len(dispatch._abandoned) == 1
