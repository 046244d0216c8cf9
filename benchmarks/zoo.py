"""Jobs as users run them: real models at their real widths, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

#: A model, and the keyword arguments of one call.
Call = tuple[torch.nn.Module, dict[str, Any]]

QWEN3 = partial(
    transformers.Qwen3Config,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)
LLAMA3 = partial(
    transformers.LlamaConfig, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256
)
GPT2 = transformers.GPT2Config
PROMPT_TOKENS, CACHE_TOKENS = 512, 1024


def settled(model: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    """A bias of zeros would hide a bias that is never added."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.02)
            parameter.data = parameter.data.to(dtype)  # rotary frequencies stay in fp32
    return model.eval()


def language_model(config: Callable[..., Any], layers: int, dtype: Any = torch.bfloat16) -> Any:
    model = transformers.AutoModelForCausalLM.from_config(config(num_hidden_layers=layers))
    return settled(model, dtype)


def tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape)


def prefill(config: Callable[..., Any], shape: tuple[int, int], layers: int) -> Call:
    """It fills a KV cache, and gives the last token's logits."""
    model = language_model(config, layers)
    return model, {"input_ids": tokens(model, *shape), "logits_to_keep": 1}


def bert(layers: int) -> Call:
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers))
    return settled(model), {"input_ids": tokens(model, 32, 512)}


def vit_l(layers: int) -> Call:
    import timm

    model = timm.create_model("vit_large_patch16_224", depth=layers)
    return settled(model), {"x": torch.randn(64, 3, 224, 224).bfloat16()}


def flux_block(_layers: int) -> Call:
    """One double-stream block, on two images of 1024 x 1024 and their prompts."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    angles = torch.rand(4096 + 512, 64).repeat_interleave(2, 1) * 6
    return settled(FluxTransformerBlock(3072, 24, 128)), {
        "hidden_states": torch.randn(2, 4096, 3072).bfloat16(),
        "encoder_hidden_states": torch.randn(2, 512, 3072).bfloat16(),
        "temb": torch.randn(2, 3072).bfloat16(),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def decode(config: Callable[..., Any], batch: int, layers: int, bits: int = 16) -> Call:
    """One token after a prompt, with a static KV cache and the head."""
    model = language_model(config, layers)
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_TOKENS)
    with torch.no_grad():
        model(tokens(model, batch, PROMPT_TOKENS), past_key_values=cache, logits_to_keep=1)
    if bits < 16:
        from torchao import quantization as ao

        int4 = partial(ao.Int4WeightOnlyConfig, int4_packing_format="tile_packed_to_4d")
        form = int4() if bits == 4 else ao.Int8WeightOnlyConfig(version=2)
        form.set_inductor_config = False  # it would turn plain torch.compile into another mode
        ao.quantize_(model.model, form)
    return model, {"input_ids": tokens(model, batch, 1), "past_key_values": cache}


def _with_loss(model: Any, *shape: int) -> Call:
    ids = tokens(model, *shape)
    return model.train(), {"input_ids": ids, "labels": ids, "use_cache": False}


def qwen3_training(layers: int) -> Call:
    return _with_loss(language_model(QWEN3, layers, torch.float32), 4, 1024)


def gpt2_training(layers: int) -> Call:
    return _with_loss(language_model(GPT2, layers), 8, 1024)


def lora(layers: int) -> Call:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return _with_loss(peft.get_peft_model(language_model(QWEN3, layers), config), 4, 1024)


def float8_training(layers: int) -> Call:
    from torchao.float8 import convert_to_float8_training

    model = language_model(QWEN3, layers)
    convert_to_float8_training(model.model)
    return _with_loss(model, 4, 1024)


def moe_layer(is_training: bool, _layers: int) -> Call:
    """That of Qwen3-30B-A3B: 128 experts, of which each token takes 8."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = transformers.Qwen3MoeConfig(experts_implementation="grouped_mm")
    layer = Qwen3MoeSparseMoeBlock(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    x = torch.randn(4, 2048, config.hidden_size).bfloat16().requires_grad_(is_training)
    return settled(layer).train(is_training), {"hidden_states": x}


@dataclass(frozen=True)
class Job:
    #: From a number of layers.
    build: Callable[[int], Call]
    under_autocast: bool = False

    def on_gpu(self, layers: int) -> Call:
        """The same each time."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.build(layers)

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.under_autocast)


JOBS = {
    "qwen3_prefill": Job(partial(prefill, QWEN3, (8, 1024))),
    "llama3_prefill": Job(partial(prefill, LLAMA3, (1, 4096))),
    "gpt2_prefill": Job(partial(prefill, GPT2, (16, 1024))),
    "bert": Job(bert),
    "vit_l": Job(vit_l),
    "flux_block": Job(flux_block),
    "qwen3_decode_1": Job(partial(decode, QWEN3, 1)),
    "qwen3_decode_8": Job(partial(decode, QWEN3, 8)),
    "llama3_decode_1": Job(partial(decode, LLAMA3, 1)),
    "llama3_decode_8": Job(partial(decode, LLAMA3, 8)),
    "qwen3_training": Job(qwen3_training, under_autocast=True),
    "gpt2_training": Job(gpt2_training),
    "lora_training": Job(lora, under_autocast=True),
    "float8_training": Job(float8_training),
    "moe_forward": Job(partial(moe_layer, False)),
    "moe_training": Job(partial(moe_layer, True)),
    "int4_decode": Job(partial(decode, LLAMA3, 1, bits=4)),
    "int8_decode": Job(partial(decode, LLAMA3, 1, bits=8)),
}
