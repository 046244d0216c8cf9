"""Every private name of torch that we use. To follow a new release of torch, start here.

A name is looked up on first use, so direct calls never import Inductor.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_INDUCTOR = "torch._inductor"
_SELECT = f"{_INDUCTOR}.select_algorithm"

#: Our name, and the module and attribute that torch has it at.
NAMES = {
    # Plain Inductor.
    "config": f"{_INDUCTOR}.config:",
    "inductor_compile": f"{_INDUCTOR}:compile",
    "list_mode_options": f"{_INDUCTOR}:list_mode_options",
    "reset_cudagraph_trees": f"{_INDUCTOR}.cudagraph_trees:reset_cudagraph_trees",
    # The post-grad pass.
    "CustomGraphPass": f"{_INDUCTOR}.custom_graph_pass:CustomGraphPass",
    "InductorError": f"{_INDUCTOR}.exc:InductorError",
    "compile_fx": f"{_INDUCTOR}.compile_fx:compile_fx",
    "compile_fx_inner": f"{_INDUCTOR}.compile_fx:compile_fx_inner",
    "counters": "torch._dynamo.utils:counters",
    "dynamo_config": "torch._dynamo.config:",
    "inductor_cache_dir": f"{_INDUCTOR}.runtime.runtime_utils:cache_dir",
    "select_decomp_table": f"{_INDUCTOR}.decomposition:select_decomp_table",
    # Graphs.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "CUDNN_ATTENTION": "torch:ops.aten._scaled_dot_product_cudnn_attention.default",
    "CUDNN_BACKWARD": "torch:ops.aten._scaled_dot_product_cudnn_attention_backward.default",
    "EFFICIENT_ATTENTION": "torch:ops.aten._scaled_dot_product_efficient_attention.default",
    "EFFICIENT_BACKWARD": "torch:ops.aten._scaled_dot_product_efficient_attention_backward.default",
    "FLASH_ATTENTION": "torch:ops.aten._scaled_dot_product_flash_attention.default",
    "FOREACH_ADD": "torch:ops.aten._foreach_add.Scalar",
    "GROUPED_MM": "torch:ops.aten._grouped_mm.default",
    "INT4_MM": "torch:ops.aten._weight_int4pack_mm.default",
    "INT_MM": "torch:ops.aten._int_mm.default",
    "SCALED_GROUPED_MM": "torch:ops.aten._scaled_grouped_mm.default",
    "SCALED_MM": "torch:ops.aten._scaled_mm.default",
    "SCALED_MM_V2": "torch:ops.aten._scaled_mm_v2.default",
    "UNSAFE_INDEX": "torch:ops.aten._unsafe_index.Tensor",
    "UNSAFE_INDEX_PUT": "torch:ops.aten._unsafe_index_put.default",
    "UNSAFE_VIEW": "torch:ops.aten._unsafe_view.default",
    "auto_functionalized": "torch._higher_order_ops.auto_functionalize:auto_functionalized",
    "pytree": "torch.utils._pytree:",
    # Lowering, and Inductor's autotune choices.
    "ExternKernel": f"{_INDUCTOR}.ir:ExternKernel",
    "ExternKernelCaller": f"{_SELECT}:ExternKernelCaller",
    "ExternKernelChoice": f"{_SELECT}:ExternKernelChoice",
    "FallbackKernel": f"{_INDUCTOR}.ir:FallbackKernel",
    "MutationOutput": f"{_INDUCTOR}.ir:MutationOutput",
    "NoneLayout": f"{_INDUCTOR}.ir:NoneLayout",
    "SubgraphChoiceCaller": f"{_INDUCTOR}.codegen.subgraph:SubgraphChoiceCaller",
    "TensorBox": f"{_INDUCTOR}.ir:TensorBox",
    "TritonTemplateCaller": f"{_SELECT}:TritonTemplateCaller",
    "V": f"{_INDUCTOR}.virtualized:V",
    "as_storage_and_layout": f"{_INDUCTOR}.ir:as_storage_and_layout",
    "extern_kernels": f"{_SELECT}:extern_kernels",
    "get_algorithm_selector_cache": f"{_SELECT}:get_algorithm_selector_cache",
    "ir_node_to_tensor": f"{_INDUCTOR}.ir:ir_node_to_tensor",
    "is_storage_and_layout": f"{_INDUCTOR}.ir:is_storage_and_layout",
    "lowerings": f"{_INDUCTOR}.lowering:lowerings",
    "register_lowering": f"{_INDUCTOR}.lowering:register_lowering",
    "CacheArtifactManager": "torch.compiler._cache:CacheArtifactManager",
    # Nested compilations.
    "AsyncCompile": f"{_INDUCTOR}.async_compile:AsyncCompile",
    "CompileContext": "torch._guards:CompileContext",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "functorch_config": "torch._functorch.config:",
    "tracing": "torch._guards:tracing",
    "DeviceType": "torch._C:_autograd.DeviceType",
    # The baseline's library calls.
    "assert_async": "torch:_assert_async",
    "cslt_compress": "torch:_cslt_compress",
    "cslt_sparse_mm": "torch:_cslt_sparse_mm",
    "grouped_mm": "torch:_grouped_mm",
    "int_mm": "torch:_int_mm",
    "scaled_mm": "torch:_scaled_mm",
    # A warm call, which the public forms of these would slow.
    "any_requires_grad": "torch._C:_any_requires_grad",
    "bf16_reduction_flags": "torch._C:_get_cublas_allow_bf16_reduced_precision_reduction",
    "deterministic_algorithms": "torch._C:_get_deterministic_algorithms",
    "fp16_reduction_flags": "torch._C:_get_cublas_allow_fp16_reduced_precision_reduction",
}
#: Only a CUDA build has these.
CUDA_NAMES = {
    "current_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
}
#: These are None in a release that lacks them.
OPTIONAL_NAMES = {
    "CustomInferenceAwareGraphPass": f"{_INDUCTOR}.custom_graph_pass:CustomInferenceAwareGraphPass",
    "CachingAutotuner": f"{_INDUCTOR}.runtime.triton_heuristics:CachingAutotuner",
    "compile_triton_in_worker": f"{_INDUCTOR}.runtime.compile_tasks:_worker_compile_triton",
    "clear_on_fresh_cache": f"{_INDUCTOR}.utils:clear_on_fresh_cache",
    "set_triton_ptxas_path": f"{_INDUCTOR}.runtime.compile_tasks:_set_triton_ptxas_path",
}
#: The options of Inductor that we read or set.
OPTIONS = (
    *("_pre_fusion_custom_pass", "_post_fusion_custom_pass"),
    *("post_grad_custom_post_pass", "post_grad_custom_pre_pass"),
    *("max_autotune", "max_autotune_conv_backends", "max_autotune_gemm"),
    *("max_autotune_gemm_backends", "coordinate_descent_tuning", "shape_padding"),
    *("distributed_max_autotune_gemm", "pipeline_max_autotune_gemm", "cpp_wrapper", "freezing"),
    *("deterministic", "eager_numerics.division_rounding", "emulate_precision_casts"),
    *("fx_graph_cache", "fx_graph_remote_cache", "joint_custom_post_pass", "pattern_matcher"),
    *("autotune_num_choices_displayed", "max_autotune_report_choices_stats", "compile_threads"),
    *("triton.autotune_at_compile_time", "triton.cudagraphs", "triton.store_cubin"),
)


def __getattr__(name: str) -> Any:
    if not (place := NAMES.get(name) or CUDA_NAMES.get(name) or OPTIONAL_NAMES.get(name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        if name not in OPTIONAL_NAMES:
            raise
        found = None
    globals()[name] = found
    return found


@cache
def missing() -> list[str]:
    """The names and options that the installed torch lacks."""
    is_cuda = pkgutil.resolve_name("torch:backends.cuda.is_built")()
    options = (f"{_INDUCTOR}.config:{name}" for name in OPTIONS)
    places = dict.fromkeys([*NAMES.values(), *(CUDA_NAMES.values() if is_cuda else ()), *options])
    for place in list(places):
        with contextlib.suppress(ImportError, AttributeError):
            pkgutil.resolve_name(place)
            del places[place]
    return [place.replace(":", ".").rstrip(".") for place in places]


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_erased(node: Any) -> bool:
    """Whether an FX node has been taken out of its graph."""
    return bool(node._erased)


def forget_node_order(graph: Any) -> None:
    """Inductor numbers a graph's nodes once, when it first generates a Triton kernel from them."""
    vars(graph).pop("_inductor_kernel_metadata_node_to_idx_map", None)


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def call_subgraph_choice(choice: Any, inputs: Any) -> Any:
    """Runs a `SubgraphChoiceCaller` that Inductor has already compiled and timed."""
    return choice._compiled_module.call([*choice.sym_input_values, *inputs])


