"""The real nvcc, among folders whose names mean something to a shell or to nvcc itself."""

import tempfile

import pytest

import cutlass_templates as ct
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.toolchain import find_toolchain

SOURCE = "#include <cute/config.hpp>\n__global__ void fill(float* x) { *x = 1; }"


@pytest.fixture
def tmpdir_named(tmp_path, monkeypatch):
    def use(name):
        (folder := tmp_path / name).mkdir()
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr(tempfile, "tempdir", None)
        return folder

    return use


@pytest.mark.parametrize("kind", [CompileJob, LibraryJob])
def test_odd_characters_in_tmpdir_and_in_the_headers_path(kind, tmpdir_named, tmp_path, setting):
    folder = tmpdir_named("a$b \"c\" 'd',é")
    (checkout := tmp_path / "a$b c,é").mkdir()
    (checkout / "include").symlink_to(find_toolchain().cutlass_include)
    setting("CUTLASS_DIR", checkout)
    assert get_binary(kind("fill", SOURCE, (), "sm_90a")).cubin[:4] == b"\x7fELF"
    assert not list(folder.iterdir())


@pytest.mark.parametrize("name", ["a`b", "a$(b)", "a${b"])
def test_a_tmpdir_that_nvcc_would_run_as_a_command_is_refused(tmpdir_named, name):
    tmpdir_named(name)
    with pytest.raises(ct.BuildError, match=r"^nvcc cannot work in .*Set TMPDIR[^\n]*$"):
        get_binary(CompileJob("fill", SOURCE, (), "sm_90a"))
