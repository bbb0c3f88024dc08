"""From a token's projections to the arguments of an op: the dynamics and the write rule."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.config import LayerConfig
from memlayers.layers.linear import Linear, widen
from memlayers.ops.types import state_dtype

STEP_RANGE = (1e-3, 1e-1)  # of the decay's step size at the start
RATE_RANGE = (1e-2, 16.0)  # of its rate
MIN_PROCESS_VAR = 1e-4
# These give ℓ² ≈ 0.05 and r² ≈ 20. Unvisited directions pile up process noise, so with r² near ℓ²
# almost every write would start as a full overwrite.
NOISE_BIAS, WRITE_BIAS = -3.0, -6.0
UNTUNED_WRITE_BIAS = -3.8  # r² ≈ 2, from which the `tuning` experiment found the value above
MAX_WRITE_LOGIT = 30.0  # keeps r² positive and finite; the write is all or nothing long before
CONTROL_LIMITS = MIN_PROCESS_VAR, MAX_WRITE_LOGIT
# A learned carry's logit is stored divided by this, so that a short run can move it far.
CARRY_SCALE, CARRY_LOGIT = 16.0, 4.0


class Dynamics(nn.Module):
    """A of M̄ = A M. A learned decay is exp(−rate · step), where the step depends on the token."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.kind, self.heads = config.dynamics, config.num_heads
        self.widths: dict[str, int] = {}  # of the projections that it reads
        channels, rank = config.num_heads * config.head_dim, config.dynamics_rank
        if self.kind in ("identity", "fixed"):
            return
        per_channel = self.kind == "diagonal"
        self.widths["decay"] = rank if per_channel else self.heads
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.dt_bias = nn.Parameter(torch.empty(channels if per_channel else self.heads))
        if per_channel:
            self.decay_proj = Linear(rank, channels)
        if self.kind == "rotation":
            self.widths["angle"] = rank
            self.angle_proj = Linear(rank, channels // 2)
            self.angle_bias = nn.Parameter(torch.empty(channels // 2))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if not self.widths:
            return
        self.A_log.copy_(torch.empty_like(widen(self.A_log)).uniform_(*RATE_RANGE).log())
        step = torch.empty_like(widen(self.dt_bias)).uniform_(*map(math.log, STEP_RANGE)).exp()
        self.dt_bias.copy_(step.expm1().log())  # the inverse of softplus
        if self.kind == "rotation":
            pairs = self.angle_bias.shape[0] // self.heads
            self.angle_bias.copy_(rotary_frequencies(pairs, 1e4, step).repeat(self.heads))

    def forward(self, parts: dict[str, Tensor], v: Tensor) -> tuple[dict[str, Tensor], Any]:
        """The op's `log_decay` and `angle`, and the step size if there is one."""
        if self.kind == "identity":
            return {}, None
        if self.kind == "fixed":  # RetNet's: 1 − 2⁻⁵, 1 − 2⁻⁶, ...
            head = torch.arange(self.heads, device=v.device, dtype=state_dtype(v.dtype))
            return {"log_decay": torch.log1p(-torch.exp2(-5 - head)).expand(v.shape[:3])}, None

        rate = widen(self.A_log).exp()
        if self.kind == "diagonal":
            step = F.softplus(widen(self.decay_proj(parts["decay"])) + self.dt_bias)
            return {"log_decay": -rate[:, None] * step.unflatten(-1, (self.heads, -1))}, None
        step = F.softplus(widen(parts["decay"]) + self.dt_bias)
        dynamics = {"log_decay": -rate * step}
        if self.kind == "rotation":
            angle = widen(self.angle_proj(parts["angle"])) + self.angle_bias
            dynamics["angle"] = angle.unflatten(-1, (self.heads, -1))
        return dynamics, step


def rotary_frequencies(pairs: int, base: float, like: Tensor) -> Tensor:
    """Radians a token for each pair of channels, from 1 down toward 1 / base."""
    return base ** -(torch.arange(pairs, device=like.device, dtype=like.dtype) / pairs)


class WriteRule(nn.Module):
    """w and e of M = M̄ + w eᵀ."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = config
        self.widths: dict[str, int] = {}  # of the projections that it reads
        if config.rule == "delta":
            self.widths = {"write": config.num_heads}
        if config.rule == "bayesian":
            self.widths = {"write": config.num_heads * config.noise_groups}
            self.widths["noise"] = config.num_heads
            self.write_bias = nn.Parameter(torch.empty(self.widths["write"]))
            self.noise_bias = nn.Parameter(torch.empty(self.widths["noise"]))
            if config.learned_carry:
                self.carry_logit = nn.Parameter(torch.empty(config.num_heads))
        # A schedule may set this to a tensor. None is a carry of 1, which the ops run faster.
        self.log_carry: Tensor | float | None = None
        if config.carry < 1:
            self.log_carry = math.log(config.carry) if config.carry else -math.inf
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.config.rule == "bayesian":
            nn.init.constant_(self.write_bias, WRITE_BIAS)
            nn.init.constant_(self.noise_bias, NOISE_BIAS)
            if self.config.learned_carry:
                nn.init.constant_(self.carry_logit, CARRY_LOGIT / CARRY_SCALE)

    def whole_log_carry(self) -> Tensor | float | None:
        """log κ: the fixed or scheduled part, and each head's learned one."""
        if not self.config.learned_carry:
            return self.log_carry
        learned = F.logsigmoid(CARRY_SCALE * widen(self.carry_logit))
        return learned if self.log_carry is None else learned + self.log_carry

    def forward(self, parts: dict[str, Tensor], step: Any) -> list[Tensor]:
        """The step size, the delta rule's rate, or ℓ² and r²."""
        config = self.config
        if config.rule == "additive":
            return [step]
        write = widen(parts["write"])
        if config.rule == "delta":
            return [write.sigmoid()]

        # With unit keys and no carry, r² = ℓ² exp(−b) is the delta rule at the rate sigmoid(b).
        process_var = MIN_PROCESS_VAR + F.softplus(widen(parts["noise"]) + self.noise_bias)
        write = (write + self.write_bias).clamp(-MAX_WRITE_LOGIT, MAX_WRITE_LOGIT)
        obs_var = process_var[..., None] * (-write).exp().unflatten(-1, (config.num_heads, -1))
        return [process_var, obs_var]


def op_controls(
    dynamics: Dynamics, rule: WriteRule, projected: Tensor, v: Tensor, fused: bool
) -> dict[str, Any]:
    """The op's arguments, from rows that start with both modules' projections. v is the op's."""
    config = rule.config
    arguments: dict[str, Any]
    if fused and dynamics.kind == "scalar" and config.noise_groups == 1:
        from memlayers.ops.kernels.controls import Controls

        parameters = [dynamics.A_log, dynamics.dt_bias]
        if config.rule == "bayesian":
            parameters += [rule.write_bias, rule.noise_bias]
        settings = config.rule, list(CONTROL_LIMITS), list(v.shape[:3])
        log_decay, *numbers = Controls.apply(projected, *settings, *parameters)
        arguments = {"log_decay": log_decay}
    else:
        widths = dynamics.widths | rule.widths
        used = projected[:, : sum(widths.values())].unflatten(0, v.shape[:2])
        parts = (
            dict(zip(widths, used.split(list(widths.values()), -1), strict=True)) if widths else {}
        )
        arguments, step = dynamics(parts, v)
        numbers = rule(parts, step)

    if config.rule == "bayesian":
        arguments["process_var"], arguments["obs_var"] = numbers
        arguments["log_carry"] = rule.whole_log_carry()
    elif config.rule == "delta" or config.step_weight:
        arguments["rate" if config.rule == "delta" else "weight"] = numbers[0]
    return arguments
