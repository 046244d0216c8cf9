"""Lets a CUDA build of torch lower and generate code for an H100 that is not there.

Tensors are fake. Timings are rigged, no Triton kernel is built, and generated code is not run.
The patches fill torch's caches, so they are for a process of their own.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.utils._triton
from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    warp_size=32,
)
OPTIONS = {
    "benchmark_epilogue_fusion": False,
    "compile_threads": 1,
    "force_disable_caches": True,
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "test_configs.max_mm_configs": 2,
}


def _describe_to_torch(patch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    for name, result in {
        "is_available": True,
        "device_count": 1,
        "_get_device_properties": H100,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("_lazy_init", "set_rng_state", "synchronize", "empty_cache")),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
    }.items():
        patch.setattr(torch.cuda, name, lambda *_, result=result, **__: result, raising=False)
    patch.setattr(torch._C, "_cuda_getDevice", lambda: 0)
    patch.setattr(torch.accelerator, "is_available", lambda: False)
    patch.setattr(FakeTensorMode, "avoid_device_init", True)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    patch.setattr(torch.utils._triton, "triton_backend", lambda: backend)
    patch.setattr(torch._subclasses.fake_tensor, "init_gpu_context", lambda device: None)


class FakeGpu:
    def __init__(self):
        #: The code of the model's graphs, and that of the subgraphs compiled for comparisons.
        self.code, self.nested_code = [], []
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        patch = pytest.MonkeyPatch()
        _describe_to_torch(patch)
        self._rig_inductor(patch)
        self._rig_backend(patch)

    def empty(self, shape, strides, dtype, device="cuda"):
        with _disable_current_modes(), self.mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def _at_its_hints(self, value):
        if isinstance(value, torch.Tensor):
            layout = ([*map(self._at_its_hints, x)] for x in (value.shape, value.stride()))
            return self.empty(*layout, value.dtype, value.device)
        return value.node.hint if isinstance(value, torch.SymInt) else value

    def _rig_inductor(self, patch):
        from torch._inductor.select_algorithm import AlgorithmSelectorCache

        def timings(_self, choices, *_, **__):
            return {x: 1.0 if x.name.startswith("cutlass_") else 2.0 for x in choices}

        def compile_to_module(graph):
            generate = graph.codegen_with_cpp_wrapper if graph.cpp_wrapper else graph.codegen
            is_nested = not config.post_grad_custom_post_pass
            (self.nested_code if is_nested else self.code).append(code := generate()[0].value)
            if not graph.cpp_wrapper:
                compile(code, "generated", "exec")
            graph.cache_key, graph.cache_path, graph.cache_linemap = "key", __file__, []
            found = [x and x.meta["val"] for x in graph.orig_gm.graph.output_node().args[0]]
            values = [*map(self._at_its_hints, found)]
            return SimpleNamespace(call=lambda _: values, __file__=__file__, key="key")

        for name, value in OPTIONS.items():
            patch.setattr(f"torch._inductor.config.{name}", value)
        patch.setattr(PythonWrapperCodegen, "generate_and_run_autotune_block", lambda _: None)
        patch.setattr(AlgorithmSelectorCache, "make_precompile_fn", lambda *_, **__: dict)
        patch.setattr(AlgorithmSelectorCache, "benchmark", timings)
        patch.setattr(GraphLowering, "compile_to_module", compile_to_module)

    def _rig_backend(self, patch):
        from cutlass_templates.bench.timer import Timing
        from cutlass_templates.inductor.autotune import attention, benchmark, contenders, in_place
        from cutlass_templates.runtime import driver, tinygemm
        from cutlass_templates.spec.device import named_device
        from cutlass_templates.tune import api, loop

        def subgraph_inputs(subgraph, device, seed=0):
            found = subgraph.inputs.values()
            return [self.empty(x.shape, x.strides, x.dtype, x.device_beside(device)) for x in found]

        def measure(*args, real=benchmark._measure):
            """Two calls save more together than apart."""
            if (subgraph := args[-1]) is None:
                return benchmark.Outcome(9.0, 10.0)
            outcome = real(*args)
            return outcome if len(subgraph.calls) == 1 else benchmark.Outcome(1.0, 10.0)

        def times(timed, sets):
            return {name: Timing([9.0 if name == "ours" else 10.0]) for name in timed}

        patch.setattr(driver, "has_gpu", lambda: True)
        patch.setattr(driver, "describe", lambda index: named_device("h100"))
        patch.setattr(tinygemm, "_reads_like_us", lambda *_: True)
        patch.setattr(api, "tuned", lambda template, *_: template.generate())
        patch.setattr(loop, "prebuild", lambda *_: None)
        patch.setattr(contenders, "subgraph_inputs", subgraph_inputs)
        patch.setattr(attention, "_require_agreement", lambda *_: None)
        patch.setattr(in_place, "require_same_bits", lambda *_: None)
        patch.setattr(benchmark, "_measure", measure)
        patch.setattr(benchmark, "measure", times)
