"""Saves and restores a trainer. A checkpoint is whole or absent, and fits any process count."""

import pickle
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from memlayers.files import publish, staging_path
from memlayers.training.loop import Trainer
from memlayers.training.storage import read_record, write_record

RECORD = "checkpoint.json"


def save_checkpoint(trainer: Trainer, folder: Path) -> None:
    """Adds a checkpoint to `folder`, and only then removes the earlier ones."""
    path = folder / f"step-{trainer.step:09d}"
    try:
        _transfer(dcp.save, _trained_state(trainer), staging_path(path))
    except OSError as error:
        shutil.rmtree(staging_path(path), ignore_errors=True)
        raise OSError(f"{path}: could not be written; is the disk full? ({error})") from error
    if trainer.accelerator.is_main_process:
        write_record(staging_path(path) / RECORD, {"step": trainer.step})
        publish(path)
        for earlier in set(folder.iterdir()) - {path}:
            shutil.rmtree(earlier, ignore_errors=True)
    trainer.accelerator.wait_for_everyone()


def load_checkpoint(trainer: Trainer, path: Path) -> None:
    trainer.step = read_record(path / RECORD, "step")["step"]
    state = _trained_state(trainer)
    try:
        dcp.FileSystemReader(path).read_metadata()  # `load` would hide why this fails
        _transfer(dcp.load, state, path)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(
            f"{path}: damaged or cut off; restore it, or pass --overwrite to start again ({error})"
        ) from error
    set_state_dict(
        trainer.model,
        trainer.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(strict=False),
    )


def whole_weights(trainer: Trainer) -> dict[str, Any]:
    """Gathered from all processes, which must all call this, onto the first one's CPU."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return get_model_state_dict(trainer.model, options=options)


@contextmanager
def stop_on_signals(trainer: Trainer) -> Iterator[None]:
    """Turns Ctrl-C and SIGTERM into a request to stop. A second Ctrl-C stops at once."""

    def request_stop(number: int, _frame: object) -> None:
        if trainer.stop_requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        trainer.stop_requested = True

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _trained_state(trainer: Trainer) -> dict[str, Any]:
    """Frozen weights are left out, since a resumed run has them already."""
    weights, moments = get_state_dict(trainer.model, trainer.optimizer)
    for name, weight in trainer.model.named_parameters(remove_duplicate=False):
        if not weight.requires_grad:
            del weights[name]
    return {"model": weights, "optimizer": moments}


def _transfer(action: Callable[..., object], state: dict[str, Any], path: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            action(state, checkpoint_id=path)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt | MemoryError | torch.OutOfMemoryError):
            raise cause from None
        raise OSError(str(cause)) from error
