"""cpp_wrapper and AOTInductor, with real C++ wrappers that call our operator."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor.lowering import dispatch
from tests.host.stand_in import ints

#: A spec as the first release wrote it. Exported packages hold these, so it must stay readable.
FORMAT_1, *OF_OTHER_FAMILIES = (
    Path(__file__).with_name("spec_format_1.txt").read_text().splitlines()
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(
            ints(*x) for x in ((32, 16), (16, 32), (32, 32), (8, 16))
        )

    def forward(self, x):
        up, k, v, down = self.weights
        y = F.linear(x, up).relu()
        return F.linear(F.linear(y, k), down), F.linear(y, v)


def test_cpp_wrapper(gpu):
    model, x = Model().requires_grad_(False), ints(24, 16)
    found = torch.compile(model, backend="cutlass", options={"cpp_wrapper": True})(x)
    torch.testing.assert_close(found, model(x), rtol=0, atol=0)
    assert [each.siblings.count for each in gpu.launches] == [1, 2, 1]


LOAD = """
import sys, pytest, torch, cutlass_templates as ct
ct.register_ops()
model = torch._inductor.aoti_load_package(sys.argv[1])
from tests.host.stand_in import StandIn, ints
from tests.host.test_export import Model
gpu = StandIn(pytest.MonkeyPatch())
for m in (5, 300):
    torch.testing.assert_close(model(ints(m, 16)), Model()(ints(m, 16)), rtol=0, atol=0)
print(len(gpu.launches))
"""


def test_a_package_runs_in_a_new_process_at_any_size(gpu, tmp_path):
    rows = torch.export.Dim("rows", max=4096)
    exported = torch.export.export(Model(), (ints(24, 16),), dynamic_shapes=({0: rows},))
    path = torch._inductor.aoti_compile_and_package(
        exported,
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs=ct.inductor_options(None),
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", LOAD, path], cwd=root).split()[-1] == b"6"


def test_a_spec_of_format_1_still_runs(gpu):
    x, q, k = ints(24, 16), ints(32, 16), ints(16, 16)
    found = torch.ops.cutlass_templates.fused(FORMAT_1, [x, q.T, x, k.T])
    torch.testing.assert_close(found, [F.linear(x, w).relu() for w in (q, k)], rtol=0, atol=0)
    assert len(gpu.launches) == 1


def test_specs_of_format_1_name_their_families(gpu):
    x, w = ints(24, 16), ints(32, 16)
    for spec in OF_OTHER_FAMILIES:
        found = torch.ops.cutlass_templates.fused_one(spec, [x, w.T])
        torch.testing.assert_close(found, F.linear(x, w).relu(), rtol=0, atol=0)
    assert [type(each.job).__name__ for each in gpu.launches] == ["DSLJob", "LibraryJob"]


def test_a_range_that_runs_the_baseline_ignores_the_callers_autocast(gpu):
    x, q, k = ints(8, 16) * 2**20, ints(32, 16), ints(16, 16)  # too large for fp16
    expected = [F.linear(x, w).relu() for w in (q, k)]
    with torch.autocast("cpu", torch.float16):
        found = torch.ops.cutlass_templates.fused(FORMAT_1, [x, q.T, x, k.T])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not gpu.launches


def test_a_later_format_is_refused_by_name():
    with pytest.raises(ct.CantImplementError, match="later cutlass-templates"):
        dispatch.task_of(FORMAT_1.replace("'format':1", "'format':2"))
