"""Runs the blocks of docs/recipes.md on small models, and compares their results with eager's."""

import copy
import re
from pathlib import Path

import pytest
import torch

import cutlass_templates as ct
from tests.block_models import error

TEXT = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
BLOCKS = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", TEXT, re.M | re.S))


def run(title, **given):
    names = {"torch": torch, "ct": ct, **given}
    exec(BLOCKS[title], names)
    return names


def _language_model(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()
    return (
        model,
        copy.deepcopy(model),
        {"input_ids": torch.randint(3, 1024, (2, 16), device=device)},
    )


def _generate(title, device):
    model, eager, inputs = _language_model(device)
    tokens = run(title, model=model, inputs=inputs)["tokens"]
    logits = eager(tokens[:, :-1]).logits[:, 15:].float()
    return logits.gather(2, tokens[:, 16:, None])[..., 0], logits.amax(2)


def _trainer(title, device):
    pytest.importorskip("peft")
    model, _, inputs = _language_model(device)
    dataset = [{"input_ids": x, "labels": x} for x in inputs["input_ids"].cpu().repeat(4, 1)]
    trained = run(title, model=model, dataset=dataset)["model"]
    assert all(x.any() and x.isfinite().all() for x in trained.parameters() if x.requires_grad)
    return trained(**inputs).logits, trained.forward(**inputs).logits


def _torchao(title, device):
    pytest.importorskip("torchao")
    model, _, inputs = _language_model(device)
    with torch.no_grad():
        return run(title, model=model, inputs=inputs)["logits"], model(**inputs).logits


def _diffusers(title, device):
    sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
    flux = pytest.importorskip("diffusers").FluxTransformer2DModel(joint_attention_dim=64, **sizes)
    shapes = {"hidden_states": (2, 64, 64), "encoder_hidden_states": (2, 16, 64), "timestep": (2,)}
    shapes |= {"pooled_projections": (2, 768), "img_ids": (64, 3), "txt_ids": (16, 3)}
    latents = {name: torch.rand(x, device=device).bfloat16() for name, x in shapes.items()}
    expected = flux.to(device).bfloat16()(**latents).sample
    return run(title, transformer=flux, latents=latents)["sample"], expected


def _regional(title, device):
    model, eager, inputs = _language_model(device)
    return run(title, model=model, inputs=inputs)["logits"], eager(**inputs).logits


def _fsdp(title, device):
    model, eager, inputs = _language_model(device)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{Path.cwd()}/store", rank=0, world_size=1
    )
    try:
        run(title, model=model, inputs=inputs)
        found = [each.grad.full_tensor() for each in model.parameters()]
    finally:
        torch.distributed.destroy_process_group()
    eager(**inputs, labels=inputs["input_ids"]).loss.backward()
    return found, [each.grad for each in eager.parameters()]


def _package(title, device):
    nn = torch.nn
    mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    x = torch.randn(48, 64, device=device).bfloat16()
    return run(title, mlp=mlp.to(x), x=x)["y"], mlp(x)


#: All but vLLM's, which has a test of its own.
CASES = {
    "generate()": _generate,
    "The Trainer, with peft": _trainer,
    "torchao": _torchao,
    "diffusers": _diffusers,
    "Regional compilation": _regional,
    "FSDP2": _fsdp,
    "AOTInductor": _package,
}


def check(title, device):
    found, expected = CASES[title](title, device)
    assert error(found, expected) < 0.03
    assert any(each.kernel for each in ct.report())
