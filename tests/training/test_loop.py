import numpy as np
import pytest
import torch

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.training.batches import PackedRows
from memlayers.training.checkpoints import load_checkpoint, save_checkpoint
from memlayers.training.loop import Trainer
from memlayers.training.losses import Loss, next_token_loss
from memlayers.training.settings import TrainSettings

ROWS = PackedRows(np.random.default_rng(0).integers(0, 8, 500), end_id=0, context=12)


def make_trainer(loss=next_token_loss, **settings):
    torch.manual_seed(0)
    config = MemoryConfig.from_preset(
        "mom", "tiny", vocab_size=8, num_hidden_layers=1, balance_weight=0.1
    )
    defaults = {"steps": 3, "batch_size": 4, "log_every": 1, "precision": "float32"}
    return Trainer(MemoryForCausalLM(config), TrainSettings(**defaults | settings), loss)


@pytest.mark.parametrize(
    "settings",
    [{"micro_batch_size": 1}, {"micro_batch_size": 3}, {"activation_checkpointing": True}],
)
def test_saving_memory_changes_no_loss_or_gradient(settings):
    plain, other = make_trainer().train(ROWS), make_trainer(**settings).train(ROWS)
    for expected, got in zip(plain, other, strict=True):
        for name in ("loss", "grad_norm"):
            assert got.figures[name] == pytest.approx(expected.figures[name], rel=1e-4)


def test_bfloat16_computes_in_it_and_keeps_float32_weights():
    trainer, seen = make_trainer(precision="bfloat16", steps=1), []
    trainer.model.lm_head.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    (report,), expected = trainer.train(ROWS), next(make_trainer().train(ROWS))
    assert seen == [torch.bfloat16]
    assert {p.dtype for p in trainer.model.parameters()} == {torch.float32}
    assert report.figures["loss"] == pytest.approx(expected.figures["loss"], rel=1e-2)


def test_the_rate_warms_up_and_decays():
    trainer = make_trainer(steps=15, warmup=0.25, learning_rate=1.0, final_learning_rate=0.2)
    rates = [trainer.learning_rate(step) for step in (0, 3, 4, 9, 14)]
    assert rates == pytest.approx([0.25, 1, 1, 0.6, 0.2])


def test_reports_cover_every_step_once():
    reports = list(make_trainer(steps=7, log_every=3).train(ROWS))
    assert [(r.step, r.steps_covered) for r in reports] == [(1, 1), (3, 2), (6, 3), (7, 1)]
    assert [r.step for r in reports if r.passed(4)] == [6]


def test_validation_weighs_tokens_and_not_batches():
    trainer, rows = make_trainer(), PackedRows(ROWS.ids[:100], end_id=0, context=12)
    whole, split = (trainer.evaluate(rows.in_order(size))["loss"] for size in (16, 2))
    assert split == pytest.approx(whole, rel=1e-5)


def test_another_loss_on_generated_data_resumes_exactly(tmp_path):
    def noisy_loss(model, batch):
        logits = model(batch["input_ids"]).logits
        error = (logits - torch.randn_like(logits)).square().mean()
        return Loss(error, {"error": error}, torch.ones_like(error))

    def generated(rows):
        return {"input_ids": torch.randint(8, (len(rows), 6))}

    unbroken, resumed = make_trainer(noisy_loss), make_trainer(noisy_loss)
    for report in unbroken.train(generated):
        if report.step < 3:
            save_checkpoint(unbroken, tmp_path)
    (checkpoint,) = tmp_path.iterdir()
    load_checkpoint(resumed, checkpoint)
    assert [report.step for report in resumed.train(generated)] == [3]
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )

    next(checkpoint.glob("*.distcp")).write_bytes(b"cut")
    with pytest.raises(OSError, match="damaged or cut off"):
        load_checkpoint(resumed, checkpoint)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_step_never_waits_for_the_device():
    def watched(rows):
        # Steps 3 and 4 are watched. The last is followed by a report, which does wait.
        torch.cuda.set_sync_debug_mode("error" if rows.start // 4 in (2, 3) else "default")
        return ROWS(rows)

    try:
        reports = list(make_trainer(steps=5, log_every=10, precision="auto").train(watched))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [report.step for report in reports] == [1, 5]