def is_training(graph: Any) -> bool:
    """Whether an FX graph is a forward or a backward pass, by the names that AOTAutograd gives."""
    inputs = graph.find_nodes(op="placeholder")
    return any(each.name.startswith(("primals_", "tangents_")) for each in inputs)


def may_be_recomputed(node: Any) -> bool:
    """Whether a checkpoint or a memory budget may have both passes compute a GEMM of forward."""
    if getattr(node.meta.get("recompute"), "name", "").endswith("RECOMPUTE"):
        return True
    budgets = (
        __getattr__("functorch_config").activation_memory_budget,
        node.meta.get("memory_budget", 1),
        (node.meta.get("custom") or {}).get("_region_activation_memory_budget", 1),
    )
    return bool(min(budgets) < 1 and node.meta.get("partitioner_tag") != "is_backward")


def mm_plus_mm_alpha(node: Any) -> Any:
    """For the node that Inductor's pattern makes of `add(mm, mm)`, that addition's `alpha`.

    None for any other node.
    """
    is_lowering = hasattr(node.target, "_inductor_lowering_function")
    if not is_lowering or node.target.__name__ != "mm_plus_mm":
        return None
    return node.target.args[0].output_node().kwargs.get("alpha", 1)


def is_woq_int8(node: Any) -> bool:
    """Whether Inductor's pattern has made it of `mm(x, convert(weight).T) * scales`."""
    is_lowering = hasattr(node.target, "_inductor_lowering_function")
    return is_lowering and node.target.__name__ == "woq_int8" and "weight" in node.kwargs


def update_output_strides(graph: Any, revised: Callable[[Any, Any], Any]) -> None:
    """Inductor notes each output's strides before the post-grad passes, and later enforces them."""
    output = graph.output_node()
    if noted := output.meta.get("original_output_strides"):
        results = output.args[0] if isinstance(output.args[0], list | tuple) else output.args
        output.meta["original_output_strides"] = list(map(revised, results, noted))
