"""Every preset starts well, however it is built."""

import pytest
import torch

from memlayers import MemoryForCausalLM
from memlayers.model import PRESETS
from model.tiny import tiny_config, tokens


@pytest.mark.parametrize(
    ("preset", "options"),
    [*((preset, {}) for preset in PRESETS), ("bayesian", {"learned_carry": True})],
    ids=str,
)
def test_built_on_the_meta_device_in_bfloat16_with_tied_embeddings(preset, options):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = MemoryForCausalLM(tiny_config(preset, tie_word_embeddings=True, **options))
    model.bfloat16().to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    model.init_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model(tokens(2, 6), labels=tokens(2, 6)).loss.backward()
    for name, weight in model.named_parameters():
        assert weight.isfinite().all() and weight.any() and weight.grad.isfinite().all(), name
