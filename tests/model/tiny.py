import torch

from layers.builders import HEAD_DIM, NORM_EPS, WIDTH, randomise
from memlayers import MemoryConfig, MemoryForCausalLM

VOCABULARY = 50


def tiny_config(preset, **overrides):
    shape = {"hidden_size": WIDTH, "head_dim": HEAD_DIM, "intermediate_size": 48}
    shape["norm_eps"] = NORM_EPS
    return MemoryConfig.from_preset(preset, "tiny", vocab_size=VOCABULARY, **shape | overrides)


def build_model(preset, device="cpu", **overrides):
    return randomise(MemoryForCausalLM(tiny_config(preset, **overrides))).to(device).eval()


def build_hybrid(device="cpu", **overrides):
    """A model that has every kind of state."""
    mixers = ["mom_bayesian", "attention", "gated_deltanet"]
    return build_model("mom", device, mixers=mixers, num_hidden_layers=3, **overrides)


def tokens(batch, length, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)
