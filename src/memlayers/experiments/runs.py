"""What an experiment is asked for, the runs that it plans, and models of matched sizes."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.layers.recurrence import UNTUNED_WRITE_BIAS
from memlayers.training.plan import model_sizes

if TYPE_CHECKING:
    from memlayers.experiments.texts import Texts

# A run's settings, as JSON. They are its identity in a sweep, so they hold all that it depends on.
# "label" names its row or curve, and "part" its table. "model" has the arguments of
# `MemoryConfig.from_preset`, and "train" those of `TrainSettings`. A run that is "alone" has the
# device to itself.
Run = dict[str, Any]
Figures = dict[str, Any]  # numbers, and curves as {"x": y}

MAIN_PRESETS = ("bayesian", "gated_deltanet", "mamba2", "mom", "mom_bayesian")


class Result(NamedTuple):
    run: Run
    figures: Figures


# Yields the runs of one stage at a time, and is sent their results.
Plan = Generator[list[Run], list[Result], None]


@dataclass
class Request:
    scale: str = "quick"
    presets: Sequence[str] = ()  # in place of the experiment's own
    seeds: int | None = None  # likewise
    max_steps: int | None = None
    texts: "Texts | None" = None
    cuda_graph: bool = True

    def __post_init__(self) -> None:
        for preset in self.presets:
            MemoryConfig.from_preset(preset)  # refuses a mistyped one before any run

    def repeat(self, runs: Sequence[Run], seeds: int) -> list[Run]:
        """All runs with one seed, then with the next, so a sweep cut short still compares them."""
        limit = self.max_steps or float("inf")
        return [
            run | {"train": run["train"] | {"steps": min(run["train"]["steps"], limit), "seed": n}}
            for n in range(self.seeds or seeds)
            for run in runs
        ]


def set_starts(model: torch.nn.Module, run: Run) -> None:
    """A run's "starts" gives parameters, by their last name, other starting values.

    Otherwise the filter starts untuned, since the layers that it is compared with do.
    """
    starts = {"write_bias": UNTUNED_WRITE_BIAS} | run.get("starts", {})
    for name, weight in model.named_parameters():
        if (start := starts.get(name.rpartition(".")[2])) is not None:
            torch.nn.init.constant_(weight, start)


def sizes_of(model: dict[str, Any]) -> dict[str, int]:
    with torch.device("meta"):
        return model_sizes(MemoryForCausalLM(MemoryConfig.from_preset(**model)))


def with_state_of(reference: dict[str, Any], preset: str) -> dict[str, Any]:
    """`reference` as another preset, whose heads are resized to hold as many numbers.

    Keys take the largest power of two that leaves the values as wide, and the values the rest.
    """
    model = reference | {"preset": preset}
    one, two = (sizes_of(model | {"head_dim": 2, "expand_v": n})["state_size"] for n in (1, 2))
    if not one:  # attention has no fixed state
        return model
    means, covariances = (two - one) // 4, (2 * one - two) // 4
    target = sizes_of(reference)["state_size"]
    keys = 2 ** int((target / (means + covariances)) ** 0.5).bit_length() // 2
    step = MemoryConfig.from_preset(**reference).head_dim // 8
    values = round((target / keys - covariances * keys) / means / step) * step
    return model | {"head_dim": keys, "expand_v": values / keys}


def with_active_parameters_of(reference: dict[str, Any], preset: str) -> dict[str, Any]:
    """`reference` as another preset, whose MLPs are resized so that a token uses as many."""
    model, config = reference | {"preset": preset}, MemoryConfig.from_preset(**reference)
    excess = sizes_of(model)["active_parameters"] - sizes_of(reference)["active_parameters"]
    channels = excess / (3 * config.hidden_size * config.num_hidden_layers)
    return model | {"intermediate_size": config.intermediate_size - 16 * round(channels / 16)}
