"""The commands, run from a wheel and outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", site / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)  # the wheel is built from the sdist
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *site.glob("dist/*.whl")], check=True, capture_output=True)

    def run(*args):
        env = os.environ | {"PYTHONPATH": str(site)}
        command = [site / "bin/cutlass-templates", *args]
        return subprocess.run(command, cwd=site / "dist", env=env, capture_output=True, text=True)

    where = "from cutlass_templates.build.package import TEMPLATES; print(TEMPLATES)"
    found = subprocess.check_output([sys.executable, "-c", where], cwd=site, text=True)
    assert found.strip() == str(site / "cutlass_templates/templates")
    return run


def test_render_prints_the_source(cli):
    done = cli("render", "512x1024x256", "--dtype", "fp16", "--epilogue", "relu(acc + bias[n])")
    assert "// Epilogue: max(acc + bias[n], 0.0)" in done.stdout
    assert "k16.f32.f16.f16" in done.stdout


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["512x512"], "must be MxNxK"),
        (["8x8x8", "--epilogue", "acc +"], "bad epilogue"),
        (["8x8x8", "--gpu", "v100"], "unknown GPU name 'v100'"),
    ],
)
def test_bad_input_is_one_line(cli, args, cause):
    done = cli("render", *args)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*\n", done.stderr)


def test_doctor_builds_a_kernel_or_says_why_not(cli, setting):
    done = cli("doctor")
    assert (done.returncode, "built a kernel for sm_90a" in done.stdout) == (0, True)
    setting("NVCC", "/no/such/nvcc")
    done = cli("doctor")
    assert (done.returncode, "FAIL  toolchain  nvcc was not found" in done.stdout) == (1, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_demo_builds_and_says_that_nothing_was_timed(cli, cache_dir):
    assert "Built 2 kernels. Nothing was timed." in cli("demo").stdout
    assert [path.read_bytes()[:4] for path in cache_dir.rglob("*.cubin")] == [b"\x7fELF"] * 2
