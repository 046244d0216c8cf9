"""The kernels that the tests build: on a GPU to run them, and without one to read their SASS."""

import random

import cutlass_templates as ct
from cutlass_templates.codegen.families.hopper import SiblingTemplate
from cutlass_templates.spec.siblings import Siblings

VECTORS = "acc * row[m] + col[n]"


def config(tile_m, tile_n, schedule="pingpong", **rest):
    return ct.GemmConfig(tile_m=tile_m, tile_n=tile_n, schedule=schedule, **rest)


PINGPONG = config(128, 192, cluster_m=2)
COOPERATIVE = config(256, 128, "cooperative", cluster_n=2)
THREE_GROUPS = config(192, 96, "cooperative")
SPLIT = config(128, 64, "cooperative", split_k=3)
MULTICAST_SPLIT = config(128, 96, "cooperative", cluster_m=2, split_k=3)
WORKSPACE = config(128, 192, "cooperative", cluster_m=2, split_k=5)
SWAPPED = config(64, 32, "cooperative", swap_ab=True)
SWAPPED_SPLIT = config(64, 8, "cooperative", swap_ab=True, split_k=4)
SPLITS = [SPLIT, MULTICAST_SPLIT, WORKSPACE, SWAPPED_SPLIT]
SCHEDULES = [PINGPONG, COOPERATIVE, THREE_GROUPS, SWAPPED, *SPLITS]

EVERY_INPUT = {
    "epilogue": "acc * row[m] + col[n] + whole[m,n] * number - scalar",
    "input_dtypes": {"scalar": "fp32", "row": "fp32"},
}
SEVERAL_OUTPUTS = {
    "epilogue": "y = where(mask[m,n], acc + wide[m,n], 0); y, y > 0, gelu(y)",
    "input_dtypes": {"wide": "fp32", "mask": "bool"},
    "out_dtype": ("fp32", "bool", "fp16"),
}
NORM_STATISTIC = "y = acc * g[m // 256, n] + whole[m,n]; y, sum(y * y, n)"
EVERY_DOMAIN = {
    "epilogue": "y = acc * g[m // 200, n] + whole[m,n] + s[m // 7]; "
    "y, sum(y, n), sum(y, m), amax(y, n), amax(y, m)",
}

#: (arguments of the problem, config)
POINTWISE_CASES = [
    *(
        ({"layout": layout, "dtype": dtype}, each)
        for layout, dtype in (("rc", "fp16"), ("rr", "bf16"), ("cr", "bf16"), ("cc", "fp16"))
        for each in (PINGPONG, COOPERATIVE, THREE_GROUPS, SPLIT, SWAPPED)
    ),
    ({"layout": "cr"}, config(192, 128, "cooperative", cluster_n=2, split_k=4)),
    *((EVERY_INPUT, each) for each in SCHEDULES),
    *((SEVERAL_OUTPUTS, each) for each in (config(128, 64), SPLIT, SWAPPED)),
    *(({**EVERY_INPUT, "aligned": False}, each) for each in (PINGPONG, config(128, 80), SPLIT)),
    *(({**SEVERAL_OUTPUTS, "aligned": False}, each) for each in (config(128, 64), config(128, 48))),
    *(({"aligned": False}, each) for each in (PINGPONG, WORKSPACE)),
    *(
        ({"epilogue": "silu(gate) * up", "layout": layout}, each)
        for layout in ("rc", "rr")
        for each in (config(128, 96, cluster_m=2), SPLIT, SWAPPED)
    ),
    ({"epilogue": "silu(gate) * up"}, config(128, 128, "cooperative", split_k=16)),
    ({"epilogue": "gelu_tanh(acc + bias[n])"}, PINGPONG),
    ({"epilogue": "sin(acc) + log1p(abs(acc)) / (2 + cos(acc))"}, PINGPONG),
]
CASES = [
    *POINTWISE_CASES,
    *((EVERY_DOMAIN, each) for each in SCHEDULES),
    ({**EVERY_DOMAIN, "aligned": False}, config(128, 80)),
]

#: A sum of products, with a scale.
LORA = {"_added_k": (16,), "_added_scale": 0.3}

#: (the side that they are joined along, layout, config)
SIBLING_CASES = [
    *(("n", "rc", each) for each in (PINGPONG, COOPERATIVE, WORKSPACE, SWAPPED_SPLIT)),
    *(("m", "cr", each) for each in (PINGPONG, MULTICAST_SPLIT, SWAPPED)),
]


def sibling_template(axis, layout, sizes=(16, 16, 16), other=256, k=256, batch=1):
    sides = {"m": other, "n": other, axis: sum(sizes)}
    epilogue = "y = acc * row[m] + col[n]; y, y + whole[m,n]"
    problem = ct.GemmProblem(**sides, k=k, layout=layout, epilogue=epilogue, batch=batch)
    return SiblingTemplate(problem, "h100", Siblings(axis, sizes))


def case_id(case):
    options, each = case
    return f"{each} {' '.join(str(v)[:24] for v in options.values())}"


def template_for_any_size(options, gpu="h100"):
    problem = ct.GemmProblem(256, 256, 256, **options)
    return ct.CuteGemmTemplate(problem.with_free_sizes(), gpu)


def candidate_configs(every):
    """All that the tuner could try, or a seeded sample."""
    configs = sorted(template_for_any_size({"epilogue": VECTORS}).configs(), key=str)
    return configs if every else random.Random(0).sample(configs, 24)
