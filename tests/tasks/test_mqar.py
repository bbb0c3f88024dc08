import pytest
import torch

from memlayers.tasks.mqar import Mqar

CPU = torch.device("cpu")


@pytest.mark.parametrize("task", [Mqar(32, 8), Mqar(40, 12, writes=3), Mqar(24, 4, block=True)])
def test_each_key_is_asked_once_and_its_last_value_is_due(task):
    torch.manual_seed(0)
    batch, n = task.sample(30, 40, CPU), task.pairs
    for ids, positions, answers in zip(*(x.tolist() for x in batch.values()), strict=True):
        keys, values = (
            (ids[:n], ids[n : 2 * n]) if task.block else (ids[: 2 * n : 2], ids[1::2][:n])
        )
        assert len(ids) == task.length
        assert max(keys) < 20 <= min(values)
        assert {keys.count(key) for key in keys} == {task.writes}
        assert min(positions) >= 2 * n
        assert len(answers) == n // task.writes
        asked = dict(zip((ids[place] for place in positions), answers, strict=True))
        assert asked == dict(zip(keys, values, strict=True))


def test_queries_fall_off_with_distance_by_zoologys_power():
    torch.manual_seed(0)
    places = (Mqar(18, 1).sample(20_000, 8, CPU)["positions"].flatten() - 2) // 2
    weights = torch.arange(1, 9) ** -0.99
    torch.testing.assert_close(
        places.bincount() / 20_000, weights / weights.sum(), rtol=0, atol=0.01
    )


@pytest.mark.parametrize("task", [Mqar(15, 4), Mqar(64, 9), Mqar(64, 4, writes=3)])
def test_a_task_that_cannot_be_laid_out_is_refused(task):
    with pytest.raises(ValueError, match="does not fit"):
        task.sample(1, 16, CPU)
