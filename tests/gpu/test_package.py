"""AOTInductor's packages, in Python and in a C++ program that has no Python."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cutlass_templates as ct
from tests import package_models
from tests.block_models import error
from tests.gpu.helpers import our_launches


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    root, path = torch.__path__[0], tmp_path_factory.mktemp("loader") / "run_package"
    source = Path(__file__).parents[2] / "examples" / "run_package.cpp"
    libraries = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-ltorch_cuda", "-lc10"]
    folders = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    subprocess.run(["g++", "-std=c++20", source, "-o", path, *folders, *libraries], check=True)
    assert "libpython" not in subprocess.check_output(["ldd", path], text=True)
    return path


@pytest.mark.parametrize("name", package_models.MODELS)
def test_a_cpp_program_gets_pythons_bits(name, loader, setting, logged, tmp_path):
    setting("FORCE", 1)
    exported, calls = package_models.exported(name, "cuda")
    path = torch._inductor.aoti_compile_and_package(
        exported,
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs=ct.inductor_options(None),
    )
    assert "will need Python" not in logged.text
    bare = {"PATH": "", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    for inputs in calls[:1] if name == "decode" else calls:  # a step changes its cache
        package, eager = (
            torch._inductor.aoti_load_package(path),
            package_models.built(name, "cuda")[0],
        )
        found = tree_leaves(package(*inputs))
        assert error(found, [each.double() for each in tree_leaves(eager(*inputs))]) < 0.03
        torch.save(tuple(inputs), given := tmp_path / "inputs.pt")
        subprocess.run([loader, path, given, got := tmp_path / "outputs.pt"], env=bare, check=True)
        torch.testing.assert_close(list(torch.load(got, "cuda")), found, rtol=0, atol=0)
    assert our_launches(lambda: package(*inputs))
