"""The DSL kernels that the tests build: those of the C++ kernel's cases that it has, and more."""

import random

import cutlass_templates as ct
from cutlass_templates.codegen.families.dsl import dsl_template
from cutlass_templates.spec.dsl_config import from_cute
from cutlass_templates.spec.epilogue.ops import OPS
from tests import kernel_cases as cute_cases

Config = ct.CuteDSLGemmConfig
PINGPONG = from_cute(cute_cases.PINGPONG)
SMALL = Config(tile_m=64, tile_n=32, schedule="cooperative")

_TYPES = ("fp32", "fp16", "bf16", "e4m3", "e5m2", "int32", "int16", "int8", "uint8", "bool")
EVERY_TYPE = {
    "epilogue": " + ".join(["acc", *(f"x_{name}[m,n] + y_{name}[m]" for name in _TYPES)]),
    "input_dtypes": {f"{kind}_{name}": name for kind in "xy" for name in _TYPES},
    "out_dtype": "fp32",
}


def _applied(name):
    floats = iter(["(abs(acc) + 0.5)" if name.startswith(("log", "pow")) else "acc", "x[n]", "2"])
    bools = iter(["acc > 0", "x[n] > 0"])
    if name in ("sqrt", "rsqrt", "div", "div_rn"):
        floats = iter(["(abs(acc) + 0.5)", "(abs(x[n]) + 1)"])
    arguments = (next(floats if kind == "f" else bools) for kind in OPS[name].arguments)
    return f"{name}({', '.join(arguments)})"


#: Each primitive is an output of its own, so that none can hide another's error.
PRIMITIVES = [
    {"epilogue": ", ".join(map(_applied, names)), "out_dtype": "fp32"}
    for names in (list(OPS)[start::4] for start in range(4))
]

#: (arguments of the problem, config)
CASES = [
    *((options, twin) for options, each in cute_cases.POINTWISE_CASES if (twin := from_cute(each))),
    (EVERY_TYPE, SMALL),
    *((options, SMALL) for options in PRIMITIVES),
    # An odd count of chunks, whose buffers and barriers change places from one tile to the next.
    (cute_cases.EVERY_INPUT, Config(tile_n=80)),
    ({"epilogue": "log1p(abs(acc)) + whole[m,n] * row[m] + col[n]"}, Config(tile_n=176)),
    ({"epilogue": "gelu(acc), acc > 0", "aligned": False}, Config(tile_m=64, tile_n=128)),
]

#: (the side that they are joined along, layout, config)
SIBLING_CASES = [
    *((*rest, twin) for *rest, each in cute_cases.SIBLING_CASES if (twin := from_cute(each))),
    ("n", "rc", Config(tile_m=64, tile_n=8, schedule="cooperative", swap_ab=True)),
]


def sibling_template(*args):
    twin = cute_cases.sibling_template(*args)
    return dsl_template(twin.problem, twin.device, twin._siblings)


def template_for_any_size(options):
    return ct.CuteDSLGemmTemplate(
        ct.GemmProblem(256, 256, 256, **options).with_free_sizes(), "h100"
    )


def candidate_configs(every):
    """All that the tuner could try, or a seeded sample."""
    configs = sorted(template_for_any_size({"epilogue": cute_cases.VECTORS}).configs(), key=str)
    return configs if every else random.Random(0).sample(configs, 6)
