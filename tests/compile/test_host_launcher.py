"""A package's own C++ makes the very launches that Python makes.

Both run on the CPU. Python's launches are computed by torch and noted. A stand-in for the driver
then holds each of the package's to its note, and writes the results that were noted.
"""

import ctypes
import struct
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nvidia
import pytest
import torch
from cuda.bindings import driver as cu
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.codegen import host_launcher
from cutlass_templates.inductor.lowering import aoti
from cutlass_templates.runtime import packing, program, reducing_launcher
from cutlass_templates.spec import launch as spec
from cutlass_templates.tune import api
from tests import package_models
from tests.host import torch_kernel
from tests.host.stand_in import StandIn

RESIDENT_CLUSTERS = 12
HOOK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_void_p] * 3)
AS_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    (include,) = (x.parent for root in nvidia.__path__ for x in Path(root).glob("*/include/cuda.h"))
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    source = Path(__file__).with_name("emulation") / "driver.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{include}", source, "-o", path], check=True)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    return SimpleNamespace(include=include, path=path, hook=ctypes.c_void_p.in_dll(library, "hook"))


def image_of(job):
    return job.key.encode() + bytes(range(256)) * 9


def at_address(address, view, size):
    memory = (ctypes.c_char * (view.span * size)).from_address(address)
    return torch.frombuffer(memory, dtype=AS_BITS[size]).as_strided(*view)


class Note:
    """One launch by Python, which has just been computed."""

    def __init__(self, own, launch, bindings, values, appends):
        self.job, self.launch, self.geometry, grid = own.job, launch, None, ()
        if not isinstance(own.job, LibraryJob):
            self.geometry = packing.geometry(launch, bindings, RESIDENT_CLUSTERS)
            grid = self.geometry.grid
        numbers = {} if isinstance(launch, spec.FinishLaunch) else own.runtime_values
        self.layout = packing.layout(
            own.problem, launch, numbers, bindings, grid, RESIDENT_CLUSTERS
        )
        self.appends = dict(
            zip(packing.append_offsets(launch, len(bindings)), appends, strict=False)
        )
        self.head, self.tensors = own.problem.graph.head, []
        for (member, each), value in zip(
            packing.slots(own.problem, len(bindings)), values, strict=False
        ):
            view, size = bindings[member].views[each.field], each.dtype.size_bytes
            self.tensors.append((each.role, view, at_address(value.data_ptr(), view, size).clone()))

    def hold(self, name, image, numbers, params):
        if self.geometry:
            assert name.decode() == self.job.name + spec.entry_suffix(self.launch)
            assert ctypes.string_at(image, len(image_of(self.job))) == image_of(self.job)
            grid, *rest = self.geometry
            assert [*(ctypes.c_int64 * 7).from_address(numbers)] == [*(*grid, 1, 1)[:3], *rest]
        found = bytearray(ctypes.string_at(params, len(self.layout.constants)))
        expected = bytearray(self.layout.constants)

        def take_address(at):
            (address,), found[at : at + 8] = struct.unpack_from("Q", found, at), bytes(8)
            return address

        for _, at, each in self.layout.maps:
            kind = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{each.kind}")
            swizzle = getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{each.swizzle}")
            words = (*each.shape, *each.strides_bytes, *each.box, kind, swizzle)
            struct.pack_into("10Q", expected, at + 8, *words)
        for position, at, *_ in (*self.layout.maps, *self.layout.pointers):
            address = take_address(at)
            assert address
            if position < len(self.tensors):
                role, view, noted = self.tensors[position]
                there = at_address(address, view, noted.itemsize)
                if role == "output":
                    there.copy_(noted) if 0 not in view.strides else there[0].copy_(noted[0])
                assert torch.equal(there, noted), f"argument {position}"
        for position, at in self.layout.pointers:  # an axis of one value may have any stride
            shape = self.tensors[position][1].shape if position < len(self.tensors) else ()
            arg = self.launch.args[self.offsets.index(at % self.size)]
            for axis in (0, 2, 1) if arg.transposed else (0, 1, 2):
                at += 8
                if shape and shape[axis] == 1:
                    expected[at : at + 8] = found[at : at + 8]
        assert all(take_address(at) for _, at in self.layout.workspaces)
        outputs = [noted for role, _, noted in self.tensors if role == "output"]
        for (at, packed), noted in zip(self.appends.items(), outputs, strict=False):
            torch_kernel.append(found[at : at + len(packed)], noted[0], self.head)
            expected[at : at + len(packed)] = found[at : at + 16] + packed[16:]
        assert found == expected

    offsets = property(lambda self: spec.field_offsets(self.launch.args)[0])
    size = property(lambda self: spec.field_offsets(self.launch.args)[1])


