"""Seeded kernels with free sizes: one of each schedule for each form of problem."""

import contextlib
import random
import re
from dataclasses import asdict, replace

import sympy

import cutlass_templates as ct
from cutlass_templates.codegen.families.registry import FAMILIES
from cutlass_templates.space import sm90
from cutlass_templates.space.sm90_configs import SEARCH_SPACE
from cutlass_templates.spec.device import named_device
from cutlass_templates.spec.dsl_config import from_cute
from cutlass_templates.spec.launch import RESIDENT_CLUSTERS
from cutlass_templates.spec.problem import LAYOUTS
from cutlass_templates.spec.siblings import ALONE, Siblings

H100 = named_device("h100")
FP8 = ("e4m3", "e5m2")
WHOLE_K = ("pingpong", "cooperative", "multicast", "swapped")
SPLITS = ("cluster_split", "workspace_split")
EVERY_SCHEDULE = (*WHOLE_K, *SPLITS)
PROMOTED = EVERY_SCHEDULE[1:]

_HALF = {"dtype": ("bf16", "fp16"), "layout": LAYOUTS}
_FP8 = {"dtype": FP8, "b_dtype": FP8}
_GATED = ("gate * up", "gate * 2 - up", "relu(gate) * up")
#: The choices for each field, and the schedules. `product` is where the epilogue starts.
_FORMS = {
    "plain": ({**_HALF, "epilogue": (None,), "aligned": (True, False)}, EVERY_SCHEDULE),
    "fused": ({**_HALF, "aligned": (True,)}, EVERY_SCHEDULE),
    "unaligned": ({**_HALF, "aligned": (False,)}, EVERY_SCHEDULE),
    "gated": ({**_HALF, "product": _GATED}, EVERY_SCHEDULE),
    "siblings": ({**_HALF, "members": (2, 3, 4)}, EVERY_SCHEDULE),
    "tf32": ({"dtype": ("tf32",), "product": ("acc", "acc", _GATED[0])}, EVERY_SCHEDULE),
    "int8": ({"dtype": ("int8",), "product": ("acc", "acc", _GATED[0])}, EVERY_SCHEDULE),
    "int32": ({"dtype": ("int8",), "epilogue": (None,), "out_dtype": ("int32",)}, EVERY_SCHEDULE),
    "fp8": ({**_FP8, "product": ("acc", _GATED[0]), "members": (1, 1, 2)}, PROMOTED),
    "fp8_fast": ({**_FP8, "fast_accum": (True,), "product": ("acc", _GATED[0])}, EVERY_SCHEDULE),
    "blocks": ({**_FP8, "block_scales": ("128x128",)}, PROMOTED),
    "column_blocks": ({**_FP8, "block_scales": ("1x128",)}, PROMOTED),
    "grouped": ({**_HALF, "grouped": (True,), "aligned": (True,)}, WHOLE_K),
    "grouped_gated": ({**_HALF, "grouped": (True,), "product": _GATED}, WHOLE_K),
    "grouped_narrow": ({"dtype": (*FP8, "int8", "tf32"), "grouped": (True,)}, WHOLE_K),
}
_GROUPED = {**_HALF, "grouped": (True,)}
_GATHERED = {"grouped": (True,), "_grouping": (("gathered",), ("filled", "gathered"))}
_INTERLEAVED = [(*words, "interleaved") for words in ((), ("filled",), ("gathered",))]
_FORMS |= {
    "filled": ({**_GROUPED, "_grouping": (("filled",),), "product": ("acc", *_GATED)}, WHOLE_K),
    "gathered": ({**_HALF, **_GATHERED, "product": ("acc", *_GATED)}, WHOLE_K[:3]),
    "gathered_narrow": ({"dtype": (*FP8, "int8"), **_GATHERED}, WHOLE_K[1:3]),
    "interleaved": (
        {**_GROUPED, "layout": ("rr",), "_grouping": _INTERLEAVED, "product": _GATED},
        WHOLE_K[:3],
    ),
    "along_k": ({**_GROUPED, "layout": ("cr",), "_grouping": (("k",),)}, WHOLE_K),
}
#: fp32 holds these scales' products exactly.
_SUMS = {**_HALF, "_added_k": ((1,), (1,), (1, 1), (1,) * 5)}
_FORMS["summed"] = (_SUMS, EVERY_SCHEDULE)
_FORMS["summed_scaled"] = ({**_SUMS, "_added_scale": (0.5, -1, 3, 0.75)}, EVERY_SCHEDULE)
_FORMS["summed_reduced"] = ({**_SUMS, "domains": ("both",), "_added_scale": (1, 2)}, ("multicast",))
#: With inputs by runs of rows, and with reductions.
DOMAIN_FORMS = {
    "runs": ({**_HALF, "domains": ("runs",)}, EVERY_SCHEDULE),
    "reduced": ({**_HALF, "domains": ("reductions",), "aligned": (True,)}, EVERY_SCHEDULE),
    "reduced_unaligned": ({**_HALF, "domains": ("both",), "aligned": (False,)}, EVERY_SCHEDULE),
    "reduced_gated": ({**_HALF, "domains": ("both",), "product": _GATED}, EVERY_SCHEDULE),
    "reduced_8_bit": ({"dtype": (*FP8, "int8"), "domains": ("both",)}, EVERY_SCHEDULE),
    "reduced_blocks": ({**_FP8, "domains": ("both",), "block_scales": ("128x128",)}, PROMOTED),
}
#: With sums and swaps within a head.
_UNSWAPPED = tuple(each for each in EVERY_SCHEDULE if each != "swapped")
DOMAIN_FORMS |= {
    "heads": ({**_HALF, "domains": ("heads",), "aligned": (True,)}, _UNSWAPPED),
    "heads_unaligned": ({**_HALF, "domains": ("heads",), "aligned": (False,)}, _UNSWAPPED),
    "heads_gated": ({**_HALF, "domains": ("heads",), "product": _GATED}, _UNSWAPPED),
    "heads_8_bit": ({"dtype": (*FP8, "int8"), "domains": ("heads",)}, _UNSWAPPED),
}
_FORMS |= DOMAIN_FORMS
_FORMS["heads_siblings"] = ({**_HALF, "domains": ("heads",), "members": (2, 3)}, _UNSWAPPED)
#: With a KV cache, which only the smallest tiles can fill.
_CACHED = {**_HALF, "domains": ("cached",), "aligned": (True,), "members": (1, 3)}
_FORMS["cached"] = (_CACHED, ("cooperative", "multicast", "cluster_split"))
_NORMED = [
    f"a = rms_norm(a, {gain}, 0.01); {rest}"
    for gain in ("gain[k]", "gain[k]", "1 + gain[k]", "1")
    for rest in ("acc", "acc + col[n]", "gate * up")
]
_DSL_FORMS = ("fused", "unaligned", "gated", "siblings")
_GEMV_FORMS = {
    **{form: _FORMS[form][0] for form in ("plain", "fused", "gated", "siblings")},
    "normed": {**_HALF, "epilogue": _NORMED},
    "normed_siblings": {**_HALF, "epilogue": _NORMED[::3], "members": (2, 3)},
    **{form: _FORMS[form][0] for form in ("heads", "heads_gated", "heads_siblings", "cached")},
}
_SCALED = [
    f"{codes}-{group}{factors}"
    for group in ("channel", "g32", "g64", "g128", "g256")
    for codes in ("uint4", "uint4b8-swapped", "int4", "int8")
    for factors in ("", "-fp32", "-offsets", "-points", "-int8points", "-fp32-uint8points")
]
_CODES = {
    "tiled": [
        f"{codes}-tiled-g{group}-{zeros}"
        for codes, zeros in (("uint4b8", "offsets"), ("uint4", "points"))
        for group in (32, 64, 128, 256)
    ],
    "nibbles": [x for x in _SCALED if "int4" in x],
    "int8": ["int8", *(x for x in _SCALED if x.startswith("int8"))],
    "floats": ["e4m3", "e4m3-channel-fp32", "e4m3-g128", "e4m3-g32-e8m0", *["e2m1-g32-e8m0"] * 3],
}
_ANY_CODES = {"_quantized": [x for each in _CODES.values() for x in each[:: len(each) // 7]]}
_QUANTIZED_FORMS = {
    **{form: {"_quantized": each} for form, each in _CODES.items()},
    "gated": {**_ANY_CODES, "product": _GATED},
    "siblings": {**_ANY_CODES, "members": (2, 3, 4)},
    "heads": {**_ANY_CODES, "domains": ("heads",), "product": ("acc", "acc", _GATED[0])},
    "cached": {**_ANY_CODES, "domains": ("cached",), "members": (1, 3)},
}
#: By the name of a schedule, whether a config of the quantised kernel has it.
_QUANTIZED_SCHEDULES = {
    "short": lambda config: config.tile_m <= 64 and config.split_k == config.sliced_k == 1,
    "split": lambda config: config.split_k > 1 == config.sliced_k,
    "sliced": lambda config: config.sliced_k > 1 == config.split_k,
    "sliced_split": lambda config: config.sliced_k > 1 and config.split_k > 1,
    "tall": lambda config: config.tile_m > 64 and config.split_k == 1,
}
NAMES = [
    *(f"quantized-{form}-{each}" for form in _QUANTIZED_FORMS for each in _QUANTIZED_SCHEDULES),
    *(f"cute-{form}-{each}" for form, (_, schedules) in _FORMS.items() for each in schedules),
    *(f"dsl-{form}-{each}" for form in _DSL_FORMS for each in WHOLE_K),
    *(f"gemv-{form}-{unroll}" for form in _GEMV_FORMS for unroll in (1, 2, 4)),
]

#: fp32 computes each of these exactly on small whole numbers. `y` is the value so far.
_STEPS = [
    *["y + {}", "y * {}", "{} - y"] * 2,
    *("max(y, {})", "min(y, 9 * {})", "where({} > 0, y, -y)", "abs(y) - {}", "relu(y + {})"),
    *("floor(y * 0.5) + {}", "bf16(y) + {}", "y + (y < {})"),
]
_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
_INPUTS = ("row[m]", "col[n]", "bias[n]", "whole[m,n]", "other[m,n]", "scalar", "number")
_FLOATS = ("bf16", "fp16", "fp32")
_INPUT_TYPES = (*_FLOATS * 3, *FP8, "int32", "int16", "int8", "uint8", "bool")


_RUNS = (2, 7, 64, 77, 128, 200, 256)
_REDUCTIONS = ("sum(y,n)", "sum(y,m)", "amax(y,n)", "amax(y,m)", "sum(y > 1,m)", "amax(abs(y),n)")


def _head_steps(rng):
    """A sum's terms are clamped, so that it is exact. No matrix comes before the swap."""
    head = rng.choice([16, 32, 64, 64, 80, 96, 128, 128, 256])
    distance = rng.choice([1, head // 2, 8 * rng.randint(1, head // 8 - 1)])
    period = rng.choice([2, head, head, 3 * head, 24, 7])
    limit = rng.choice([rng.randint(1, period - 1), period // 2])
    total = f"sum(max(min(y, 99), -99), n // {head})"
    return [
        rng.choice([f"y * gain[n%{head}]", "y + shift[n]", "y * factor[m]"]),
        rng.choice(["y", f"y + {total}", f"y + {total} - sum(y > 1, n // {head})"]),
        f"where(n % {period} < {limit}, y * cos[m,n%{head}] - swap(y, {distance}, {head}), y)",
    ]


def _epilogue(rng, product, output_types, domains=None):
    """The text, and the types of its inputs and outputs."""
    used = rng.choices(_INPUTS, k=rng.randint(1, 4))
    if domains in ("runs", "both"):
        used[0] = f"runs[m//{rng.choice(_RUNS)}{rng.choice([',n', ',n', ''])}]"
    steps = [product, *(rng.choice(_STEPS).format(each) for each in used)]
    if domains in ("heads", "cached"):
        steps = [product, *(own := _head_steps(rng)), steps[1]]
        used = [*re.findall(r"\w+\[", "".join(own)), used[0]]
    results = ["y", "y * 0.5", f"{rng.choice(_ACTIVATIONS)}(y * 0.125)", "y > 1"]
    results = rng.sample(results, rng.choice([2, 3])) if rng.random() < 0.4 else results[:1]
    reduced = []
    if domains == "cached":
        results, output_types = ["y"], _FLOATS[:2]
    if domains in ("reductions", "both"):
        reduced = rng.sample(_REDUCTIONS, rng.randint(1, 3))
        results = [*results[: rng.choice([0, 1, 2])], *reduced]
        rng.shuffle(results)

    def out_dtype(result):
        if result in reduced:
            return rng.choice(_FLOATS)
        return "bool" if ">" in result else rng.choice(output_types)

    names = [each.split("[")[0] for each in used if each != "number"]
    return {
        "epilogue": "".join(f"y = {step}; " for step in steps) + ", ".join(results),
        "input_dtypes": {name: rng.choice(_INPUT_TYPES) for name in names},
        "out_dtype": [out_dtype(each) for each in results],
    }


def _problem(rng, family, choices):
    choices = {"aligned": (True, True, False), "product": ("acc",), "members": (1,), **choices}
    fields = {name: rng.choice(values) for name, values in choices.items()}
    product, members = fields.pop("product"), fields.pop("members")
    domains = fields.pop("domains", None)
    if "epilogue" not in fields:
        fields |= _epilogue(rng, product, _FLOATS * 2 + FP8 * (family != "dsl"), domains)
    problem = ct.GemmProblem(1, 1, 1, **fields).with_free_sizes()
    sizes = (problem.graph.head or 16,) * members
    return problem, Siblings(rng.choice("mn"), sizes) if members > 1 else ALONE


def _config(rng):
    """One that the tuner may try, or any that a user may write."""
    if rng.random() < 0.5:
        return rng.choice(SEARCH_SPACE)
    cluster_m, cluster_n = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    return ct.GemmConfig(
        tile_m=rng.choice([64, 128, 192, 256]),
        tile_n=8 * rng.randint(1, 32),
        schedule=rng.choice(["pingpong", "cooperative"]),
        cluster_m=cluster_m,
        cluster_n=cluster_n,
        swap_ab=rng.random() < 0.3,
        split_k=rng.choice([1, rng.randint(2, sm90.MAX_SPLITS)]),
    )


def _schedule_of(kernel):
    config = kernel.config
    if config.split_k > 1:
        return SPLITS[bool(kernel.workspace_bytes)]
    return "swapped" if config.swap_ab else "multicast" if kernel.team > 1 else config.schedule


def _draw_gemv(rng, form, unroll):
    """A large head has no config, or none with that unroll."""
    while True:
        problem, siblings = _problem(rng, "gemv", {**_GEMV_FORMS[form], "layout": ("rc",)})
        with contextlib.suppress(ct.CantImplementError):
            template = FAMILIES["gemv"].template(problem, H100, siblings)
            if configs := [x for x in template.configs() if x.unroll == unroll]:
                return template, rng.choice(configs)


def _draw_quantized(rng, form, schedule):
    """Only some heads fit this kernel."""
    for _ in range(100):
        choices = {"dtype": _HALF["dtype"], **_QUANTIZED_FORMS[form]}
        problem, siblings = _problem(rng, "quantized", choices)
        with contextlib.suppress(ct.CantImplementError):
            template = FAMILIES["quantized"].template(problem, H100, replace(siblings, axis="n"))
            configs = sorted(filter(_QUANTIZED_SCHEDULES[schedule], template.configs()), key=str)
            if configs:
                return template, rng.choice(configs)
    raise AssertionError(f"no config is legal for {form} and {schedule}")


def draw(name, seed):
    """The kernel's template and config."""
    family, form, schedule = name.split("-")
    rng = random.Random(f"{name} {seed}")
    if family == "gemv":
        return _draw_gemv(rng, form, int(schedule))
    if family == "quantized":
        return _draw_quantized(rng, form, schedule)
    for _ in range(100):
        problem, siblings = _problem(rng, family, _FORMS[form][0])
        for config in (_config(rng) for _ in range(300)):
            try:
                kernel = sm90.derive(problem, config, H100)
            except ct.CantImplementError:
                continue
            if _schedule_of(kernel) == schedule and (form != "cached" or kernel.consumers == 1):
                template = FAMILIES[family].template(problem, H100, siblings)
                return template, from_cute(config) if family == "dsl" else config
    raise AssertionError(f"no config is legal for {name}")


def callers(name, seed):
    """One binary in several orders of tiles. With few CTAs, a small problem gives each several."""
    template, config = draw(name, seed)
    if not template.get_runtime_arg_info():
        return [template.generate(config)]
    rng = random.Random(f"{name} {seed}")
    result = []
    for clusters in (1, None, 2, 5):
        knobs = {"swizzle": rng.choice([1, 2, 3, 8, 16]), "band_cols": rng.random() < 0.5}
        caller = template.generate(config, **knobs)
        result.append(_on_fewer_ctas(caller, clusters) if clusters else caller)
    return result


def _on_fewer_ctas(caller, clusters):
    launch = caller.request._launch
    with sympy.evaluate(False):
        grid = launch.grid[0].xreplace({RESIDENT_CLUSTERS: sympy.Integer(clusters)})
    return replace(caller, request=replace(caller.request, _launch=replace(launch, grid=(grid,))))


def describe(caller):
    request = caller.request
    knobs = f"{asdict(caller.config)} {caller.runtime_args}, grid {request._launch.grid}"
    return f"{caller.name}: {request.problem.to_json()}\n{request._siblings} {knobs}"
