"""Compiles each case for a GPU that is not there, and writes what came of it as JSON."""

import json
import sys
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import AotCodeCompiler
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner
from torch.fx.experimental.proxy_tensor import make_fx

import cutlass_templates as ct
from cutlass_templates.inductor.autotune import benchmark, head_start
from cutlass_templates.inductor.loss import by_token, gradients, ops, softmax
from cutlass_templates.inductor.loss.head import Head, Specs
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import gradient_rows
from tests import (
    attention_models,
    block_models,
    convolution_models,
    expert_models,
    mask_models,
    narrow_models,
    quantized_models,
)
from tests.lowering.fake_gpu import FakeGpu

WIDTH, HEADS = 256, 4
SEARCH = {"mode": "max-autotune-no-cudagraphs"}
PADS = {"options": {"shape_padding": True, "force_shape_pad": True}}


def mlp(x, gain, stacked, down):
    gate, up = F.linear(F.rms_norm(x, (WIDTH,), gain), stacked).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def block(x, gain, stacked, down, q, k, v, out):
    normed = F.rms_norm(x, (WIDTH,), gain)
    heads = (F.linear(normed, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (q, k, v))
    attended = torch.ops.aten._scaled_dot_product_flash_attention(*heads)[0]
    return mlp(F.linear(attended.transpose(1, 2).flatten(2), out) * 0.5 + x, gain, stacked, down)


def angles(frequencies, positions):
    return (frequencies @ positions).mT.cos(), (frequencies[0] @ positions[1]).sin()


def block_inputs(tokens):
    shapes = [(1, tokens, WIDTH), (WIDTH,), (1024, WIDTH), (WIDTH, 512), *[(WIDTH, WIDTH)] * 4]
    return [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]


def two_layers(norm, x, cos, sin, gain, stacked, down, q, k, v, out):
    for _ in range(2):
        normed = norm(x, gain)
        heads = [F.linear(normed, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (q, k, v)]
        rotated = (block_models.halves(each, cos, sin) for each in heads[:2])
        attended = torch.ops.aten._scaled_dot_product_flash_attention(*rotated, heads[2])[0]
        x = x + F.linear(attended.transpose(1, 2).flatten(2), out)
        gate, up = F.linear(norm(x, gain), stacked).chunk(2, -1)
        x = x + F.linear(F.silu(gate) * up, down)
    return x


def layers_case(norm):
    x, *weights = block_inputs(4096)
    tables = [torch.empty(4096, WIDTH // HEADS // 2, dtype=torch.bfloat16) for _ in range(2)]
    return partial(two_layers, norm), [x, *tables, *weights], {}


def cached_step(x, cos, sin, gain, keys, values, length, steps, q, k, v):
    normed = block_models.llama_norm(x, gain)
    heads = [F.linear(normed, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (q, k, v)]
    query, key = (block_models.halves(each, cos, sin) for each in heads[:2])
    for cache, new in ((keys, key), (values, heads[2])):
        cache.index_copy_(2, torch.arange(1, device=x.device) + length, new)
    length.add_(1)
    steps.add_(1)
    return torch.ops.aten._scaled_dot_product_flash_attention(query, keys, values)[0]


def cached_case():
    x, gain, _, _, *weights, _ = block_inputs(1)
    head = WIDTH // HEADS
    tables, caches = (
        [x.new_empty(s) for _ in range(2)] for s in ((1, head // 2), (1, HEADS, 16, head))
    )
    counters = [torch.tensor(0), torch.tensor(0)]
    return cached_step, [x, *tables, gain, *caches, *counters, *weights], SEARCH


def training_step():
    """Autograd's engine wants a real GPU, so the step is traced on the CPU."""

    def step(gradient, *inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(mlp(*inputs), inputs, gradient)

    x, *weights = block_inputs(128)[:4]
    traced = make_fx(step, tracing_mode="fake")(x.clone(), x, *weights)
    for node in traced.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    traced.recompile()
    return traced, [x, x, *weights]


def cast_and_accumulated(x, weight, grad):
    """Autocast's copy of a weight is saved, transposed twice. Two GEMMs read an activation."""
    transposed, y = weight.bfloat16().T, x.tanh()
    grad += (y.T @ x).float()
    return (y @ transposed).relu(), transposed.T


def only_gemms(x, _gain, first, second):
    return F.linear(F.linear(x, first[:512]).relu(), second)


def grouped_query(q, k, v):
    k, v = (attention_models.expanded(x * 2, 4) for x in (k, v))
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, False)[0]


def masked_layers(kernel, mask, q, k, v, *rest):
    """Each layer makes a bias of the model's mask, as `scaled_dot_product_attention` does."""
    kept = mask(q, k, *rest)
    for _ in range(3):
        bias, repeated = mask_models.as_bias(kept, q.dtype), (k, v)
        if kernel == "efficient":
            bias = F.pad(bias, (0, 4))[..., :-4].expand(*q.shape[:3], -1)
        if k.shape[1] != q.shape[1]:
            repeated = (attention_models.expanded(x, 4) for x in (k, v))
        attend = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
        q = attend(q, *repeated, bias, False)[0]
    return q


def masked_case(kernel, mask, *rest):
    heads = (8, 2, 2) if kernel == "cudnn" else (8, 8, 8)
    inputs = [torch.empty(2, count, 36, 64).half() for count in heads]
    return partial(masked_layers, kernel, mask), [*inputs, *rest], {}


def padded_qkv(x, _gain, _stacked, _down, q, k, v, _out):
    x = x[0]
    return F.linear(F.pad(x, (0, 0, 0, 4)), q)[:-4] * 2, x @ k.T * 2, x @ v.T * 2


#: A function, inputs on the CPU that show what it is given, and the arguments of torch.compile.
CASES = {
    "prefill": (block, block_inputs(128), SEARCH),
    "no mode": (block, block_inputs(128), {}),
    "dynamic": (block, block_inputs(130), {"dynamic": None}),
    "decode": (block, block_inputs(1), SEARCH),
    "static cache": cached_case(),
    "rms norm layers": layers_case(block_models.llama_norm),
    "layer norm layers": layers_case(block_models.LAYER_NORMS["torch"]),
    "training": (*training_step(), SEARCH),
    "accumulation": (
        cast_and_accumulated,
        [torch.empty(128, 256).bfloat16(), torch.empty(512, 256), torch.empty(256, 256)],
        {},
    ),
    "cpp_wrapper": (only_gemms, block_inputs(128)[:4], {"options": {"cpp_wrapper": True}}),
    "grouped query": (grouped_query, [torch.empty(2, n, 32, 64).half() for n in (8, 2, 2)], {}),
    "causal": masked_case("cudnn", mask_models.packed),
    "padding mask": masked_case("efficient", mask_models.with_padding, torch.empty(2, 36).bool()),
    "odd n": (
        F.linear,
        [torch.empty(x).half() for x in ((2, 63, 256), (1001, 256), (1001,))],
        PADS,
    ),
    **{
        f"experts {name}": (expert_models.MODELS[name][0], expert_models.inputs_of(name, 64), {})
        for name in ("interleaved", "scattered", "copied back", "by bmm", "decoded")
    },
    "router": (
        expert_models.MODELS["stacked"][0],
        [
            torch.empty(64, 32) if i == 1 else x
            for i, x in enumerate(expert_models.inputs_of("stacked", 64))
        ],
        {},
    ),
    "angles": (angles, [torch.empty(2, 64, 1), torch.empty(2, 1, 300)], SEARCH),
    "padded": (padded_qkv, block_inputs(4), {}),
    **{
        name: (*convolution_models.MODELS[name][:2], SEARCH) for name in ("as tokens", "bottleneck")
    },
    **{name: (model, inputs, {}) for name, (model, inputs, _) in narrow_models.MODELS.items()},
    **{
        f"{name} at {m}": (*quantized_models.at(name, m), options)
        for name in quantized_models.TORCHAO
        for m, options in ((1, {"options": {"coordinate_descent_tuning": True}}), (16, {}))
    },
    "woq": (quantized_models.woq_of_tokens, quantized_models.TOKENS_AND_INT8, {"dynamic": None}),
}


def compile_case(gpu, function, examples, options):
    inputs = [gpu.empty(x.shape, x.stride(), x.dtype) for x in examples]
    if "dynamic" in options:
        torch._dynamo.mark_dynamic(inputs[0], 1)
    torch.compiler.reset()
    ct.report(clear=True)
    gpu.code.clear()
    gpu.nested_code.clear()
    torch.compile(lambda *values: function(*values), backend="cutlass", **options)(*inputs)
    report = [asdict(entry) for entry in ct.report()]
    return {"report": report, "code": "\n".join(gpu.code), "nested": list(gpu.nested_code)}


class Exported(torch.nn.Module):
    def forward(self, *inputs):
        return only_gemms(*inputs)


def compile_package(gpu):
    x, *rest = (gpu.empty(x.shape, x.stride(), x.dtype) for x in block_inputs(128)[:4])
    shapes = [({1: torch.export.Dim("tokens", min=65, max=256)}, None, None, None)]
    exported = torch.export.export(Exported(), (x, *rest), dynamic_shapes=shapes)
    sources = []

    def keep(_graph, source, *_, **__):
        sources.append(source)
        return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AotCodeCompiler, "compile", keep)
        torch._inductor.aot_compile(
            exported.module(), (x, *rest), options=ct.inductor_options(None)
        )
    return {"code": sources[0]}


def compile_loss_steps(gpu):
    """The work between the GEMMs of a head that has every option."""
    head = Head(vocabulary=1003, width=64, has_bias=True, cap=30.0, trains=(True,) * 3)
    x, weight = (gpu.empty((rows, 64), (64, 1), torch.bfloat16) for rows in (300, 1003))
    bias, labels = gpu.empty((1003,), (1,), torch.bfloat16), gpu.empty((300,), (1,), torch.int64)
    gpu.nested_code.clear()
    with gpu.mode, pytest.MonkeyPatch.context() as patch:
        patch.setattr(by_token, "is_compiled", lambda _: True)
        patch.setattr(dispatch, "run_into", lambda *_: None)
        patch.setattr(dispatch, "task_of", lambda _: head.task)
        patch.setattr(gradients, "multiply", lambda *_, **__: None)
        operands = softmax.Operands(weight, bias, x, labels)
        _, slopes = softmax.losses_and_slopes(head, "", operands)
        total = gradients.Accumulator(head, Specs(""), operands)
        total.add(slice(0, 300), slopes, slopes.factor.clone())
        ops.finished(head, "", total.gradients, slopes.factor.sum(), [torch.bfloat16])
    return {"nested": list(gpu.nested_code)}


def compile_padded_gradient(gpu):
    """That of a log_softmax, as if its graph were a backward one."""

    def gradient(logits, log_sums, upstream):
        of_scores = (torch.arange(5003, device="cuda") == log_sums.long()) * upstream
        shares = (logits.float().view(-1, 5003) - log_sums).exp()
        return (of_scores - shares * of_scores.sum(1, keepdim=True)).view(logits.shape).bfloat16()

    def marked(graph, pad=gradient_rows.pad):
        gradient_rows.mark(graph, {5003})
        pad(graph)

    logits = torch.empty(8, 256, 5008, dtype=torch.bfloat16)[..., :5003]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradient_rows, "pad", marked)
        return compile_case(gpu, gradient, [logits, *torch.empty(2, 2048, 1)], {})


def compile_with_workers(gpu):
    """The sources that Triton's workers get in the head start, and after it."""
    sources = {"ahead": [], "later": []}
    now = [sources["later"]]

    def give(races, real=head_start.give):
        now.append(sources["ahead"])
        real(races)
        now.pop()

    options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head_start, "give", give)
        patch.setattr(AsyncCompile, "use_process_pool", lambda *_: True)
        patch.setattr(AsyncCompile, "wakeup", lambda *_: None)
        patch.setattr(AsyncCompile, "triton", lambda _, __, source: now[-1].append(source))
        compile_case(gpu, block, block_inputs(128), {"options": options})
    return sources


def compile_norm_gradient(gpu):
    """For each search of a mixed-order reduction's split, whether it is in a comparison."""
    searches = []

    def search(_time_of, size, *_):
        searches.append(not torch._inductor.config.post_grad_custom_post_pass)
        return size

    def gradient(upstream, weight, x, gain):
        y = (upstream @ weight).float()
        return (y * gain - x * (y * gain * x).mean(1, keepdim=True)).bfloat16(), (y * x).sum(0)

    shapes = ((8192, 512), (512, 1024), (8192, 1024), (1024,))
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CoordescTuner, "autotune_single_field", search)
        patch.setattr(benchmark.Outcome, "of", lambda *_: benchmark.Outcome(20.0, 10.0))
        found = compile_case(gpu, gradient, inputs, {"mode": "max-autotune-no-cudagraphs"})
    return found | {"searches": searches}


def main(path, *names):
    gpu, results = FakeGpu(), {}
    runs = {name: partial(compile_case, gpu, *case) for name, case in CASES.items()}
    runs["loss steps"] = partial(compile_loss_steps, gpu)
    runs["padded gradient"] = partial(compile_padded_gradient, gpu)
    runs["workers"] = partial(compile_with_workers, gpu)
    runs["norm gradient"] = partial(compile_norm_gradient, gpu)
    runs["package"] = partial(compile_package, gpu)
    for name in names or runs:
        try:
            results[name] = runs[name]()
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
