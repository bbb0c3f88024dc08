"""Padding, packing and cuts at once, with any options: each sequence is as if alone."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import PRESETS

pytestmark = pytest.mark.usefixtures("stale_memory_is_nan")

BATCH, LENGTH = 2, 9
OPTIONS = {
    "head_dim": st.sampled_from([2, 6]),
    "num_key_heads": st.integers(1, 2),
    "expand_v": st.sampled_from([1, 0.5, 1.5]),
    "conv_size": st.integers(0, 5),
    "shared_memory": st.booleans(),
    "num_memories": st.integers(2, 5),
}
MASKS = st.lists(st.booleans(), min_size=BATCH * LENGTH, max_size=BATCH * LENGTH)


def check_each_alone(layer, x, padding, borders, hidden, balance_loss=None):
    """`hidden` and every gradient, against one call for each sequence's real tokens."""
    tokens, expected, balance = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1), 0
    sequences = [[i for i in range(*span) if not padding[i]] for span in pairwise(borders)]
    for real in sequences:
        out = layer(tokens[None, real], backend="reference")
        expected[real] = out.hidden[0]
        balance += out.balance_loss * len(real) / max(sum(map(len, sequences)), 1)
    assert_close(hidden, expected.view_as(x), x.dtype)
    cotangent = noise(*x.shape, seed=2).to(x)
    losses = [(hidden * cotangent).sum(), (expected.view_as(x) * cotangent).sum()]
    if balance_loss is not None:
        assert_close(balance_loss, balance, x.dtype)
        losses = [losses[0] + balance_loss, losses[1] + balance]
    leaves = [x, *layer.parameters()]
    got, want = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses)
    for part, reference in zip(got, want, strict=True):
        assert_close(part, reference, x.dtype, gradient=True)


def draw_call(preset, data):
    """A layer, an input that is transposed and has NaN at padding, the padding, and its mask."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = data.draw(st.fixed_dictionaries({}, optional=OPTIONS), label="options")
    layer = build_layer(preset, **{"head_dim": 4} | options).to(device, torch.float64)
    padding = data.draw(MASKS, label="padding")
    mask = ~torch.tensor(padding, device=device).view(BATCH, LENGTH)
    x = noise(WIDTH, LENGTH, BATCH, device=device, dtype=torch.float64).permute(2, 1, 0)
    x[~mask] = torch.nan
    return layer, x.requires_grad_(), padding, mask


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=6)
@given(data=st.data())
def test_padded_and_packed(preset, data):
    layer, x, padding, mask = draw_call(preset, data)
    ends = st.lists(st.integers(0, BATCH * LENGTH), min_size=1, max_size=4)
    borders = [0, *sorted(data.draw(ends, label="ends"))]
    out = layer(x, None, mask, torch.tensor(borders, device=x.device))
    check_each_alone(layer, x, padding, borders, out.hidden, out.balance_loss)


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=6)
@given(data=st.data())
def test_padded_and_cut(preset, data):
    layer, x, padding, mask = draw_call(preset, data)
    cuts = sorted(data.draw(st.lists(st.integers(0, LENGTH), min_size=1, max_size=3), label="cuts"))
    state, pieces = None, []
    for start, end in pairwise([0, *cuts, LENGTH]):
        hidden, state, *_ = layer(x[:, start:end], state, mask[:, start:end])
        pieces.append(hidden)
    check_each_alone(layer, x, padding, [0, LENGTH, 2 * LENGTH], torch.cat(pieces, 1))
