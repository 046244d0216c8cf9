"""What pip makes of the documented commands. The index is a folder of wheels that hold metadata."""

import json
import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = ProjectMetadata(str(ROOT), PluginManager()).core
NVCC_EXTRAS = ("nvcc", "cccl", "crt", "nvvm", "cudart")


def cuda_torch(toolkit, bindings):
    return [f"cuda-toolkit[cudart]=={toolkit}", f"cuda-bindings{bindings}", "filelock"]


#: How the real packages depend on one another.
INDEX = {
    "torch 2.14.1": cuda_torch("13.0.3", ">=13.0.3,<14"),
    "torch 2.13.0+cpu": ["filelock"],
    "torch 2.11.0": cuda_torch("13.0.2", ">=13.0.3,<14"),
    "nvidia-cutlass 4.2.0.0": ["cuda-python>=11.8.0"],
    "nvidia-cutlass-dsl 4.9.0": ["cuda-bindings>=12.8"],
    **{
        f"cuda-toolkit {x}": [f'nvidia-cuda-nvcc=={x}; extra == "nvcc"']
        for x in ("13.0.2", "13.0.3", "13.5.1")
    },
    **{f"nvidia-cuda-nvcc {x}": [] for x in ("13.0.2", "13.0.3", "13.5.1")},
    **{f"cuda-python {x}": [f"cuda-bindings~={x}"] for x in ("12.9.4", "13.0.3", "13.5.1")},
    **{f"cuda-bindings {x}": [] for x in ("12.9.4", "13.0.3", "13.5.1")},
}
FOR_CUDA_12 = {
    "torch 2.11.0+cu128": cuda_torch("12.8.1", ">=12.9.4,<13"),
    "cuda-toolkit 12.8.1": [],
    "cuda-bindings 12.9.4": [],
}
FOR_CUDA_13 = {x: INDEX[x] for x in ("torch 2.11.0", "cuda-toolkit 13.0.2", "cuda-bindings 13.0.3")}


def dist_info(package, requirements):
    """The name of its folder, and its files."""
    name, version = package.split()
    lines = [
        *("Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"),
        *(f"Provides-Extra: {x}" for x in NVCC_EXTRAS if name == "cuda-toolkit"),
        *(f"Requires-Dist: {x}" for x in requirements),
    ]
    files = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true"}
    return f"{name.replace('-', '_')}-{version}", files


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    ours = [*PROJECT.dependencies, *(x for y in PROJECT.optional_dependencies.values() for x in y)]
    others = {Requirement(x).name for x in ours} - {x.split()[0] for x in INDEX} - {PROJECT.name}
    for package, requirements in (INDEX | {f"{name} 999": [] for name in others}).items():
        stem, files = dist_info(package, requirements)
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for name, text in files.items():
                wheel.writestr(f"{stem}.dist-info/{name}", text)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    return folder


@pytest.fixture
def would_install(index, tmp_path):
    """Gives the versions that a command would install, in a venv that holds `present`."""

    def run(command, present=None):
        venv.create(tmp_path / "venv", symlinks=True)
        (site,) = tmp_path.glob("venv/lib/*/site-packages")
        for package, requirements in (present or {}).items():
            stem, files = dist_info(package, requirements)
            (site / f"{stem}.dist-info").mkdir()
            (site / f"{stem}.dist-info/METADATA").write_text(files["METADATA"])
        (wheel,) = index.glob("cutlass_templates-*")
        arguments = re.sub(r'^(-e )?("?)\.', rf"\2{wheel}", command.partition("pip install ")[2])
        pip = f"{sys.executable} -m pip --python {tmp_path}/venv/bin/python install"
        options = f"--dry-run --quiet --report - --no-index --find-links {index}"
        env = {"PATH": f"{tmp_path}/venv/bin:{os.defpath}", "PIP_CONFIG_FILE": os.devnull}
        report = subprocess.check_output(f"{pip} {options} {arguments}", shell=True, env=env)
        found = (each["metadata"] for each in json.loads(report)["install"])
        return {each["name"]: each["version"] for each in found}

    return run


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S))
    return [x.strip() for x in re.split(r"&&|\n", blocks) if "pip install" in x]


def beside_torch():
    """The manual's command for CUDA 13, then that for CUDA 12."""
    return [x for x in commands("docs/getting-started.md") if "torch==" in x]


@pytest.mark.parametrize("command", commands("README.md"))
def test_a_new_venv_gets_the_newest_cuda_torch_and_its_nvcc(would_install, command):
    found = would_install(command)
    assert (found["torch"], found["nvidia-cuda-nvcc"]) == ("2.14.1", "13.0.3")


@pytest.mark.parametrize("command", [beside_torch()[0], 'pip install ".[nvcc]"'])
def test_a_torch_for_cuda_13_stays_and_gets_its_nvcc(would_install, command):
    found = would_install(command, FOR_CUDA_13)
    assert ("torch" in found, found["nvidia-cuda-nvcc"]) == (False, "13.0.2")


@pytest.mark.parametrize("command", [beside_torch()[1], "pip install ."])
def test_a_torch_for_cuda_12_stays(would_install, command):
    found = would_install(command, FOR_CUDA_12)
    assert found["cuda-python"] == "12.9.4"
    assert not found.keys() & {"torch", "cuda-toolkit", "cuda-bindings"}


def test_a_torch_for_cuda_12_that_names_no_bindings_gets_those_of_12(would_install):
    found = would_install(beside_torch()[1], {"torch 2.11.0+cu128": []})
    assert ("torch" in found, found["cuda-bindings"]) == (False, "12.9.4")


@pytest.mark.parametrize("release", ["4.4.1", "4.5.2", "4.6.0"])
def test_a_dsl_that_another_package_pins_stays(would_install, release):
    dsl = {f"nvidia-cutlass-dsl {release}": ["cuda-python>=12.8"]}
    found = would_install(beside_torch()[0], FOR_CUDA_13 | dsl)
    assert "cutlass-templates" in found
    assert not found.keys() & {"torch", "nvidia-cutlass-dsl"}


def test_the_released_extras_are_kept():
    assert PROJECT.optional_dependencies.keys() >= {"nvcc", "ray", "dev"}


def test_ci_runs_the_readmes_test_command():
    (line,) = re.findall(r"^.*&& \S*pytest$", (ROOT / "README.md").read_text(), re.M)
    assert line in (ROOT / ".ci/run").read_text()
