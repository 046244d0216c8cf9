"""The passes, and Inductor's own lowering and code generation for CUDA, with no GPU.

This reaches what only runs for CUDA tensors, on releases of torch that no GPU of ours has.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import narrow_models, quantized_models

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")

QKV, GATED, OUT, DOWN = "(256+256+256)x256", "512x256", "256x256", "256x512"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowering")
    settings = {"CUTLASS_TEMPLATES_STRICT": "1", "CUTLASS_TEMPLATES_CACHE_DIR": str(folder)}
    subprocess.run(
        [sys.executable, "-m", "tests.lowering.cases", folder / "results.json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    results = json.loads((folder / "results.json").read_text())

    def result(name):
        assert "error" not in results[name], results[name]["error"]
        return results[name]

    return result


def library_calls(code):
    return sorted(re.findall(r"extern_kernels\.(\w+)\(", code))


@pytest.mark.parametrize(
    ("name", "m", "choices"),
    [("prefill", 128, 1), ("no mode", 128, 1), ("dynamic", 130, 0), ("decode", 1, 0)],
)
def test_a_block_is_four_launches_of_ours(compiled, name, m, choices):
    found = compiled(name)
    ours = {entry["gemm"] for entry in found["report"] if entry["kernel"]}
    assert ours == {f"{m}x{sizes} bf16 rc" for sizes in (QKV, GATED, OUT, DOWN)}
    fused = ["cutlass_fused", *["cutlass_fused_one"] * (3 - choices)]
    assert library_calls(found["code"]) == fused + ["cutlass_gemm"] * choices
    assert not re.search(r"triton_\w*(silu|_mm)\w*\.run", found["code"])


@pytest.mark.parametrize("name", ["interleaved", "scattered", "copied back", "by bmm"])
def test_experts_are_two_launches_and_one_pointwise_kernel_with_no_atomics(compiled, name):
    code = compiled(f"experts {name}")["code"]
    assert library_calls(code) == ["cutlass_fused_one"] * 2
    after = code.partition("cutlass_fused_one(")[2]
    assert re.findall(r"(triton_[a-z]+)\w*\.run", after) == ["triton_poi"]
    assert "tl.atomic" not in code and "device_assert" not in code.rpartition("@triton.jit")[2]


def test_a_routers_softmax_and_its_picks_are_one_kernel(compiled):
    kernels, _, calls = compiled("router")["code"].partition("def call(")
    assert "aten.topk.default(" not in calls
    (only,) = (each for each in kernels.split("@triton.jit") if "max2(" in each)
    assert "exp(" in only


def test_the_head_start_hands_the_workers_every_kernel_and_only_our_sides_comes_again(compiled):
    sources = compiled("workers")
    assert len(set(sources["ahead"])) == 3
    assert [x for x in sources["later"] if x in sources["ahead"]] == sources["ahead"][-1:]


def test_a_decode_step_reads_its_experts_weights_in_place(compiled):
    assert library_calls(compiled("experts decoded")["code"]) == []


def test_a_decode_step_has_no_kernel_of_inductors(compiled):
    assert ".run(" not in compiled("decode")["code"]


def test_one_launch_normalises_rotates_and_appends_in_place(compiled):
    code = compiled("static cache")["code"]
    assert library_calls(code) == ["cutlass_appending"]
    assert re.search(r"cutlass_appending\(.*rms_norm.*swap.*\[arg\d+_1, arg\d+_1\], ", code)
    # After it, only the two counters are written.
    assert re.findall(r"(triton_[a-z]+)\w*\.run", code.rpartition("_appending(")[2]) == [
        "triton_for"
    ]


@pytest.mark.parametrize("name", ["rms norm layers", "layer norm layers"])
def test_only_the_first_norm_of_two_layers_is_inductors(compiled, name):
    code = compiled(name)["code"]
    assert [x.startswith("cutlass_fused") for x in library_calls(code)] == [True] * 8
    assert code.count("libdevice.rsqrt(") == 1
    assert len(re.findall(r"cutlass_fused\(.*swap\(", code)) == 2


def test_the_norm_after_a_residual_is_compiled_on_both_sides(compiled):
    with_norm = [code for code in compiled("no mode")["nested"] if "rsqrt" in code]
    assert [*map(library_calls, with_norm)] == [["cutlass_fused_one"], ["mm"]]


def test_a_gemv_meets_the_sum_that_inductor_makes_of_it(compiled):
    baselines = [code for code in compiled("decode")["nested"] if "cutlass_fused" not in code]
    assert [(library_calls(x), "tl.sum" in x) for x in baselines] == [([], True)] * 6


@pytest.mark.parametrize(("name", "in_comparisons"), [("prefill", False), ("decode", True)])
def test_coordinate_descent_is_kept_for_the_model_and_for_gemvs(compiled, name, in_comparisons):
    def descends(code):
        return {
            "'coordinate_descent_tuning': True" in x for x in re.findall("inductor_meta=.*", code)
        }

    found = compiled(name)
    assert descends(found["code"]) == ({True} if name == "prefill" else set())
    assert descends("".join(found["nested"])) == {in_comparisons}


def test_only_the_model_searches_for_the_split_of_a_mixed_order_reduction(compiled):
    found = compiled("norm gradient")
    assert found["searches"] == [False]
    mixed = [x for x in found["nested"] if "RSPLIT_SIZE" in x]
    assert mixed and all("'max_autotune_pointwise': True" in x for x in mixed)


def test_a_training_step_keeps_no_gemm_of_the_baseline(compiled):
    found = compiled("training")
    assert [bool(entry["kernel"]) for entry in found["report"]] == [True] * 5
    assert [x.startswith("cutlass_") for x in library_calls(found["code"])] == [True] * 5


def test_no_operand_is_stored_twice_and_no_gradient_is_copied(compiled):
    code = compiled("accumulation")["code"]
    assert code.count("cutlass_templates.accumulating.default(") == 1
    allocated = re.findall(r"empty_strided_cuda\((\(.*?\))", code)
    assert sorted(allocated) == ["(128, 256)", "(512, 256)"]
    assert code.count(".run(") == 2


def test_cpp_wrapper_calls_the_operator(compiled):
    found = compiled("cpp_wrapper")
    assert [bool(entry["kernel"]) for entry in found["report"]] == [True] * 2
    assert "cutlass_templates::fused_one" in found["code"] or "fused_one.default" in found["code"]
    assert "aoti_torch_cuda_mm_out" not in found["code"]


def test_a_package_holds_its_kernels_and_calls_no_operator(compiled):
    code = compiled("package")["code"]
    assert len(re.findall(r"cutlass_templates::call_\w+\(\{stream", code)) == 2
    assert code.count(r'"\x7f\x45\x4c\x46') == 2
    assert "proxy_executor_call_function" not in code and "aoti_torch_cuda_mm_out" not in code


@pytest.mark.parametrize("name", narrow_models.MODELS)
def test_each_format_is_one_launch(compiled, name):
    found = compiled(name)
    (entry,) = found["report"]
    assert entry["gemm"].endswith(narrow_models.MODELS[name][2])
    assert (library_calls(found["code"]), ".run(" in found["code"]) == (
        ["cutlass_fused_one"],
        False,
    )


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("name", quantized_models.TORCHAO)
def test_a_quantised_weight_is_read_in_place(compiled, name, m):
    """At M = 1 Inductor has made a sum of the product, and otherwise `woq_int8` of int8's."""
    found = compiled(f"{name} at {m}")
    (entry,) = found["report"]
    assert entry["gemm"].endswith(quantized_models.MODELS[name][2])
    assert library_calls(found["code"]) == ["cutlass_fused_one"]
    assert (
        ".run(" not in found["code"] and "torch.ops.aten" not in found["code"].split("def call")[1]
    )


