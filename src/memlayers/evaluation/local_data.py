"""A task's data from local files, in place of the Hub's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask

from memlayers.training.documents import read_documents, read_records

# These tasks are classes, which learn their names only after they have loaded their data.
_CLASS_NAMES = {"FDA": "fda", "SWDE": "swde", "SQUADCompletion": "squad_completion"}
_SPLITS = ("train", "validation", "test")


class LocalData:
    """Each place is TASK=FILE, or a folder of files named TASK_SPLIT.* or TASK.*."""

    def __init__(self, places: Sequence[str]) -> None:
        self.files: dict[str, list[Path]] = {}
        self.named: dict[str, Path] = {}
        self.used: dict[str, Path] = {}
        for place in places:
            task, _, file = place.partition("=")
            if Path(place).is_dir():
                found = defaultdict(list)
                for path in filter(Path.is_file, sorted(Path(place).iterdir())):
                    found[path.name.split(".")[0].lower()].append(path)
                self.files |= found
            elif file and Path(file).expanduser().is_file():
                self.named[task] = Path(file).expanduser()
            else:
                raise FileNotFoundError(f"{place}: neither a folder, nor TASK=FILE of a file")

    @contextmanager
    def in_place_of_the_hub(self) -> Iterator[None]:
        """The harness's own hook reaches neither tasks that are classes nor a group's members."""
        download = ConfigurableTask.download

        def load(task: Any, *args: Any, **kwargs: Any) -> None:
            if (splits := self._splits(task)) is None:
                download(task, *args, **kwargs)
            else:
                task.dataset = splits

        ConfigurableTask.download = load
        try:
            yield
        finally:
            ConfigurableTask.download = download

    def _file(self, stem: str) -> Path | None:
        paths = self.files.get(stem.lower(), [])
        if len(paths) > 1:
            raise ValueError(f"{paths[0]} and {paths[1].name} are both for {stem}; keep one")
        return paths[0] if paths else None

    def _splits(self, task: Any) -> DatasetDict | None:
        config = task.config
        name = config.task or _CLASS_NAMES.get(type(task).__name__, "")
        scored = config.test_split or config.validation_split or "validation"
        path = self.named.get(name) or self._file(f"{name}_{scored}") or self._file(name)
        if path is None:
            return None
        self.used[name], rows = path, _read_rows(path)
        # The harness opens every split, but reads the others only for few-shot examples.
        splits = dict.fromkeys([*_SPLITS, scored], rows)
        examples = config.fewshot_split or config.training_split or scored
        splits[examples] = rows
        if config.num_fewshot and examples != scored:
            if (file := self._file(f"{name}_{examples}")) is None:
                raise FileNotFoundError(f"{name} takes examples from {name}_{examples}.jsonl")
            splits[examples] = _read_rows(file)
        return DatasetDict(splits)


def _read_rows(path: Path) -> Dataset:
    if (records := read_records(path)) is None:
        pages = [""]
        for piece in read_documents([path]):
            pages[-1] += piece.text
            pages += [""] * piece.ends_document
        return Dataset.from_dict({"page": pages[:-1], "text": pages[:-1]})
    rows: list[dict[str, Any]] = []
    for place, row in records:
        if not isinstance(row, dict):
            raise ValueError(f"{place}: expected an object")
        # Some copies of HellaSwag have the context whole; the harness joins it from two parts.
        rows.append({"ctx_a": row["ctx"], "ctx_b": ""} | row if "ctx" in row else row)
        if missing := rows[0].keys() - rows[-1].keys():  # a prompt would read "None" there
            raise ValueError(f"{place}: no {min(missing)!r} field, which the first record has")
    if not rows:
        raise ValueError(f"{path}: holds no records")
    try:
        return Dataset.from_list(rows)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: a field's type differs between records ({error})") from None
