import pytest
import torch

from memlayers.tasks.addressed import QUERY, flooded_targets, random_keys

CPU = torch.device("cpu")


def overlaps_and_values(batch):
    """Each query's overlap with each write, and the written values."""
    writes = int(batch["positions"][0, 0])
    assert (batch["input_ids"][:, writes:] == QUERY).all()
    assert (batch["input_ids"][:, :writes] != QUERY).all()
    addresses = batch["addresses"]
    return addresses[:, writes:] @ addresses[:, :writes].mT, batch["input_ids"][:, None, :writes]


def test_a_target_meets_its_own_writes_then_its_rivals_and_nothing_else():
    torch.manual_seed(0)
    batch = flooded_targets(5, 3, (0.7, 0.7), CPU)
    overlaps, values = overlaps_and_values(batch)
    own, rival = (values == batch[name][..., None] for name in ("answers", "rivals"))
    torch.testing.assert_close(overlaps, own + 0.7 * rival)
    assert own.sum(2).unique().tolist() == own[..., :32].sum(2).unique().tolist() == [4]
    assert rival.sum(2).unique().tolist() == [3]


def test_each_random_key_is_written_once_with_its_answer():
    torch.manual_seed(0)
    batch = random_keys(5, 40, CPU)
    overlaps, values = overlaps_and_values(batch)
    best, places = overlaps.max(2)
    assert best.flatten().tolist() == pytest.approx([1] * 200)
    assert torch.equal(places.sort().values, torch.arange(40).expand(5, -1))
    assert torch.equal(values[:, 0].gather(1, places), batch["answers"])
