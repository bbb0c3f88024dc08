"""One language-model run, from text to a saved model: what `memlayers train` does."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memlayers import MemoryForCausalLM
from memlayers.training.checkpoints import (
    stop_on_signals,
)
from memlayers.training.driver import (
    ProgressCallback,
    describe_trainer,
    finish_run,
    prepare_rows,
    resume_or_begin,
    run_identity,
    run_to_end,
    start_accelerator,
    validation_figures,
)
from memlayers.training.folder import RunFolder
from memlayers.training.loop import Trainer
from memlayers.training.plan import model_config, planned_steps
from memlayers.training.settings import RunSettings

logger = logging.getLogger(__name__)


def train_language_model(
    settings: RunSettings,
    out: Path,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Trains, or resumes the unfinished run in `out`, and returns the run's figures."""
    data = settings.data
    if not data.train:
        raise ValueError("no training text: name some files, or set data.train")
    folder = RunFolder(out, overwrite)
    model_config(settings, data.vocab_size)  # refuses a bad model before the slow steps
    accelerator = start_accelerator(settings.train.tracker, out)
    with accelerator.main_process_first():
        corpus, train_rows, valid_rows = prepare_rows(data, settings.train.seed, folder)

    tokenizer = corpus.tokenizer
    config = model_config(
        settings,
        len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(settings.train.seed)
    with accelerator.device:  # a CPU takes a minute to draw a billion weights
        model = MemoryForCausalLM(config)
    train = replace(settings.train, steps=planned_steps(settings, len(train_rows.ids)))
    trainer = Trainer(model, train, accelerator=accelerator)

    identity = run_identity(train, corpus, train_rows, model=settings.model)
    resume_or_begin(trainer, folder, identity, asdict(settings))

    tokens_per_step = train.batch_size * data.context
    result = {
        "preset": settings.model["preset"],
        "size": settings.model["size"],
        "parameters": model.num_parameters(),
        **describe_trainer(trainer, tokens_per_step),
    }
    logger.info(
        "Training {preset} ({parameters:,} parameters) for {steps:,} steps on {device}, "
        "{backend} back end, {precision}".format_map(result)
    )
    validate = partial(validation_figures, trainer, valid_rows)
    with stop_on_signals(trainer):
        result |= run_to_end(trainer, train_rows, validate, folder, tokens_per_step, on_progress)
        finish_run(trainer, folder, partial(_save, model), tokenizer, result)
    return result


def _save(model: MemoryForCausalLM, weights: dict[str, Any], folder: Path) -> None:
    for copy in model.all_tied_weights_keys:  # gathering has untied them
        del weights[copy]
    model.save_pretrained(folder, state_dict=weights)
