"""Draws small programs, and holds our backend's results against eager's and plain Inductor's."""

import random
import textwrap
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.inductor.loss import rewrite as loss
from cutlass_templates.inductor.passes import norm


@torch.library.custom_op("cutlass_templates_tests::add_one_", mutates_args=["target"])
def add_one_(target: torch.Tensor, other: torch.Tensor) -> None:
    """It sees a write to `target` in `other`, if the two share their memory."""
    target.add_(1)
    target.add_(other)


#: In a step, `$y` is the value in hand and `$z` an earlier one. `$w`, `$b`, `$row`, `$ww` and `$bb`
#: are new weights, biases and factors for each row, and `$state` a buffer. N and W are a 16-bit
#: type and fp32. `$gate` has a row for each image.
PRODUCTS = [
    *["F.linear($y.to(N), $w)", "F.linear($y.to(N), $w, $b)"] * 2,
    "$y.to(N) @ $w + $b",
    "F.silu(F.linear($y.to(N), $w)) * F.linear($y.to(N), $w)",
    "a = $y.to(N); F.gelu(F.linear(a, $w, $b)) * F.linear(a, $w)",
    "a, b = F.linear($y.to(N), $ww, $bb).chunk(2, -1); F.silu(a) * b",
    # Not `flip`: Inductor's own backward of that, a stepped slice and heads reads out of bounds.
    "a = $y.to(N); torch.cat([F.linear(a, $w), F.linear(a, $w)], -1).roll(1, -1)[..., ::2]",
    "torch.addmm($z.to(N).flatten(0, 1), $y.to(N).flatten(0, 1), $w, alpha=0.5).view_as(x)",
    "a = $y.to(N); (a @ $z.to(N).mT * 0.05).softmax(-1) @ a",
    "$y.to(W) @ $w.t().to(W)",
]
#: These are GEMMs in another spelling. `image` and `rows` move the channels first, and back.
RESPELLED = [
    "rows(F.conv2d(image($y.to(N)), $w[..., None, None], $b))",
    "rows((F.conv2d(image($y.to(N)), $w[..., None, None]) * $b[:, None, None] + image($z)).relu())",
    "a = F.conv2d(image($y.to(N)), $w[..., None, None]); rows(F.silu(a) - a.mean(1, True))",
    "F.gelu(F.conv1d($y.to(N).flatten(1)[:, None], $w[:, None], $b, x.shape[-1])).mT",
    "a = $y.to(N).flatten(0, 1); F.linear(F.pad(a, (0, 0, 0, 3)), $w, $b)[:-3].view_as(x)",
    "a = $y.to(N); (F.pad(a.flatten(0, 1), (0, 0, 0, 5)) @ $w)[:-5].view_as(x) * (a @ $w).tanh()",
]
POINTWISE = [
    *("F.gelu($y)", "F.gelu($y, approximate='tanh')", "F.silu($y)", "$y.relu() ** 2 * 0.1"),
    *("$y + $z", "$y + $z", "$y * $b", "$y * $row", "$y * 1.1", "$y * $z.sigmoid()"),
    *("8 * torch.tanh($y / 8)", "$y.clamp(-3, 3)", "torch.where($z > 0, $y, 0.1 * $y)"),
    *("$y.to(W)", "$y.to(N)", "($y.to(W) * 1.3).to(N)", "$y / (1 + $z.abs())", "F.softplus($y)"),
]
VIEWS = [
    "$y.unflatten(-1, (4, -1)).transpose(-1, -2).flatten(-2)",
    "($y.transpose(0, 1) * 0.5).transpose(0, 1)",
    "torch.cat([$y[..., 8:], $z[..., :8]], -1)",
    "$y.flatten(0, 1).relu().view_as(x)",
]
REDUCTIONS = [
    "a = $y.to(W); (a * (a.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(N) * $b",
    "F.layer_norm($y, x.shape[-1:])",
    "$y.softmax(-1) * 8",
    "$y / (1 + $y.detach().abs().amax(-1, keepdim=True))",
    "$y - $y.mean(1, keepdim=True)",
]
NORMS = [*REDUCTIONS[:2], "F.rms_norm($y, x.shape[-1:], 1 + $b.to($y.dtype), 1e-5)"]
NORMS += ["F.layer_norm($y.to(N), x.shape[-1:], $b, $b)"]
#: `$table` has a row for each token, and `$head` a value for each column of a head.
ON_HEADS = [
    "a = heads($y); (a * $table + torch.cat([-a[..., 16:], a[..., :16]], -1) * $table).flatten(2)",
    "F.rms_norm(heads($y.to(N)), [32], $head, 1e-6).flatten(2)",
    "a = heads($y); (a.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * $table + $head).flatten(2)",
    "a = heads($y).transpose(1, 2); (a - a.mean(-1, True)).transpose(1, 2).flatten(2)",
]
STATISTICS = [
    *("$y.sum(-1)", "$y.to(W).sum((0, 1))", "$y.to(W).square().mean(-1, keepdim=True)"),
    *("$y.detach().abs().amax(-1)", "$y.detach().to(W).amax((0, 1))", "($y * $b).mean((0, 1))"),
]
#: The mask is drawn for fp32 ones, so that it is the same in fp64.
DROPOUT = "$y * F.dropout(torch.ones(x.shape, device=x.device), 0.2).to($y.dtype)"
DRAWS = [
    DROPOUT,
    "$y + torch.randint(-1, 2, x.shape, device=x.device)",
    "$y * (torch.rand(x.shape, device=x.device) > 0.3)",
]
#: A QK-norm and then a rotation, whose table may be computed from its angles.
NORMED_HEADS = [
    f"a = {norm}; (a * {cos} + torch.cat([-a[..., 16:], a[..., :16]], -1) * {sin}).flatten(2)"
    for norm in (
        "F.rms_norm(heads($y), [32], $head.to($y.dtype), 1e-6)",
        "heads($y).to(W); a = (a * (a.square().mean(-1, True) + 1e-6).rsqrt()).to(N) * $head",
    )
    for cos, sin in (("$table", "$table"), ("$table.detach().cos()", "$table.detach().sin()"))
]
#: `$total` is a weight's gradient.
ACCUMULATIONS = [
    "a = $y.detach().to(N).flatten(0, 1) * 0.1; $total.add_(a.T @ a.tanh()); $y",
    "a = $y.detach().to(N).flatten(0, 1) * 0.1; $total.addmm_(a.T, a.tanh()); $y",
    "a = $y.detach().to(N).flatten(0, 1) * 0.1; $total.mul_(0.9).add_((a.T @ a).to(W)); $y",
]
MUTATIONS = [
    "$state.add_($y.detach().to(N)); $y * 0.5",
    "a = $state * 0.5; $state.copy_($y.detach()); $y + a",
    "a = $y * 2; a[..., :8] = 0; a.relu_(); a",
    "a, b = $y.detach().relu(), $y.detach().clamp(min=0); add_one_(a, b); $y + (a - b)",
]
#: `$logits` has the target's near 20. Each of its uses is a product of its own.
HEADS = [
    "F.cross_entropy($logits.flatten(0, 1), target.flatten(), reduction='none')",
    "($logits - $logits_again.logsumexp(-1, keepdim=True)).exp()",
    "$logits.log_softmax(-1).gather(-1, target[..., None])",
]
BEFORE_THE_SOFTMAX = ["{}", "{}", "({} * 1.1)", "(30 * torch.tanh({} / 30))"]
WORDS = 136
BUFFERS = ("state", "total")


