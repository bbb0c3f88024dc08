"""A retrofit's settings: those of a training run, with the method's and the report's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from memlayers.training.settings import (
    DataSettings,
    RunSettings,
    TrainSettings,
    check_minimums,
    read_tables,
)

RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    teacher: str | None = None
    layers: list[int] = field(default_factory=list)  # default: every sixth
    start: Literal["auto", "exact", "paper"] = "auto"  # auto: exact, where the layers allow it
    next_token: float | None = None  # its share of the loss; default: by the start
    phase_a: float = 0.25  # the paper's start: the share of the steps that match layers alone
    ramp: float = 0.3  # the exact start: the share of the steps in which the carry rises
    controls: Literal["both", "matched", "next-token", "none"] = "both"

    def __post_init__(self) -> None:
        for name in ("next_token", "phase_a", "ramp"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise ValueError(f"retrofit.{name} must be between 0 and 1, got {value}")


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """The sizes' defaults depend on the device."""

    enabled: bool = True
    text: list[str] = field(default_factory=list)  # long documents; default: the validation text
    lengths: list[int] = field(default_factory=list)
    samples: int | None = None  # of each needle task at each length
    tokens: int | None = None  # of each text, for perplexity

    def __post_init__(self) -> None:
        check_minimums("report", self, samples=1, tokens=2)


@dataclass(frozen=True)
class RetrofitSettings(RunSettings):
    """`model` has the new layers' preset, and any of their options."""

    retrofit: MethodSettings
    report: ReportSettings


def load_settings(config: str | None = None, overrides: Mapping[str, Any] = {}) -> RetrofitSettings:
    """Settings from a TOML file or a recipe's name, then from overrides such as "train.steps"."""
    defaults = {
        "retrofit": MethodSettings(),
        "model": {"preset": None},
        "data": DataSettings(),
        # The paper's rate. Weight decay would only pull the teacher's weights away.
        "train": TrainSettings(learning_rate=5e-4, weight_decay=0.0),
        "report": ReportSettings(),
    }
    return RetrofitSettings(**read_tables(defaults, config, overrides, RECIPES))
