import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import sympy
import torch
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.spec.dtypes import DTYPES
from examples.custom_template import SimpleConfig, SimpleGemmTemplate
from tests.kernel_cases import config

PROBLEM = ct.GemmProblem(4096, 4096, 4096, epilogue="alpha * acc + bias[n]")
CONFIG = config(128, 128)


def template(**changes):
    return ct.CuteGemmTemplate(replace(PROBLEM, **changes), gpu="h100")


@pytest.fixture
def renders(monkeypatch):
    """Counts the calls of Jinja, starting from an empty code cache."""
    calls = []
    render = ct.CUTLASSTemplate.render
    monkeypatch.setattr(
        ct.CUTLASSTemplate, "render", lambda *args: calls.append(1) or render(*args)
    )
    ct.CUTLASSTemplate.cache_clear()
    return calls


def test_generate_needs_no_gpu_and_no_compiler(setting):
    setting("NVCC", "/no/such/nvcc")
    caller = template().generate(template().configs()[0])
    assert re.fullmatch("cutlass_[0-9a-f]{8}", caller.name)
    assert f"{caller.name}(const __grid_constant__ Members" in caller.source
    assert isinstance(caller.request, ct.CUTLASSBenchmarkRequest)
    assert pickle.loads(pickle.dumps(caller.request)) == caller.request


def test_run_time_values_stay_out_of_the_key(renders):
    sized = [template(), template(m=sympy.Symbol("rows") * 2), template(m=7, n=64, k=8, batch=3)]
    assert len({each.make_key(CONFIG) for each in sized}) == 1
    callers = [each.generate(CONFIG, swizzle=i + 1) for i, each in enumerate(sized)]
    assert len({each.name for each in callers}) == len(renders) == 1
    assert list(ct.CuteGemmTemplate.code_cache) == [sized[0].make_key(CONFIG)]


def test_all_that_changes_the_source_is_in_the_key():
    changes = [
        {},
        {"dtype": "fp16"},
        {"layout": "rr"},
        {"n": 4097},
        {"out_dtype": "fp32"},
        {"input_dtypes": {"bias": "fp32"}},
        {"input_dtypes": {"alpha": "fp32"}},
        {"epilogue": "2 * acc + bias[n]"},
        {"epilogue": "3 * acc + bias[n]"},
        {"epilogue": "3 * acc + bias[m]"},
    ]
    pairs = [(template(**each), CONFIG) for each in changes]
    pairs += [(template(), each) for each in template().configs() if each != CONFIG][::9]
    assert (
        len({x.make_key(c) for x, c in pairs}) == len({x.render(c) for x, c in pairs}) == len(pairs)
    )


def test_the_code_cache_can_be_cleared_and_turned_off(renders, setting):
    template().generate(CONFIG)
    with fresh_cache():
        assert not ct.CUTLASSTemplate.code_cache
    setting("CODE_CACHE", 0)
    assert template().generate(CONFIG).name == template().generate(CONFIG).name
    assert (len(renders), ct.CUTLASSTemplate.code_cache) == (3, {})


def test_importing_the_package_imports_neither_torch_nor_cuda():
    code = "import sys, cutlass_templates; print({'torch', 'cuda.bindings'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_run_time_arguments():
    made = template(m=128)
    assert made.get_runtime_arg_info() == [
        ct.ArgInfo("swizzle", "int"),
        ct.ArgInfo("band_cols", "bool"),
    ]
    assert made.get_runtime_arg_values(swizzle=2) == [2, True]
    source, args = made.generate_code_and_args(CONFIG)
    assert all(re.search(rf" {arg.name};", source) for arg in args)
    with pytest.raises(ct.InvalidInputError, match="`swizle` is no run-time argument"):
        made.generate(swizle=2)
    with pytest.raises(ct.InvalidInputError, match="swizzle must be from 1"):
        made.generate(swizzle=0)