@dataclass
class Program:
    seed: int
    dtype: torch.dtype
    width: int
    #: The batch and the tokens of each call. With two, the graph is dynamic.
    sizes: list
    is_training: bool
    options: dict = field(default_factory=dict)
    memory_budget: float = 1.0
    #: The kind of each tensor in `p`.
    tensors: list = field(default_factory=list)
    source: str = ""

    def __str__(self):
        fields = {k: v for k, v in vars(self).items() if k not in ("source", "tensors")}
        return f"{fields}\n{self.source}"


def draw(seed):
    """A fifth have gates for each image and reductions that no kernel applies, a fifth blocks.

    One in twenty trains a block with dropout, whose masks are Inductor's own.
    """
    rng, has_statistics = random.Random(seed), seed % 5 == 4
    products = RESPELLED if seed % 5 == 3 else PRODUCTS
    sizes = rng.sample([(2, 24), (3, 43), (2, 100), (4, 3)], rng.choice([1, 1, 1, 2]))
    dtype = rng.choice([torch.bfloat16] * 4 + [torch.float16])
    program = Program(seed, dtype, rng.choice([64, 96]), sizes, rng.random() < 0.4)
    is_step = seed % 20 == 16
    program.is_training |= is_step
    if rng.random() < 0.06:  # Inductor then spells each product as a sum
        program.sizes, program.options["coordinate_descent_tuning"] = [(1, 1)], True
    if rng.random() < 0.1:
        program.options["emulate_precision_casts"] = True
    if program.is_training and rng.random() < 0.3:
        program.memory_budget = 0.1
    values, lines = ["x"], []

    def new(kind):
        program.tensors.append(kind)
        return f"p[{len(program.tensors) - 1}]"

    def filled(step, y):
        if "$state" in step:
            step = step.replace("$state", new("state"))
        for kind in ("ww", "bb", "row", "gate", "table", "total", "head", "w", "b"):
            while f"${kind}" in step:
                step = step.replace(f"${kind}", new(kind), 1)
        return step.replace("$y", y).replace("$z", rng.choice(values)).split("; ")

    def add(steps, may_recompute):
        name, body = f"v{len(values)}", []
        y = values[-1] if rng.random() < 0.85 else rng.choice(values)
        for i, step in enumerate(steps):
            *before, result = filled(step, f"{name}_{i - 1}" if i else y)
            body += [*before, f"{name}_{i} = {result}"]
        last = f"{name}_{len(steps) - 1}"
        if may_recompute and program.is_training and rng.random() < 0.5:
            lines.extend(["def block():", *(f"    {x}" for x in (*body, f"return {last}"))])
            lines.append(f"{name} = checkpoint(block, use_reentrant=False)")
        else:
            lines.extend([*body, f"{name} = {last}"])
        values.append(name)

    statistics = []
    for _ in range(2 * has_statistics):
        gate = rng.choice(["$y * $gate", "$z + (1 + $gate) * $y", "$y * $gate[..., :1]", "$y"])
        add([rng.choice(PRODUCTS[:8]), gate, *rng.choices(POINTWISE, k=rng.randrange(2))], True)
        for each in rng.sample(STATISTICS, rng.randrange(3)):
            statistics.append(f"s{len(statistics)}")
            lines.append(f"{statistics[-1]} = {filled(each, values[-1])[0]}")
    if is_block := seed % 5 == 2:
        add([rng.choice(PRODUCTS[:8]), rng.choice(["$y", "$y + $z", "$y.to(W) + $z"])], True)
        add([rng.choice(NORMS), rng.choice(PRODUCTS[:9]), rng.choice(["$y", *ON_HEADS])], True)
    if is_step:
        add([rng.choice(PRODUCTS[:8]), DROPOUT, rng.choice(["$y", "$y + $z"])], False)
        add([rng.choice(NORMS), rng.choice(PRODUCTS[:5]), rng.choice(NORMED_HEADS)], True)
        add([rng.choice(ACCUMULATIONS)], False)
    for _ in range(0 if has_statistics or is_block or is_step else rng.choice([1, 1, 2])):
        add([rng.choice(products), *rng.choices(POINTWISE, k=rng.randrange(3))], True)
        for _ in range(rng.randrange(4)):
            kind = rng.choice([POINTWISE, POINTWISE, VIEWS, REDUCTIONS, DRAWS, MUTATIONS])
            add([rng.choice(kind)], kind not in (DRAWS, MUTATIONS))
            if kind is DRAWS:
                program.options["fallback_random"] = True
    outputs = [values[-1], *rng.sample(values[1:], rng.randrange(min(3, len(values))))]
    outputs += statistics
    if rng.random() < 0.35:
        form = rng.choice(BEFORE_THE_SOFTMAX) + ".to(W)"
        lines.append(f"h = (meant + torch.tanh({values[-1]})).to(N)")
        head = rng.choice(HEADS).replace(
            "$logits_again", form.format("(h.flip(0) @ words.T).flip(0)")
        )
        add([head.replace("$logits", form.format("(h @ words.T)"))], True)
        outputs[0] = values[-1]
    body = textwrap.indent(
        "\n".join([*lines, f"return [{', '.join(dict.fromkeys(outputs))}]"]), "    "
    )
    program.source = f"def program(x, meant, words, target, p):\n{body}\n"
    return program


