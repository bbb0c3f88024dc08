"""The options of a memory layer, and the presets: named points among those options."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from memlayers.names import check_choice

RULES = ("additive", "delta", "bayesian")
DYNAMICS = ("identity", "fixed", "scalar", "diagonal", "rotation")
# Far above any published model, so that a slip in a config fails before it fills the memory.
LIMITS = {
    "hidden_size": 2**16,
    "num_heads": 1024,
    "head_dim": 4096,
    "value_dim": 4096,
    "dynamics_rank": 4096,
    "conv_size": 32,
    "num_memories": 1024,
    "top_k": 64,
}

_MIXTURE = {"num_memories": 4, "top_k": 2, "shared_memory": True}
PRESETS: dict[str, dict[str, Any]] = {
    "linear_attention": {"rule": "additive", "dynamics": "identity"},
    "retnet": {"rule": "additive", "dynamics": "fixed"},
    "mamba2": {"rule": "additive", "dynamics": "scalar", "step_weight": True, "num_key_heads": 1},
    "gla": {"rule": "additive", "dynamics": "diagonal"},
    "deltanet": {"rule": "delta", "dynamics": "identity"},
    "gated_deltanet": {"rule": "delta", "dynamics": "scalar"},
    "kda": {"rule": "delta", "dynamics": "diagonal", "dynamics_rank": 64},
    "bayesian": {"rule": "bayesian", "dynamics": "scalar"},
}
PRESETS["mom"] = PRESETS["gated_deltanet"] | _MIXTURE
PRESETS["mom_gla"] = PRESETS["gla"] | _MIXTURE
PRESETS["mom_bayesian"] = PRESETS["bayesian"] | _MIXTURE


def check_counts(config: object, *names: str, least: int = 1) -> None:
    """Refuse attributes that are not whole numbers of at least `least`."""
    for name in names:
        value = getattr(config, name)
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """Everything that fixes a memory layer's parameters and function. See docs/layers.md."""

    hidden_size: int
    num_heads: int = 4
    head_dim: int = 64
    num_key_heads: int | None = None  # heads of q and k; None gives each head its own
    expand_v: float = 1.0  # a value head has head_dim · expand_v channels
    conv_size: int = 4  # 0 leaves the short convolution out
    norm_eps: float = 1e-6

    dynamics: str = "scalar"
    dynamics_rank: int = 16  # of the projection to per-channel decays or angles

    rule: str = "delta"
    step_weight: bool = False  # additive: the decay's step size weights the write
    noise_groups: int = 1  # bayesian, as are the next three
    prior_var: float = 1.0
    carry: float = 1.0
    learned_carry: bool = False  # each head multiplies `carry` by a learned share

    num_memories: int = 1
    top_k: int = 1
    shared_memory: bool = False

    @classmethod
    def from_preset(cls, preset: str, **options: Any) -> "LayerConfig":
        check_choice("layer preset", preset, PRESETS)
        for name in options:
            check_choice("layer option", name, [field.name for field in fields(cls)])
        return cls(**PRESETS[preset] | options)

    @property
    def key_heads(self) -> int:
        return self.num_heads if self.num_key_heads is None else self.num_key_heads

    @property
    def value_dim(self) -> int:
        return round(self.head_dim * self.expand_v)

    @property
    def routed(self) -> bool:
        return self.num_memories > 1 or self.shared_memory

    @property
    def total_memories(self) -> int:
        """The routed memories and then the shared one."""
        return self.num_memories + self.shared_memory

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, RULES)
        check_choice("dynamics", self.dynamics, DYNAMICS)
        check_counts(self, "hidden_size", "num_heads", "head_dim", "dynamics_rank")
        check_counts(self, "noise_groups", "num_memories", "top_k")
        check_counts(self, "conv_size", least=0)
        if self.num_key_heads is not None:
            check_counts(self, "num_key_heads")
        for name in ("expand_v", "norm_eps", "prior_var", "carry"):
            value = getattr(self, name)
            self._require(
                name, isinstance(value, Real) and math.isfinite(value), "be a finite number"
            )
        for name in ("step_weight", "learned_carry", "shared_memory"):  # the text "no" is true
            self._require(name, getattr(self, name) in (False, True), "be true or false")
        for name, most in LIMITS.items():
            self._require(name, getattr(self, name) <= most, f"be at most {most}")
        whole_values = math.isclose(self.value_dim, self.head_dim * self.expand_v)
        has_step = self.rule == "additive" and self.dynamics in ("scalar", "rotation")
        requirements = [
            ("num_key_heads", self.num_heads % self.key_heads == 0, "divide num_heads"),
            ("expand_v", self.value_dim > 0 and whole_values, "give a whole number of channels"),
            (
                "head_dim",
                self.dynamics != "rotation" or self.head_dim % 2 == 0,
                "be even to rotate",
            ),
            ("step_weight", has_step or not self.step_weight, "go with additive, scalar decay"),
            ("noise_groups", self.value_dim % self.noise_groups == 0, "divide a value head"),
            ("prior_var", self.prior_var > 0, "be positive"),
            ("norm_eps", self.norm_eps > 0, "be positive"),
            ("carry", 0 <= self.carry <= 1, "lie in [0, 1]"),
            ("top_k", self.top_k <= self.num_memories, "be at most num_memories"),
        ]
        for requirement in requirements:
            self._require(*requirement)

    def _require(self, name: str, holds: bool, requirement: str) -> None:
        if not holds:
            raise ValueError(f"{name} must {requirement}, got {getattr(self, name)!r}.")
