"""Hugging Face jobs as users run them: from empty caches, with every setting at its default."""

import copy
import re
from functools import partial

import pytest
import torch

import cutlass_templates as ct
from tests.drawn.programs import distance
from tests.gpu.helpers import our_launches

transformers = pytest.importorskip("transformers")
from benchmarks.zoo import QWEN3  # noqa: E402  (it needs transformers)

#: Our distance from eager, over that of plain torch.compile.
MAX_ERROR_RATIO = 1.25
#: Those that may leave a GEMM to the baseline with no timing.
NO_KERNEL = (
    "we have no kernel for it",
    "Inductor computes it as a sum",
    "too small to repay",
    "an outer product",
)


@pytest.fixture(autouse=True)
def _defaults(cache_dir, setting, logged):
    setting("CACHE_DIR", cache_dir)
    for name in ("EFFORT", "STRICT"):
        setting(name, "")
    yield
    print(ct.report())
    records = (x for x in logged.get_records("call") if x.name == "cutlass_templates")
    assert [x.message for x in records if x.levelname != "INFO"] == []
    for entry in (each for each in ct.report() if not each.gemm.endswith("attention")):
        reasons = " ".join(entry.notes)
        was_timed = entry.stock_us or re.search(r"ours [\d.]+ us, baseline [\d.]+ us", reasons)
        assert entry.kernel or was_timed or any(x in reasons for x in NO_KERNEL), entry


def qwen3(dtype):
    """Two layers of Qwen3-0.6B."""
    config = QWEN3(num_hidden_layers=2)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def error_ratio(what, eager, baseline, found):
    theirs, ours = distance(baseline, eager), distance(found, eager)
    print(f"{what}: from eager, the baseline is {theirs:.2e} and we are {ours:.2e}")
    return ours / theirs


def test_generate_at_batch_1_and_then_8():
    model = qwen3(torch.bfloat16).eval()
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    options = [
        {"disable_compile": True},
        {"compile_config": transformers.CompileConfig()},
        {"compile_config": transformers.CompileConfig(backend="cutlass", mode="max-autotune")},
    ]
    ratios = []
    for batch in (1, 8):
        text = torch.randint(1000, (batch, 40), device="cuda")

        def generate(i, text=text):
            """Each is made to say the same, so that their logits can be compared at every step."""

            def said(tokens, scores):
                return scores.scatter(1, text[:, tokens.shape[1], None], 1e4)

            result = models[i].generate(
                text[:, :24],
                attention_mask=torch.ones_like(text[:, :24]),
                max_new_tokens=16,
                do_sample=False,
                cache_implementation="static",
                output_logits=True,
                return_dict_in_generate=True,
                logits_processor=[said],
                **options[i],
            )
            assert torch.equal(result.sequences, text)
            return torch.stack(result.logits[1:])

        ratios.append(error_ratio(f"batch {batch}", *map(generate, range(3))))
        launches = our_launches(lambda: generate(2))
        print(f"batch {batch}: {launches} launches of ours in 15 steps")
        assert launches >= 15
    assert all(each <= MAX_ERROR_RATIO for each in ratios)


def fine_tune(**options):
    """Each step's distance from eager's gradients, and our launches at each length."""
    torch.manual_seed(0)
    model = qwen3(torch.bfloat16).train()
    compiled = torch.compile(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def gradients(run, tokens):
        optimizer.zero_grad()
        run(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    errors, launches, generator = [], [], torch.Generator().manual_seed(0)
    for length in (512, 384, 200):
        tokens = torch.randint(5000, (4, length), generator=generator).cuda()
        for _ in range(3):
            eager = gradients(model, tokens)
            errors.append(distance(gradients(compiled, tokens), eager))
            optimizer.step()
        launches.append(our_launches(partial(gradients, compiled, tokens)))
        print(f"{options}, {length} tokens: {errors[-3:]} from eager, {launches[-1]} launches")
    return errors, launches


def test_fine_tuning_over_three_lengths():
    ours, launches = fine_tune(backend="cutlass", mode="max-autotune")
    assert all(launches)
    theirs, _ = fine_tune()
    assert all(x <= MAX_ERROR_RATIO * y for x, y in zip(ours, theirs, strict=True))