def test_inductors_int8_pattern_is_undone_with_symbolic_rows(compiled):
    code = compiled("woq")["code"]
    assert library_calls(code) == ["cutlass_fused_one"] and "int8pack" not in code


def test_attention_reads_k_and_v_with_their_own_heads(compiled):
    found = compiled("grouped query")
    assert [bool(entry["dropped"]) for entry in found["report"]] == [True]
    allocated = re.findall(r"empty_strided_cuda\((\(.*?\))", found["code"])
    assert allocated == ["(2, 2, 32, 64)"] * 2


def test_a_causal_mask_is_never_written(compiled):
    found = compiled("causal")
    assert [entry["count"] for entry in found["report"] if entry["dropped"]] == [3, 3]
    assert len(re.findall(r"attention.default\(.*None, False, is_causal=True", found["code"])) == 3
    assert ".run(" not in found["code"]


def test_layers_read_one_copy_of_a_padding_mask(compiled):
    code = compiled("padding mask")["code"]
    assert (code.count(".run("), code.count("empty_strided_cuda((")) == (1, 1)
    assert "is_causal=True" not in code


def test_a_head_with_an_odd_n_copies_neither_its_weight_nor_its_result(compiled):
    code, (baseline,) = compiled("odd n")["code"], compiled("odd n")["nested"]
    assert "1008" in baseline
    assert (library_calls(code), ".run(" in code) == (["cutlass_fused_one"], False)


def test_a_padded_q_is_in_the_launch_of_k_and_v(compiled):
    found = compiled("padded")
    assert (library_calls(found["code"]), ".run(" in found["code"]) == (["cutlass_fused"], False)


@pytest.mark.parametrize("name", ["as tokens", "bottleneck"])
def test_a_convolution_is_a_launch_of_ours(compiled, name):
    assert library_calls(compiled(name)["code"]) == ["cutlass_fused_one"]


def test_the_work_between_a_heads_gemms_is_a_few_kernels_for_any_number_of_tokens(compiled):
    graphs = compiled("loss steps")["nested"]
    assert len(graphs) == 5 and sum(code.count(".run(") for code in graphs) <= 11
    assert all(re.search(r"assert_size_stride\w*\(.*\(s\d+, ", code) for code in graphs)


def test_a_gradient_is_padded_by_the_kernel_that_computes_it(compiled):
    calls = compiled("padded gradient")["code"].partition("def call(")[2]
    assert calls.count(".run(") == 1
    assert re.findall(r"empty_strided_cuda\(.*5003\), \((.*?)\)", calls) == ["1282048, 5008, 1"]


def test_an_outer_product_is_computed_by_its_readers(compiled):
    code = compiled("angles")["code"]
    assert "tl_math.cos" in code
    assert (library_calls(code), "triton_tem" in code) == ([], False)
