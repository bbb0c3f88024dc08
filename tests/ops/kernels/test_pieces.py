"""Sequences that are cut into pieces give what they give whole, whether or not they forget."""

import pytest
import torch

from support.cases import DEVICE, Case, assert_matches_reference, make_inputs, with_wide_keys

pytest.importorskip("triton")

SHAPE = {"backend": "triton", "batch": 1, "key_heads": 1, "heads": 1, "dim": 8, "width": 8}
if DEVICE == "cuda":  # the sizes that other tests have compiled
    SHAPE = {"backend": "triton", "batch": 1, "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    """Pieces of one or two chunks, and a check that the call did cut its sequences."""
    from memlayers.ops.kernels import gain, mean_pieces
    from memlayers.ops.kernels.pack import Pack

    monkeypatch.setattr(gain, "SHORTEST_PIECE", 64)
    monkeypatch.setattr(mean_pieces, "SHORTEST_PIECE", 128)
    cut, piece_size = [], Pack.piece_size

    def spy(pack, *args):
        size = piece_size(pack, *args)
        if pack.length > 1:  # not a rehearsal
            cut.append(size < pack.length)
        return size

    monkeypatch.setattr(Pack, "piece_size", spy)
    yield
    assert cut
    assert all(cut)


CUT = [
    Case("additive", length=400, **SHAPE),
    Case("delta", length=480, borders=(0, 30, 30, 470), **SHAPE),
    Case("delta", "diagonal", length=400, **SHAPE),
    Case("bayesian", length=290, **SHAPE),
]


@pytest.mark.parametrize("log_decay", [0.0, -1.0], ids=["remembers", "forgets"])
@pytest.mark.parametrize("case", CUT + (with_wide_keys(CUT) if DEVICE == "cuda" else []), ids=str)
def test_pieces_match_the_token_loop(case, log_decay):
    inputs = make_inputs(case)
    inputs["log_decay"].fill_(log_decay)
    # Channels that are never written are never forgotten by erasing either.
    inputs["k"][..., 4:] = 0
    assert_matches_reference(case, inputs)


def test_a_write_that_overshoots_as_fast_as_it_decays_is_not_forgotten():
    """Each step multiplies one direction by (1 − 3) / 2, though the decay alone is 2⁻⁶⁴ a chunk."""
    case = Case("delta", length=400, **SHAPE | {"dtype": torch.float32})
    inputs = make_inputs(case)
    inputs["k"].zero_()[..., 0] = 1
    inputs["rate"].fill_(3.0)
    inputs["log_decay"].fill_(-0.6931471805599453)
    assert_matches_reference(case, inputs)
