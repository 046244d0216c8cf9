"""Runs a Hopper kernel's own epilogue on the CPU, built by g++ with the headers in emulation/.

The parameters and the grid are packed by the real code. torch does the multiplication. This checks
indices, masks, barriers and the order of sums, and says nothing of TMA, WGMMA or the launch.
"""

import ctypes
import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import torch

from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.runtime import packing
from cutlass_templates.spec.launch import CONDITIONAL, TENSOR_FORMAT, ReducingLaunch, entry_suffix
from tests.host.torch_kernel import products_of, viewed

EMULATION = Path(__file__).with_name("emulation")
RESIDENT_CLUSTERS = 2
GUARD_VALUES = 4096
ENTRY = """
extern "C" bool launch{entry}(const void* bytes, int blocks, int threads) {{
  static {params} params;
  std::memcpy(&params, bytes, sizeof params);
  return emulation::launch([] {{ {name}{entry}(params); }}, blocks, threads);
}}
"""


class Compiler:
    """CUTLASS's headers are parsed once."""

    def __init__(self, folder):
        self._folder, self._libraries = folder, {}
        toolchain = find_toolchain()
        dry_run = [toolchain.nvcc, "--dryrun", "-cubin", "kernel.cu"]
        steps = subprocess.check_output(dry_run, stderr=subprocess.STDOUT, text=True)
        cuda = Path(re.search(r'INCLUDES="-I(.*?)"', steps)[1])
        folders = (
            folder,
            EMULATION,
            TEMPLATES / "include",
            toolchain.cutlass_include,
            cuda,
            cuda / "cccl",
        )
        flags = ["-std=c++20", "-w", "-Wno-psabi", "-fPIC", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
        self._command = ["g++", "-DNDEBUG", *flags, *(f"-I{each}" for each in folders)]
        header = ["-xc++-header", EMULATION / "threads.h", "-o", folder / "threads.h.gch"]
        subprocess.run([*self._command, *header], check=True)

    def library(self, job, launch):
        if job.name not in self._libraries:
            source = '#include "threads.h"\n' + job.source
            source += ENTRY.format(name=job.name, entry="", params="Members")
            if isinstance(launch, ReducingLaunch):
                source += ENTRY.format(name=job.name, entry="_finish", params="FinishParams")
            path = self._folder / f"{job.name}.so"
            command = [*self._command, "-shared", "-Wl,-Bsymbolic", "-xc++", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            self._libraries[job.name] = ctypes.CDLL(str(path))
        return self._libraries[job.name]


class EmulatedLauncher:
    is_untried = False

    def __init__(self, compiler, problem, job, launch, runtime_values, bindings, values):
        self._problem, self._entry, (self._binding,) = problem, entry_suffix(launch), bindings
        self._library = compiler.library(job, launch)
        self._geometry = packing.geometry(launch, bindings, RESIDENT_CLUSTERS)
        self._layout = packing.layout(problem, launch, runtime_values, bindings)
        self._may_skip = replace(CONDITIONAL, value=1) in launch.args

    def _params(self, values):
        params = bytearray(self._layout.constants)
        for position, at, tensor_map in self._layout.maps:
            down, across = (x // values[position].itemsize for x in tensor_map.strides_bytes)
            pointer = values[position].data_ptr()
            struct.pack_into(TENSOR_FORMAT, params, at, pointer, across, down, 1)
        for position, at in self._layout.pointers:
            struct.pack_into("Q", params, at, values[position].data_ptr())
        for position, at, _ in self._layout.numbers:
            struct.pack_into("f", params, at, values[position])
        return bytes(params)

    def _run(self, values):
        launch = getattr(self._library, f"launch{self._entry}")
        launch.restype = ctypes.c_bool
        (blocks,), threads = self._geometry[:2]
        assert launch(self._params(values), blocks, threads), "some threads wait for ever"

    def __call__(self, values):
        if self._entry:
            return self._run(values)
        problem = self._problem
        inputs = viewed(problem.inputs, values, self._binding)
        products = torch.stack(products_of(problem, inputs)).float().contiguous()
        ctypes.c_void_p.in_dll(self._library, "emulated_products").value = products.data_ptr()
        # Partials start as a NaN of ours, with more of it on both sides.
        first = len(values) - len(problem.partials)
        frames = [torch.full((x.numel() + 2 * GUARD_VALUES,), -2).int() for x in values[first:]]
        inner = [each[GUARD_VALUES:-GUARD_VALUES] for each in frames]
        self._run([*values[:first], *inner])
        for partials, frame, written in zip(values[first:], frames, inner, strict=True):
            assert self._may_skip or (written != -2).all(), "a partial is never written"
            assert (frame != -2).sum() == (written != -2).sum(), "a store misses the partials"
            partials.view(-1).copy_(written.view(torch.float32))
