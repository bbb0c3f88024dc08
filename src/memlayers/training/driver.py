"""What every kind of run does around the loop: rows, resuming, logs, checkpoints and the end."""

import logging
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerFast

from memlayers import ops
from memlayers.files import writing_folder
from memlayers.resources import explaining_lack_of_memory
from memlayers.training.batches import PackedRows
from memlayers.training.checkpoints import (
    load_checkpoint,
    save_checkpoint,
    whole_weights,
)
from memlayers.training.documents import find_sources
from memlayers.training.folder import RunFolder
from memlayers.training.loop import BatchSource, Trainer
from memlayers.training.losses import LossFunction
from memlayers.training.parallel import make_accelerator
from memlayers.training.plan import training_tokens
from memlayers.training.settings import DataSettings, TrainSettings
from memlayers.training.tokens import Corpus, prepare_corpus, token_folder

logger = logging.getLogger(__name__)

# Called at each report with the step, the last step, and the figures.
ProgressCallback = Callable[[int, int, dict[str, float]], None]
_LESS_MEMORY = "set a smaller train.micro_batch_size, or train.activation_checkpointing=true"
# These change how the work is done and not what is learned, so a resumed run may change them.
_FREE_SETTINGS = {
    *("micro_batch_size", "parallelism", "activation_checkpointing", "compile", "precision"),
    *("log_every", "valid_every", "save_every", "tracker", "epochs", "backend"),
}


def resume_or_begin(
    trainer: Trainer, folder: RunFolder, identity: dict[str, Any], settings: dict[str, Any]
) -> None:
    accelerator = trainer.accelerator
    checkpoint = folder.resume_point(identity)
    if checkpoint:
        load_checkpoint(trainer, checkpoint)
        logger.info("Resuming after step %d", trainer.step)
    elif accelerator.is_main_process:
        folder.begin(identity, settings)
    accelerator.wait_for_everyone()
    _warn_of_a_full_disk(trainer, folder.path)
    accelerator.init_trackers("memlayers", {key: str(value) for key, value in identity.items()})


def finish_run(
    trainer: Trainer,
    folder: RunFolder,
    save: Callable[[dict[str, Any], Path], None],
    tokenizer: PreTrainedTokenizerFast,
    result: dict[str, Any],
) -> None:
    """`save` writes a model from the whole weights. An earlier one stays until that is done."""
    accelerator, weights = trainer.accelerator, whole_weights(trainer)
    if accelerator.is_main_process:
        with writing_folder(folder.path, "config.json") as staged:
            save(weights, staged)
            tokenizer.save_pretrained(staged)
        folder.finish(result)
    accelerator.wait_for_everyone()
    for tracker in accelerator.trackers:
        tracker.finish()


def describe_trainer(trainer: Trainer, tokens_per_step: int) -> dict[str, Any]:
    config = trainer.model.config
    unsharded = "ddp" if trainer.accelerator.use_distributed else "none"
    return {
        "steps": trainer.steps,
        "tokens": trainer.steps * tokens_per_step,
        "device": _device_name(trainer.device),
        "processes": trainer.accelerator.num_processes,
        "parallelism": "fsdp" if isinstance(trainer.module, FSDPModule) else unsharded,
        "backend": ops.resolve_backend(
            config.backend, trainer.device, trainer.dtype, config.head_dim
        ),
        "precision": str(trainer.dtype).removeprefix("torch."),
    }


def validation_figures(
    trainer: Trainer, rows: PackedRows, loss_function: LossFunction | None = None
) -> dict[str, float]:
    rank = (trainer.accelerator.process_index, trainer.accelerator.num_processes)
    batches = rows.in_order(len(trainer.micro_batches[0]), *rank)
    loss = trainer.evaluate(batches, loss_function)["loss"]
    return {"valid_loss": loss, "valid_perplexity": torch.tensor(loss).double().exp().item()}


