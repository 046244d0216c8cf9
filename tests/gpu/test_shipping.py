import json

import pytest

from tests.gpu.places import COMMAND, FROZEN, Places

SCRIPT = """
import json, torch
import torch.nn.functional as F
import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, ours_among

def model(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

torch.manual_seed(0)
shapes = ((16, 1024), (3072, 1024), (3072, 1024), (1024, 3072))
inputs = [torch.randn(x, device="cuda", dtype=torch.bfloat16) / 8 for x in shapes]
compiled = torch.compile(model, backend="cutlass")

def run():
    return compiled(*inputs), ct.gemm(inputs[0], inputs[1].T, "relu(acc)")

for found, expected in zip(run(), (model(*inputs), F.linear(*inputs[:2]).relu())):
    assert (found - expected).norm() < 0.02 * expected.norm()
print(json.dumps({"ours": ours_among(kernel_counts(run)).total(), "work": log.counters}))
"""
BLOCKS_SCRIPT = """
import copy, json, torch
import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts
from tests import block_models, cache_models

torch.manual_seed(0)
sizes = {"width": 256, "head": 64}
step, token = cache_models.model_and_inputs(cache_models.PUTS["counter"], 1, 1, "cuda", **sizes)
compiled = torch.compile(step, backend="cutlass")
cache_models.assert_steps_agree(step, compiled, copy.deepcopy(step), token)
layer = block_models.Block(**sizes).to("cuda", torch.bfloat16)
prompt = [each.cuda() for each in block_models.block_inputs(2, 40, **sizes)]
with torch.no_grad():
    found = torch.compile(layer, backend="cutlass")(*prompt)
    assert block_models.error(found, layer(*prompt)) < 0.02
    copies = [name for name in kernel_counts(lambda: compiled(*token)) if "index_" in name]
fused = " ".join(each.fused or "" for each in ct.report() if each.kernel)
print(json.dumps({"fused": fused, "copies": copies, "work": log.counters}))
"""


@pytest.fixture
def python(tmp_path):
    return Places(tmp_path, STRICT=1)


def ship(python, folder, script, top):
    """Leaves the cache in "moved". Gives what the recorded run printed, and what `warm` did."""
    recorded = python.script("recording", script, RECORD=folder / "work.jsonl")
    warmed = python("warming", *COMMAND, "warm", folder / "work.jsonl", "--top", top, "--json")
    python("warming", *COMMAND, "cache", "export", folder / "bundle")
    python("imported", *COMMAND, "cache", "import", folder / "bundle")
    (folder / "imported").rename(folder / "moved")
    return recorded, json.loads(warmed)


def test_record_warm_ship_and_run_frozen_with_no_nvcc(python, tmp_path):
    recorded, warmed = ship(python, tmp_path, SCRIPT, top="3")
    assert (recorded["ours"], recorded["work"].get("benchmarked")) == (1, None)
    assert warmed["tuned"] == 4
    assert python.script("moved", SCRIPT, FORCE=1, **FROZEN) == {"ours": 3, "work": {}}
    assert python.script("moved", SCRIPT, **FROZEN)["work"] == {}


def test_norms_rotations_and_the_append_are_served_frozen(python, tmp_path):
    ship(python, tmp_path, BLOCKS_SCRIPT, top="1")
    frozen = python.script("moved", BLOCKS_SCRIPT, FORCE=1, **FROZEN)
    assert (frozen["copies"], frozen["work"]) == ([], {})
    assert all(each in frozen["fused"] for each in ("rms_norm", "swap", ", n)"))