def noting(notes, compute, plan, values, appends=()):
    compute(plan, values, appends)
    own, bindings = plan._program, plan._bindings
    launches = [own.launch]
    if isinstance(own.launch, spec.ReducingLaunch):
        views = reducing_launcher._partials_views(own.problem, own.launch, bindings[0])
        bindings = [SimpleNamespace(sizes=x.sizes, views=x.views | views) for x in bindings]
        launches.append(own.launch.finish)
    notes += [Note(own, each, bindings, values, appends) for each in launches]


def with_a_workspace_if_deep(template, *_):
    callers = map(template.generate, template.configs())
    is_deep = template.problem.k == 8192
    return next(x for x in callers if not is_deep or "WorkspaceArg" in str(x.request._launch))


def package_of(exported, path):
    options = ct.inductor_options(None, {"cpp.vec_isa_ok": False, "cpp.weight_prepack": False})
    with fresh_cache():
        return torch._inductor.aoti_compile_and_package(
            exported, package_path=str(path), inductor_configs=options
        )


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("forms", {"WorkspaceArg", "PartialsArg", "AlignedArg", "TensorMapArg"}),
        ("blocks", {"EdgeMapArg", "PartialsArg"}),
        ("decode", {"AppendArg"}),
        ("experts", {"TensorMapArg"}),
    ],
)
def test_the_launches_are_pythons(name, kinds, driver, monkeypatch, tmp_path):
    gpu, notes, faults = StandIn(monkeypatch), [], []
    monkeypatch.setattr(api, "tuned", with_a_workspace_if_deep)
    gpu.ours_us = lambda task, _: 1.0 if task.problem.features else 9.0
    monkeypatch.setattr(
        program.Plan, "_launch", lambda *x, f=program.Plan._launch: noting(notes, f, *x)
    )
    exported, calls = package_models.exported(name)
    through_python = torch._inductor.aoti_load_package(
        package_of(exported, tmp_path / "python.pt2")
    )
    expected = [through_python(*inputs) for inputs in calls]
    assert kinds <= {type(arg).__name__ for each in notes for arg in each.launch.args}

    def binary(job):
        is_library = isinstance(job, LibraryJob)
        return SimpleNamespace(cubin=driver.path.read_bytes() if is_library else image_of(job))

    monkeypatch.setattr(host_launcher, "get_binary", binary)
    monkeypatch.setattr(aoti, "is_exporting", lambda _: True)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(driver.include))
    path = package_of(package_models.exported(name)[0], tmp_path / "alone.pt2")
    with zipfile.ZipFile(path) as package:
        assert not any(b"cutlass_templates::fused" in package.read(x) for x in package.namelist())

    @HOOK
    def hook(*arguments):
        try:
            notes.pop(0).hold(*arguments)
        except Exception as error:
            faults.append(error)

    driver.hook.value, launches = ctypes.cast(hook, ctypes.c_void_p).value, len(gpu.launches)
    alone = torch._inductor.aoti_load_package(path)
    found = [alone(*inputs) for inputs in calls]
    if faults:
        raise faults[0]
    assert (notes, len(gpu.launches)) == ([], launches)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
