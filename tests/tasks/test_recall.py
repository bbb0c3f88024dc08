import pytest
import torch
import torch.nn.functional as F

from memlayers.tasks.recall import RecallTask, accuracy, roc_area


def test_each_stored_key_is_asked_once_and_only_answers_are_labelled():
    batch = RecallTask(pairs=5, symbols=9).sample(20, torch.Generator().manual_seed(0))
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        stored = dict(zip(ids[:10:2], ids[1:10:2], strict=True))
        assert sorted(ids[10::2]) == sorted(stored)
        assert max(stored) < 9 <= min(stored.values())
        assert labels == [-100] * 10 + [x for key in ids[10::2] for x in (-100, stored[key])]
    assert not torch.equal(batch["input_ids"][:, :10], batch["input_ids"][:, 10:])


def test_accuracy_scores_the_position_before_each_label():
    logits = F.one_hot(torch.tensor([[3, 0, 1, 2]])).float()
    assert accuracy(logits, torch.tensor([[-100, 3, -100, 2]])) == 0.5


def test_more_pairs_than_keys_are_refused():
    with pytest.raises(ValueError, match="between 1 and 4"):
        RecallTask(pairs=5, symbols=4)


def test_the_roc_area_counts_ordered_pairs_and_half_the_ties():
    scores, wrong = torch.tensor([1.0, 2, 2, 3, 0]), torch.tensor([0, 0, 1, 1, 1]).bool()
    assert roc_area(scores, wrong) == (1.5 + 2 + 0) / 6
    assert roc_area(scores, torch.zeros(5).bool()) is None
