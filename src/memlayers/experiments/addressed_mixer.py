"""Mixers whose queries and keys come from the task, and the models that enter such tasks."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers import ops
from memlayers.experiments.runs import MAIN_PRESETS, Request, Run
from memlayers.layers import PRESETS, LayerConfig, LayerOutput
from memlayers.layers.linear import Linear, Parts
from memlayers.layers.recurrence import Dynamics, WriteRule, op_controls
from memlayers.layers.routing import Router
from memlayers.tasks.addressed import ADDRESS_DIM, VOCAB_SIZE
from memlayers.tasks.collision import NOISE_VAR, PRIOR_VAR

_MODEL = {"size": "tiny", "num_heads": 4, "head_dim": ADDRESS_DIM, "intermediate_size": 128}
_PASSING_OF_TIME = ("log_decay", "angle", "process_var", "log_carry")


def addressed_runs(request: Request, **settings: Any) -> list[Run]:
    """The paper's four layers, and then the other main presets."""
    presets = request.presets or (MAIN_PRESETS[0], "linear_attention", *MAIN_PRESETS[1:])
    runs = [_entry(preset, preset) for preset in presets]
    if not request.presets:
        # Resetting P to λI gives the delta rule at the rate λ / (r² + λ). Both start at λ = r².
        reset = [
            _entry("reset, λ fixed", "deltanet", rate=0.5),
            _entry("reset, λ learned", "deltanet"),
        ]
        runs[1:1] = reset
    return [run | settings for run in runs]


def _entry(label: str, preset: str, **fixed: float) -> Run:
    model = {"preset": preset, "vocab_size": VOCAB_SIZE, **_MODEL}
    layer = PRESETS.get(preset, {})
    if layer.get("rule") == "bayesian":  # the paper's filter, in which only ℓ² is learned
        model |= {"dynamics": "identity", "prior_var": PRIOR_VAR}
        fixed["obs_var"] = NOISE_VAR
    if "num_memories" in layer:  # heads share their address, so one wide one is a cheaper four
        model |= {"num_heads": 1, "expand_v": 4}
    return {"label": label, "model": model, "fixed": fixed}


class AddressedMemory(nn.Module):
    """A memory layer's recurrence and routing, with only values and controls projected.

    `fixed` holds arguments of the op that are not learned. Memories run as further rows of the
    batch, in which the tokens that go elsewhere neither write nor pass time.
    """

    def __init__(self, config: LayerConfig, fixed: dict[str, float]) -> None:
        super().__init__()
        self.config, self.fixed = config, fixed
        self.dynamics, self.rule = Dynamics(config), WriteRule(config)
        self.values = config.num_heads * config.value_dim
        self.parts = Parts({"v": self.values} | self.dynamics.widths | self.rule.widths)
        self.in_proj = Linear(config.hidden_size, config.total_memories * self.parts.total)
        self.out_proj = Linear(self.values, config.hidden_size)
        if config.routed:  # a token alone says nothing of its key, so the router sees both
            self.router = Router(replace(config, hidden_size=config.hidden_size + ADDRESS_DIM))

    def forward(self, x: Tensor, q: Tensor, k: Tensor) -> LayerOutput:
        config, memories = self.config, self.config.total_memories
        projected = self.in_proj(x).unflatten(2, (memories, -1)).movedim(2, 0).flatten(0, 1)
        v, controls = projected.split([self.values, self.parts.total - self.values], 2)
        v = v.unflatten(2, (config.num_heads, -1))
        options = op_controls(self.dynamics, self.rule, controls.flatten(0, 1), v, False)
        options |= self.fixed | {"return_state": False}
        if config.rule == "bayesian":
            options["prior_var"] = config.prior_var
        balance_loss = x.new_zeros((), dtype=torch.float32)
        if config.routed:
            weights, seen, balance_loss = self._route(x, q)
            q, k = q.repeat(memories, 1, 1), k.repeat(memories, 1, 1) * seen
            for name in _PASSING_OF_TIME:
                if (value := options.get(name)) is not None:
                    by_channel = isinstance(value, Tensor) and value.ndim == 4
                    options[name] = torch.where(seen[..., None] if by_channel else seen, value, 0.0)
        q, k = (address.to(v.dtype)[:, :, None] for address in (q, k))
        y = getattr(ops, config.rule)(q, k, v, **options)[0]
        if config.routed:
            y = (y.unflatten(0, (memories, -1)) * weights[..., None, None]).sum(0)
        y = F.rms_norm(y.float(), y.shape[3:], eps=config.norm_eps)
        return LayerOutput(self.out_proj(y.flatten(2)), None, balance_loss)

    def _route(self, x: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reads' weights, [E, B, T]; who sees each token, [E · B, T, 1]; the balance loss."""
        # An address has unit length, and the normed token has unit entries.
        route = self.router(torch.cat([x.float(), q * ADDRESS_DIM**0.5], 2))
        none = route.weights.new_zeros(*x.shape[:2], self.config.total_memories)
        weights = none.scatter(2, route.memories, route.weights).movedim(2, 0)
        seen, routed = none.scatter(2, route.memories, 1.0), self.config.num_memories
        balance_loss = routed * (seen[..., :routed].mean(1) * route.scores.mean(1)).sum(1).mean()
        return weights, seen.movedim(2, 0).flatten(0, 1)[..., None] > 0, balance_loss


class AddressedAttention(nn.Module):
    """Softmax over the addresses, with a learned sharpness for each head."""

    def __init__(self, hidden_size: int, head_dim: int) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.full((hidden_size // head_dim,), 3.0))
        self.in_proj, self.out_proj = (Linear(hidden_size, hidden_size) for _ in range(2))

    def forward(self, x: Tensor, q: Tensor, k: Tensor) -> LayerOutput:
        v = self.in_proj(x).unflatten(2, (len(self.log_sharpness), -1)).transpose(1, 2)
        q = q[:, None] * self.log_sharpness.exp()[:, None, None]
        k = k[:, None].expand_as(q)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
        return LayerOutput(self.out_proj(y.transpose(1, 2).flatten(2)), None, q.new_zeros(()))