def test_helpers_for_subclasses():
    made = template()
    assert made.cute_int(sympy.Integer(64)) == "cute::Int<64>{}"
    assert made.cute_int(2 * sympy.Symbol("m")) == "2*m"
    assert made.cutlass_type_cast(torch.float8_e4m3fn, "p") == "(cutlass::float_e4m3_t*)(p)"
    assert made.cutlass_type_cast(torch.zeros(1), "p") == "(float*)(p)"
    assert {getattr(torch, x.torch_name).itemsize == x.size_bytes for x in DTYPES.values()} == {
        True
    }


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (config(128, 256), "does not fit the registers"),
        (config(128, 128, split_k=2), "split-K needs the cooperative schedule"),
        (config(96, 128), "tile_m must be"),
        (config(128, 128, cluster_m=2, cluster_n=2), "1x1, 2x1 or 1x2"),
        (config(256, 192, "cooperative", split_k=2), "partial sums"),
    ],
    ids=str,
)
def test_an_illegal_config_is_refused_before_nvcc(bad, cause):
    with pytest.raises(ct.CantImplementError, match=cause):
        template().generate(bad)


def test_an_unsupported_problem_or_gpu_is_refused():
    with pytest.raises(ct.InvalidInputError, match=r"unknown GPU name 'h1000'.*h100"):
        ct.CuteGemmTemplate(PROBLEM, gpu="h1000")
    with pytest.raises(ct.CantImplementError, match="needs a Hopper GPU"):
        ct.CuteGemmTemplate(PROBLEM, gpu="a100")
    with pytest.raises(ct.CantImplementError, match="not fp64"):
        template(dtype="fp64")
    with pytest.raises(ct.InvalidInputError, match="an ordering of"):
        ct.CuteGemmTemplate(PROBLEM, "h100", input_reorder=(0, 0, 1, 2))


def test_the_ranking_follows_the_shape():
    assert template(m=8).configs()[0].swap_ab
    assert template(m=256, n=256, k=65536).configs()[0].split_k > 1
    large = template(m=16384).configs()[0]
    assert large.tile_m * large.tile_n >= 128 * 128
    assert (large.swap_ab, large.split_k) == (False, 1)


@pytest.mark.parametrize(
    ("m", "k", "count"), [(8192, 1024, 0), (8192, 4096, 6), (8192, 256, 6), (128, 2**20, 0)]
)
def test_tile_orders_are_tried_only_where_memory_may_be_the_limit(m, k, count):
    template = ct.CuteGemmTemplate(ct.GemmProblem(m, 4096, k), "h100")
    assert len(template.runtime_variants(ct.GemmConfig(tile_m=128, tile_n=128))) == count


def test_a_subclass_shares_the_cache_and_sees_its_edited_files(tmp_path, renders):
    (tmp_path / "include").mkdir()
    header, jinja = tmp_path / "include/mine.cuh", tmp_path / "mine.jinja"

    class Mine(SimpleGemmTemplate):
        template_file = jinja
        include_dirs = (tmp_path / "include",)

    def name():
        return Mine(ct.GemmProblem(8, 8, 8), "h100").generate(SimpleConfig(8)).name

    header.write_text("// one")
    jinja.write_text('#include "mine.cuh"\n{{ kernel_name }} {{ config.tile }}')
    names = [name(), name()]
    assert len(renders) == 1
    times = header.stat()
    header.write_text("// two")
    os.utime(header, ns=(times.st_atime_ns, times.st_mtime_ns))
    names.append(name())
    jinja.write_text("{{ kernel_name }} {{ config.tile + 1 }}")
    assert len({*names, name()}) == 3

    jinja.write_text("{{ kernel_name }} {{ tile }}")
    with pytest.raises(ct.InvalidInputError, match="'tile' is undefined"):
        name()


def test_a_subclass_must_opt_in_to_epilogues():
    class Plain(SimpleGemmTemplate):
        supports_epilogue_fusion = ct.CUTLASSTemplate.supports_epilogue_fusion

    with pytest.raises(ct.CantImplementError, match="Plain cannot fuse"):
        Plain(PROBLEM, "h100")
