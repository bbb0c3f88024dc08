"""A run's folder: what it holds, and when a run may start, resume or replace one there."""

import json
import shutil
from pathlib import Path
from typing import Any

from memlayers.training.storage import read_record, write_record


class RunFolder:
    def __init__(self, path: Path, overwrite: bool = False, last_file: str = "result.json") -> None:
        """Refuses a folder that holds a finished run, unless `overwrite`, or anything else.

        `last_file` marks the work as finished, where more of it follows the training.
        """
        self.path, self.overwrite = path, overwrite
        self.tokens, self.checkpoints = path / "tokens", path / "checkpoints"
        self.record, self.result = path / "run.json", path / "result.json"
        self.metrics = path / "metrics.jsonl"
        if path.is_file():
            raise FileExistsError(f"{path}: is a file; a run needs a folder")
        if self.record.exists():
            if (path / last_file).exists() and not overwrite:
                raise FileExistsError(
                    f"{path}: holds a finished run; choose another folder, or pass --overwrite"
                )
        elif set(path.glob("[!.]*")) - {self.tokens}:
            raise FileExistsError(f"{path}: is not empty, and is not a run; choose another folder")

    def latest_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-*"), default=None)

    def resume_point(self, identity: dict[str, Any]) -> Path | None:
        """The checkpoint to go on from, if any. `identity` is all that decides the run's result."""
        checkpoint = self.latest_checkpoint()
        if checkpoint is None or self.overwrite:
            return None
        self.check_identity(identity)
        return checkpoint

    def check_identity(self, identity: dict[str, Any]) -> None:
        earlier = read_record(self.record, "identity")["identity"]
        for name, value in json.loads(json.dumps(dict.fromkeys(earlier) | identity)).items():
            if earlier.get(name) != value:
                raise ValueError(
                    f"{self.path}: holds an unfinished run whose {name} was {earlier.get(name)}, "
                    f"not {value}; restore that to resume, or pass --overwrite to start again"
                )

    def begin(self, identity: dict[str, Any], settings: dict[str, Any]) -> None:
        """Clears an earlier run. Its model stays until the new one is saved over it."""
        if self.checkpoints.exists():
            shutil.rmtree(self.checkpoints)
        self.result.unlink(missing_ok=True)
        self.metrics.unlink(missing_ok=True)
        self.path.mkdir(parents=True, exist_ok=True)
        write_record(self.record, {"settings": settings, "identity": identity})

    def log(self, step: int, figures: dict[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step, **figures}), file=file)

    def finish(self, result: dict[str, Any]) -> None:
        write_record(self.result, result)
        shutil.rmtree(self.checkpoints, ignore_errors=True)
