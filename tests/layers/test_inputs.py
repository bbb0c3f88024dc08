import math

import pytest
import torch

from layers.builders import WIDTH, build_layer, noise
from memlayers.layers import Sequences


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("MoM", {}, "Unknown layer preset 'MoM'. Did you mean 'mom'"),
        ("mom", {"topk": 2}, "Did you mean 'top_k'"),
        ("mom", {"top_k": 5}, "top_k must be at most num_memories, got 5"),
        ("mom", {"num_heads": 0}, "num_heads must be a whole number of at least 1, got 0"),
        ("mom", {"expand_v": 1.01}, "expand_v must give a whole number"),
        ("mom", {"num_key_heads": 3}, "num_key_heads must divide num_heads"),
        ("bayesian", {"dynamics": "rotation", "head_dim": 7}, "head_dim must be even"),
        ("bayesian", {"noise_groups": 5}, "noise_groups must divide"),
        ("bayesian", {"carry": 1.5}, r"carry must lie in \[0, 1\]"),
        ("bayesian", {"prior_var": -1.0}, "prior_var must be positive"),
        ("bayesian", {"prior_var": math.inf}, "prior_var must be a finite number, got inf"),
        ("mom", {"expand_v": math.nan}, "expand_v must be a finite number, got nan"),
        ("mom", {"norm_eps": "1e-6"}, "norm_eps must be a finite number, got '1e-6'"),
        ("mom", {"num_key_heads": 0}, "num_key_heads must be a whole number"),
        ("mom", {"top_k": True}, "top_k must be a whole number of at least 1, got True"),
        ("bayesian", {"learned_carry": "no"}, "learned_carry must be true or false, got 'no'"),
        ("mom", {"hidden_size": 10**9}, "hidden_size must be at most 65536, got 1000000000"),
        ("mom", {"num_heads": 1025}, "num_heads must be at most 1024"),
        ("mom", {"head_dim": 4097}, "head_dim must be at most 4096"),
        ("mom", {"expand_v": 129}, "value_dim must be at most 4096, got 4128"),
        ("mom", {"conv_size": 33}, "conv_size must be at most 32"),
        ("mom", {"num_memories": 10**6}, "num_memories must be at most 1024"),
        ("mom", {"num_memories": 99, "top_k": 65}, "top_k must be at most 64"),
    ],
)
def test_bad_options_are_named(preset, options, message):
    with pytest.raises(ValueError, match=message):
        build_layer(preset, **options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": torch.zeros(4, WIDTH)}, r"x must have shape \[batch, time, 32\], got \[4, 32\]"),
        ({"attention_mask": torch.ones(2, 5)}, r"attention_mask must have shape \[2, 4\]"),
        ({"position_ids": torch.arange(4)}, r"position_ids must have shape \[2, 4\]"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, "cu_seqlens must be .* integers"),
        ({"cu_seqlens": torch.tensor([4, 8])}, "cu_seqlens must start at 0"),
        ({"cu_seqlens": torch.tensor([0, 5, 4])}, "never fall"),
        ({"cu_seqlens": torch.tensor([0, 9])}, "end within"),
        ({"state": (torch.zeros(1),)}, "state must be a MemoryState"),
        ({"diagnostics": True}, "diagnostics need the bayesian rule"),
        ({"backend": "cuda"}, "backend"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        build_layer("mom")(**{"x": torch.zeros(2, 4, WIDTH)} | inputs)


def test_a_state_of_another_batch_or_rule_is_refused():
    x = noise(2, 4, WIDTH)
    state = build_layer("mom")(x).state
    with pytest.raises(ValueError, match=r"state\.mean has shape \(5, 2,.*need \(5, 1,"):
        build_layer("mom")(x[:1], state)
    with pytest.raises(ValueError, match=r"state\.cov has shape None"):
        build_layer("mom_bayesian")(x, state)


def test_the_positions_of_padding_start_no_sequence():
    mask = torch.tensor([[0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 0, 0]])
    positions = torch.tensor([[1, 1, 0, 1, 0, 2], [0, 1, 0, 1, 0, 0]])
    sequences = Sequences.of(mask, mask, position_ids=positions)
    assert sequences.ids.tolist() == [[3, 3, 0, 0, 3, 0], [1, 1, 2, 2, 3, 3]]


@pytest.mark.parametrize("mask", [None, torch.ones(1, 5)])
def test_a_position_that_repeats_starts_a_sequence(mask):
    positions = torch.tensor([[0, 0, 1, 0, 0]])
    assert Sequences.of(positions, mask, position_ids=positions).ids.tolist() == [[0, 1, 1, 2, 3]]