@explaining_lack_of_memory(_LESS_MEMORY)
def run_to_end(
    trainer: Trainer,
    batches: BatchSource,
    validate: Callable[[], dict[str, float]],
    folder: RunFolder,
    tokens_per_step: int,
    on_progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Drives any trainer with logging, validation and checkpoints. Returns the last figures."""
    settings, accelerator = trainer.settings, trainer.accelerator

    def record(figures: dict[str, float]) -> dict[str, float]:
        accelerator.log(figures, step=trainer.step)
        if accelerator.is_main_process:
            folder.log(trainer.step, figures)
            if on_progress:
                on_progress(trainer.step, trainer.steps, figures)
        return figures

    speeds, loss = [], None
    try:
        for report in trainer.train(batches):
            speeds.append(report.steps_covered * tokens_per_step / report.seconds)
            loss = record({**report.figures, "tokens_per_second": speeds[-1]})["loss"]
            if report.step == trainer.steps:
                break
            if report.stop_requested or report.passed(settings.save_every):
                save_checkpoint(trainer, folder.checkpoints)
            if report.stop_requested:
                raise InterruptedError(
                    f"stopped and saved after step {report.step}; the same command resumes"
                )
            if report.passed(settings.valid_every):
                record(validate())
        figures = record(validate())
    except FloatingPointError as error:
        checkpoint = folder.latest_checkpoint()
        kept = f"the last good checkpoint is {checkpoint}" if checkpoint else "nothing was saved"
        raise FloatingPointError(f"{error}; {kept}. Try a lower train.learning_rate") from None
    return {
        "train_loss": loss,
        **figures,
        # The first report covers compilation. The median also leaves out any that comes later.
        "tokens_per_second": statistics.median(speeds[1:] or speeds),
        "peak_memory_gib": _peak_memory_gib(trainer.device),
    }


def start_accelerator(tracker: str, out: Path) -> Accelerator:
    if tracker == "none":
        return make_accelerator()
    accelerator = make_accelerator(log_with=tracker, project_dir=out / "logs")
    if not accelerator.log_with:  # accelerate drops a missing tracker without a word
        raise ModuleNotFoundError(f"train.tracker needs {tracker}: run pip install {tracker}")
    return accelerator


def prepare_rows(
    data: DataSettings,
    seed: int,
    folder: RunFolder,
    tokenizer: PreTrainedTokenizerFast | None = None,
) -> tuple[Corpus, PackedRows, PackedRows]:
    """The training corpus, its rows, and the rows to validate on."""
    if data.valid and not token_folder(data.valid):
        find_sources(data.valid)  # a mistyped name should not cost a pass over the training text
    corpus = prepare_corpus(data.train, folder.tokens / "train", data, tokenizer)
    length = training_tokens(data, len(corpus.ids))
    if length < data.context:
        raise ValueError(
            f"the text gives {len(corpus.ids):,} tokens, and after validation's share {length:,} "
            f"to train on, fewer than one context of {data.context:,}; add text, or lower --context"
        )
    valid = corpus.ids[length:]
    if data.valid:
        valid = prepare_corpus(data.valid, folder.tokens / "valid", data, corpus.tokenizer).ids
    rows = partial(PackedRows, end_id=corpus.tokenizer.eos_token_id, context=data.context)
    return corpus, rows(corpus.ids[:length], seed=seed), rows(valid)


def run_identity(
    train: TrainSettings, corpus: Corpus, rows: PackedRows, **tables: dict[str, Any]
) -> dict[str, Any]:
    """All that decides a run's result. `tables` has the settings of other tables."""
    return {
        "training text": f"{len(rows.ids)} tokens with digest {corpus.sha256[:16]}",
        "data.context": rows.context,
    } | {
        f"{name}.{key}": value
        for name, table in (tables | {"train": asdict(train)}).items()
        for key, value in table.items()
        if key not in _FREE_SETTINGS
    }


def _warn_of_a_full_disk(trainer: Trainer, folder: Path) -> None:
    """Only a warning, since room may be made in time, and some file systems misreport it."""
    model = sum(weight.nbytes for weight in trainer.model.parameters())
    checkpoint = 3 * sum(weight.nbytes for weight in trainer.parameters)  # with Adam's moments
    saves = (trainer.steps - trainer.step - 1) // trainer.settings.save_every
    needed = max(model + checkpoint * (saves > 0), checkpoint * min(saves, 2))
    if (free := shutil.disk_usage(folder).free) < needed:
        message = "The disk has %.2f GiB free, and this run will need %.2f GiB; make room now"
        logger.warning(message, free / 2**30, needed / 2**30)


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _peak_memory_gib(device: torch.device) -> float | None:
    """The most that tensors held on a GPU, or that the process held on a Linux CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if device.type == "cpu" and sys.platform == "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None
