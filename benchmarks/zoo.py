"""Real models at their real widths, with random weights, no dropout and no output head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers


class Hidden(torch.nn.Module):
    """A Hugging Face model, from tokens to its last hidden state."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        config.use_cache = False
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state


def language_model(config: Callable[..., Any], shape: tuple[int, int], layers: int) -> Any:
    settings = config(num_hidden_layers=layers)
    return Hidden(settings), torch.randint(settings.vocab_size, shape)


def vit_l(layers: int) -> Any:
    import timm

    return timm.create_model("vit_large_patch16_224", depth=layers), torch.randn(64, 3, 224, 224)


GPT2 = partial(language_model, transformers.GPT2Config, (16, 1024))
QWEN3_06B = partial(
    transformers.Qwen3Config,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
)
LLAMA3_8B = partial(transformers.LlamaConfig, intermediate_size=14336, num_key_value_heads=8)


@dataclass(frozen=True)
class Case:
    #: From a number of layers to the model and its input.
    build: Callable[[int], tuple[torch.nn.Module, torch.Tensor]]
    full_depth: int
    is_training: bool = False

    def on_gpu(self, layers: int) -> tuple[torch.nn.Module, torch.Tensor]:
        """The model and its input in bf16, the same each time."""
        torch.manual_seed(0)
        with torch.device("cuda"), torch.no_grad():
            model, x = self.build(layers)
            for parameter in model.parameters():
                if not parameter.any():  # a bias of zeros would hide a bias that is never added
                    parameter.normal_(std=0.02)
        return model.eval().bfloat16(), x.bfloat16() if x.is_floating_point() else x


CASES = {
    "gpt2": Case(GPT2, 12),
    "vit_l": Case(vit_l, 24),
    "bert": Case(partial(language_model, transformers.BertConfig, (32, 512)), 12),
    "qwen3_prefill": Case(partial(language_model, QWEN3_06B, (8, 1024)), 28),
    "qwen3_decode": Case(partial(language_model, QWEN3_06B, (16, 1)), 28),
    "qwen3_one_token": Case(partial(language_model, QWEN3_06B, (1, 1)), 28),
    "llama3_8b_one_token": Case(partial(language_model, LLAMA3_8B, (1, 1)), 32),
    "llama3_8b": Case(partial(language_model, LLAMA3_8B, (1, 4096)), 32),
    "gpt2_training": Case(GPT2, 12, is_training=True),
    "qwen3_training": Case(partial(language_model, QWEN3_06B, (8, 1024)), 28, is_training=True),
}
