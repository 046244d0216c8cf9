"""Runs some layers of a trained model, on their real inputs, through `ct.compare`.

    python benchmarks/trained.py FILE [--model NAME] [--layers FIRST END]

If FILE is missing, this downloads the model, writes the layers and their inputs there, and stops.
That takes no GPU, and the next run takes no network. It needs transformers.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import transformers

import cutlass_templates as ct

#: The text is this project's manual.
DOCS = Path(__file__).parents[1] / "docs"
BATCH, TOKENS = 4, 512


def cut_out(name: str, first: int, end: int) -> dict[str, Any]:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    text = "".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    output = model(ids[0, : BATCH * TOKENS].view(BATCH, TOKENS), output_hidden_states=True)
    model.layers, config = model.layers[first:end], copy.deepcopy(model.config)
    model.embed_tokens = torch.nn.Embedding(1, config.hidden_size)
    no_tokens = {f"{each}_token_id": None for each in ("pad", "bos", "eos")}
    config.update(
        {
            "num_hidden_layers": end - first,
            "vocab_size": 1,
        }
        | no_tokens
    )
    return {
        "config": config.to_dict(),
        "weights": model.bfloat16().state_dict(),
        "inputs": output.hidden_states[first].bfloat16(),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs=2, default=(10, 13))
    args = parser.parse_args()
    if not args.file.exists():
        torch.save(cut_out(args.model, *args.layers), args.file)
        print(f"wrote {args.file}; run this again to compare")
        return
    saved = torch.load(args.file, map_location="cuda")
    config = transformers.AutoConfig.for_model(**saved["config"])
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).cuda().eval()
    model.load_state_dict(saved["weights"])
    result = ct.compare(model, inputs_embeds=saved["inputs"], use_cache=False)
    print(result, result.report, sep="\n")


if __name__ == "__main__":
    main()
