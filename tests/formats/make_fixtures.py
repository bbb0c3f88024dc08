"""Writes a model, a token folder and a cache in the installed release's formats.

    python tests/formats/make_fixtures.py tests/formats/vN

Run it when a format changes or gains an option. Never change an earlier folder: it stands for
what users have stored.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.layers import PRESETS
from memlayers.training.settings import DataSettings
from memlayers.training.tokens import prepare_corpus

DOCUMENTS = ["A café keeps its keys by the door, and its values in the drawer.", "記憶 is memory."]
CACHED_TOKENS = 20


def main(folder):
    folder.mkdir()
    text = folder / "text.txt"
    text.write_text("\n<|endoftext|>\n".join(DOCUMENTS) + "\n", encoding="utf-8")
    corpus = prepare_corpus([str(text)], folder / "tokens", DataSettings(vocab_size=264))
    record = json.loads((folder / "tokens/tokens.json").read_text())
    record["origin"]["sources"][0][0] = text.name  # in place of this machine's path
    (folder / "tokens/tokens.json").write_text(json.dumps(record, indent=2) + "\n")

    # A layer of every kind, so that every layout of weights and states is stored.
    mixers = [*PRESETS, "attention"]
    config = MemoryConfig(
        vocab_size=len(corpus.tokenizer),
        hidden_size=8,
        num_heads=2,
        head_dim=4,
        intermediate_size=4,
        norm_eps=1e-3,
        num_hidden_layers=len(mixers),
        tie_word_embeddings=True,
        mixers=mixers,
        mixer_options={
            "deltanet": {"num_key_heads": 1, "expand_v": 2.0, "conv_size": 0},
            "mom": {"num_memories": 3, "top_k": 1, "shared_memory": False},
            "mom_bayesian": {"prior_var": 2.0, "carry": 0.9, "learned_carry": True},
            "kda": {"dynamics_rank": 2},
            "bayesian": {"dynamics": "rotation", "dynamics_rank": 2, "noise_groups": 2},
        },
    )
    torch.manual_seed(0)
    model = MemoryForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():  # large enough that each one shows in the logits
        weight.normal_(1 if "norm" in name else 0 if weight.ndim > 1 else -1, 0.3)
    model.save_pretrained(folder / "model")
    corpus.tokenizer.save_pretrained(folder / "model")

    ids = torch.tensor(corpus.ids[None, :32].astype(int))
    model(ids[:, :CACHED_TOKENS]).past_key_values.save(folder / "cache.safetensors", model)
    logits = model.double()(ids).logits[:, CACHED_TOKENS:].float()
    save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
