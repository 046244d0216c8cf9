"""Real binaries, after a header that they include has changed."""

import shutil

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen import template
from cutlass_templates.inductor.lowering import dispatch
from tests.gpu.helpers import assert_exact, exact, ints, our_launches
from tests.host.upgrades import forget


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((300, 520, 136), torch.bfloat16),
        ((16, 256, 16384), torch.bfloat16),
        ((1, 512, 1024), torch.float16),
        ((256, 256, 256), torch.float64),
    ],
)
def test_a_winner_and_a_compiled_call(shape, dtype, frozen, monkeypatch, setting, tmp_path):
    setting("CACHE_DIR", tmp_path / "own")
    setting("FORCE", 1)
    m, n, k = shape
    a, b = ints(m, k, dtype=dtype), ints(n, k, dtype=dtype).T
    specs, make = [], dispatch.make_spec
    monkeypatch.setattr(dispatch, "make_spec", lambda *x: specs.append(make(*x)) or specs[-1])
    forget()
    torch.compile(lambda a, b: (a @ b).relu(), backend="cutlass")(a, b)

    def run():
        fused = torch.ops.cutlass_templates.fused_one(specs[-1], [a, b])
        for found in (ct.gemm(a, b, "relu(acc)"), fused):
            assert_exact(found, exact(a, b).relu())

    run()
    header = shutil.copytree(TEMPLATES, tmp_path / "templates") / "include/ct/math.cuh"
    header.write_text(header.read_text() + "// a later release\n")
    monkeypatch.setattr(template, "TEMPLATES", tmp_path / "templates")
    setting("FROZEN", frozen)
    forget()
    run()
    assert (log.counters["checked"], log.counters["tuned"]) == (0 if frozen else 2, 0)
    assert our_launches(run) == 2