def _inputs(program, batch, tokens):
    """As in a trained model: a few channels are large, and the head is sure of its answer."""
    generator = torch.Generator().manual_seed(program.seed)
    normal, width = partial(torch.randn, generator=generator), program.width
    x = normal(batch, tokens, width) + 0.3
    x[..., [3, 40]] *= 12
    words = F.normalize(normal(WORDS, width), dim=1)
    target = torch.randint(WORDS, (batch, tokens), generator=generator)
    makers = {
        "w": lambda: normal(width, width) / (2 * width**0.5),
        "ww": lambda: normal(2 * width, width) / (2 * width**0.5),
        "b": lambda: normal(width),
        "bb": lambda: normal(2 * width),
        "row": lambda: normal(batch, tokens, 1),
        "gate": lambda: normal(batch, 1, width),
        "table": lambda: normal(batch, tokens, 1, 32).cos(),
        "head": lambda: normal(32),
        "total": lambda: normal(width, width),
        "state": lambda: normal(batch, tokens, width),
    }
    meant = 20 * words[target] + 3 * normal(batch, tokens, width)
    return target, [x, meant, words, *(makers[kind]() for kind in program.tensors)]


def _function(program, narrow, wide):
    names = {"torch": torch, "F": F, "checkpoint": checkpoint, "add_one_": add_one_}
    names |= {"image": lambda y: y.mT[..., None], "rows": lambda y: y[..., 0].mT}
    names["heads"] = lambda y: y.unflatten(-1, (-1, 32))
    exec(program.source, names := names | {"N": narrow, "W": wide, "__name__": __name__})
    return names["program"]


