"""Training from a CUDA graph is the same training."""

import numpy as np
import pytest
import torch

from memlayers import MemoryForCausalLM
from memlayers.training.batches import PackedRows
from memlayers.training.loop import Trainer
from memlayers.training.settings import TrainSettings
from model.tiny import tiny_config

IDS = np.random.default_rng(0).integers(0, 12, 4000)
ROWS = [PackedRows(IDS, end_id=0, context=context) for context in (40, 70)]


def make_trainer(cuda_graph, **settings):
    torch.manual_seed(0)
    config = tiny_config("mom", mixers=["mom_bayesian", "attention"])
    # The rate rises to the end, so one that a graph had frozen would show.
    settings = {"steps": 24, "batch_size": 4, "log_every": 4, "warmup": 1.0} | settings
    return Trainer(MemoryForCausalLM(config), TrainSettings(**settings), cuda_graph=cuda_graph)


def train(trainer):
    """The reports' figures, with a validation after each; and how far each weight moved."""
    start = torch.cat([p.detach().flatten() for p in trainer.parameters])
    figures = [
        report.figures | {"valid": trainer.evaluate([ROWS[0](range(4))])["loss"]}
        for report in trainer.train(lambda rows: ROWS[trainer.step % 2](rows))
    ]
    return figures, torch.cat([p.detach().flatten() for p in trainer.parameters]) - start


@pytest.mark.gpu
@pytest.mark.parametrize("micro_batch_size", [4, 2])
def test_captured_and_plain_training_agree(micro_batch_size):
    plain, captured = (make_trainer(on, micro_batch_size=micro_batch_size) for on in (False, True))
    (expected, expected_move), (got, move) = train(plain), train(captured)
    assert len(captured.captured.graphs) >= 2
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.3
    for ours, theirs in zip(got, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-2)
    assert (move - expected_move).norm() < 0.1 * expected_move.norm()
    assert {float(state["step"]) for state in captured.optimizer.state.values()} == {24}
    assert all(type(group["lr"]) is float for group in captured.optimizer.param_groups)


def test_a_graph_refuses_what_it_cannot_record():
    with pytest.raises(ValueError, match="activation_checkpointing"):
        make_trainer(True, activation_checkpointing=True)
