import json
import os
import subprocess
import sys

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
COMMAND = ["-m", "cutlass_templates.cli.main"]


def test_record_warm_ship_and_run_frozen_with_no_nvcc(tmp_path):
    def python(place, *arguments, **settings):
        settings |= {"CACHE_DIR": tmp_path / place, "EFFORT": "default"}
        env = {f"CUTLASS_TEMPLATES_{name}": str(value) for name, value in settings.items()}
        env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / f"inductor-{place}")
        output = subprocess.check_output([sys.executable, *arguments], env=os.environ | env)
        return output.splitlines()[-1]

    recorded = json.loads(python("recording", "-c", SCRIPT, RECORD=tmp_path / "work.jsonl"))
    assert (recorded["ours"], recorded["work"].get("benchmarked")) == (1, None)
    warmed = python("warming", *COMMAND, "warm", tmp_path / "work.jsonl", "--top", "3", "--json")
    assert json.loads(warmed)["tuned"] == 4
    python("warming", *COMMAND, "cache", "export", tmp_path / "bundle")
    python("imported", *COMMAND, "cache", "import", tmp_path / "bundle")
    (tmp_path / "imported").rename(tmp_path / "moved")
    frozen = json.loads(python("moved", "-c", SCRIPT, FROZEN=1, FORCE=1, NVCC="/no/such/nvcc"))
    assert frozen == {"ours": 3, "work": {}}
    assert json.loads(python("moved", "-c", SCRIPT, FROZEN=1, NVCC="/no/such/nvcc"))["work"] == {}