def _results(program, run, dtype, size, device):
    """The outputs, the buffers, and in training the gradients."""
    target, values = _inputs(program, *size)
    values = [each.to(program.dtype).to(device, dtype) for each in values]
    kinds = ["x", "meant", "words", *program.tensors]
    states = [x for x, kind in zip(values, kinds, strict=True) if kind in BUFFERS]
    leaves = [x for x, kind in zip(values, kinds, strict=True) if kind not in (*BUFFERS, "meant")]
    for leaf in leaves:
        leaf.requires_grad_(program.is_training)
    target = target.to(device)
    for each, kind in zip((target, *values), ("x", *kinds), strict=True):
        if len(program.sizes) > 1 and kind in ("x", "meant", "row", "table", "state"):
            torch._dynamo.maybe_mark_dynamic(each, [0, 1])
    torch.manual_seed(program.seed)
    outputs = run(*values[:3], target, values[3:])
    if not program.is_training:
        return [*outputs, *states]
    generator = torch.Generator().manual_seed(0)
    tracked = [y for y in outputs if y.requires_grad]
    weights = [torch.randn(y.shape, generator=generator).to(program.dtype).to(y) for y in tracked]
    gradients = torch.autograd.grad(tracked, leaves, weights, materialize_grads=True)
    return [*outputs, *states, *gradients]


def distance(found, expected):
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _faults(program, true, eager, baseline, found):
    """We must be as near to eager as the baseline is, or as eager itself is to fp64.

    Where the baseline is far from both, we may share its fault, but add none. A single loss near
    0 is the logarithm of a sum near 1, so it moves by fp32's epsilon with the order of that sum.
    """
    has_loss = "log_softmax" in program.source or "cross_entropy" in program.source
    least, sum_rounding = (2 * torch.finfo(x).eps for x in (program.dtype, torch.float32))
    for i, (t, e, b, f) in enumerate(zip(true, eager, baseline, found, strict=True)):
        if (f.shape, f.dtype) != (e.shape, e.dtype):
            yield f"result {i} is {f.dtype} {f.shape}, not {e.dtype} {e.shape}"
        elif not (e.isfinite().all() and b.isfinite().all()):
            continue
        if i == 0 and has_loss and e.numel() == 1 and (f - e).abs() <= sum_rounding:
            continue
        noise = max(2 * distance(e, t), least if e.itemsize == 2 else min(least, 1e-5))
        if not min(distance(f, e), distance(f, b)) <= noise and not distance(f, t) <= noise:
            yield (
                f"result {i} is {distance(f, e):.2g} from eager's and {distance(f, b):.2g} from "
                f"the baseline's, and eager's is {distance(e, t):.2g} from fp64"
            )


def check(program, device):
    """Returns how many of the program's calls run on our kernels."""
    ct.report(clear=True)
    torch.compiler.reset()
    runs = [(_function(program, torch.float64, torch.float64), torch.float64)]
    for backend in (None, "inductor", "cutlass"):
        function = _function(program, program.dtype, torch.float32)
        run = torch.compile(function, backend=backend, fullgraph=True) if backend else function
        runs.append((run, program.dtype))
    budget = torch._functorch.config.patch(activation_memory_budget=program.memory_budget)
    any_size = mock.patch.multiple(norm, MIN_DEFERRED_VALUES=0, MIN_ROWS_PER_COLUMN=0)
    # Every other seed fuses a head with its loss, and the rest leave the two to the other passes.
    fuses_loss = mock.patch.object(loss, "MIN_LOGITS", program.seed % 2 * loss.MIN_LOGITS)
    untimed = mock.patch.object(loss.selection, "compare", lambda *_: None)
    with config.patch(program.options), budget, any_size, fuses_loss, untimed:
        for size in program.sizes:
            results = [_results(program, run, dtype, size, device) for run, dtype in runs]
            faults = list(_faults(program, *results))
            assert not faults, "\n".join([*faults, str(program), str(ct.report())])
    return sum(entry.count for entry in ct.report() if entry.kernel)


def rigged_outcome(program):
    """Our time for each task, against 10 us: so that both sides run parts of one program."""

    def ours_us(task):
        won_us = 1.0 if task.problem.features else 6.0  # a norm must save more than two GEMMs do
        return random.Random(f"{program.seed} {task}").choice([won_us] * 3 + [20.0])

    return ours_us
