"""A run's settings: their defaults, and reading them from TOML and the command line."""

import math
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from memlayers.files import read_config_text
from memlayers.names import unknown_name

RECIPES = Path(__file__).parent / "recipes"
LARGEST_BPE = 1 << 24


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    train: list[str] = field(default_factory=list)
    valid: list[str] = field(default_factory=list)  # default: the end of the training text
    text_field: str = "text"
    tokenizer: str | None = None  # default: learn a BPE of `vocab_size`
    vocab_size: int = 8192
    context: int = 2048
    max_tokens: int | None = None  # where to stop reading

    def __post_init__(self) -> None:
        # 257 is every byte, and the end-of-text token.
        check_minimums("data", self, vocab_size=257, context=2, max_tokens=1)
        if self.vocab_size > LARGEST_BPE:  # the tokenizers library would abort the process
            raise ValueError(f"data.vocab_size must be at most {LARGEST_BPE:,}")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    steps: int | None = None  # default: as many as `epochs` need
    epochs: float = 1.0
    batch_size: int = 8  # rows a step, over all processes
    micro_batch_size: int | None = None  # the most rows that one process runs at once
    learning_rate: float | None = None  # default: 1 / width, and at most 3e-3
    warmup: float = 0.05  # as a share of the steps
    final_learning_rate: float = 0.1  # as a share of the peak
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    max_grad_norm: float = 1.0
    seed: int = 0
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    compile: bool = False
    log_every: int = 10
    valid_every: int = 1000
    save_every: int = 1000
    tracker: Literal["none", "tensorboard", "wandb"] = "none"

    def __post_init__(self) -> None:
        check_minimums("train", self, steps=1, batch_size=1, micro_batch_size=1)
        check_minimums("train", self, log_every=1, valid_every=1, save_every=1)
        for name in ("epochs", "learning_rate", "max_grad_norm"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"train.{name} must be a positive number, got {value}")
        limits = {"weight_decay": math.inf, "seed": 2**64, "beta1": 1, "beta2": 1}
        for name, limit in limits.items():
            if not 0 <= (value := getattr(self, name)) < limit:
                raise ValueError(f"train.{name} must be at least 0 and below {limit}, got {value}")
        for name in ("warmup", "final_learning_rate"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise ValueError(f"train.{name} must be between 0 and 1, got {value}")


@dataclass(frozen=True)
class RunSettings:
    model: dict[str, Any]  # a preset, a size, and any overrides of `MemoryConfig`
    data: DataSettings
    train: TrainSettings


def recipe_names(recipes: Path = RECIPES) -> list[str]:
    return sorted(path.stem for path in recipes.glob("*.toml"))


def load_settings(config: str | None = None, overrides: Mapping[str, Any] = {}) -> RunSettings:
    """Settings from a TOML file or a recipe's name, then from overrides such as "train.steps"."""
    model = {"preset": "bayesian", "size": "small"}
    defaults = {"model": model, "data": DataSettings(), "train": TrainSettings()}
    return RunSettings(**read_tables(defaults, config, overrides))


def read_tables(
    defaults: Mapping[str, Any],
    config: str | None,
    overrides: Mapping[str, Any],
    recipes: Path = RECIPES,
) -> dict[str, Any]:
    """`defaults` with these changes. A table is a dataclass, or a dict that its user checks."""
    free = {table: keys for table, keys in defaults.items() if isinstance(keys, dict)}
    kinds = {
        f"{table}.{setting.name}": setting.type
        for table in defaults
        for setting in (() if table in free else fields(defaults[table]))
    }
    known = [*kinds, *(f"{table}.{key}" for table, keys in free.items() for key in keys)]
    tables: dict[str, dict[str, Any]] = {table: {} for table in defaults}
    for layer in (_read_config(config, recipes) if config else {}, overrides):
        if "train.epochs" in layer:
            if "train.steps" in layer:
                raise ValueError("give either steps or epochs, not both")
            tables["train"].pop("steps", None)
        for name, value in layer.items():
            table, _, key = name.partition(".")
            if table not in free or not key:
                if name not in kinds:
                    raise unknown_name("setting", name, known)
                value = _checked(name, value, kinds[name])
            tables[table][key] = value
    return {
        table: free[table] | changes if table in free else replace(defaults[table], **changes)
        for table, changes in tables.items()
    }


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Reads "table.key=value" strings. Values are TOML, and plain text needs no quotes."""
    overrides = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ValueError(f"expected a setting such as train.steps=100, got {assignment!r}")
        try:
            overrides[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            overrides[name] = text
    return overrides


def _read_config(config: str, recipes: Path) -> dict[str, Any]:
    path = recipes / f"{config}.toml" if config in recipe_names(recipes) else Path(config)
    if not path.is_file():
        raise unknown_name("file or recipe", config, recipe_names(recipes))
    text = read_config_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = ". Put a path with backslashes in 'single quotes'" if "\\" in text else ""
        raise ValueError(f"{path}: not TOML: {error}{hint}") from None
    if not document:
        raise ValueError(f"{path}: holds no settings")
    settings: dict[str, Any] = {}
    for table, entries in document.items():
        if isinstance(entries, dict):
            settings |= {f"{table}.{key}": value for key, value in entries.items()}
        else:
            settings[table] = entries
    return settings


def _checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as the kind that its setting declares."""
    if get_origin(kind) is UnionType:
        (kind,) = set(get_args(kind)) - {NoneType}
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}, got {value!r}")
        return value
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [value]
        return [_checked(name, item, *get_args(kind)) for item in items]
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if type(value) is kind or (kind in (int, float) and is_whole):
        return kind(value)
    needed = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[kind]
    raise ValueError(f"{name} must be {needed}, got {value!r}")


def check_minimums(table: str, settings: object, **minimums: int) -> None:
    for name, minimum in minimums.items():
        if (value := getattr(settings, name)) is not None and not value >= minimum:
            raise ValueError(f"{table}.{name} must be at least {minimum}, got {value}")
