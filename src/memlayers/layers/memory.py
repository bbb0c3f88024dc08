"""The one memory layer. Every preset is this block around another recurrence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers import ops
from memlayers.layers.config import LayerConfig
from memlayers.layers.convolution import ShortConvolution
from memlayers.layers.linear import GroupedLinear, Linear, Parts, widen
from memlayers.layers.recurrence import Dynamics, WriteRule
from memlayers.layers.routing import Router, Segments, balance_loss
from memlayers.layers.sequences import Sequences, check_hidden
from memlayers.layers.state import LayerOutput, MemoryState, check_state

UNIT_EPS = 1e-6  # under the root of a query's or key's norm, as in the published models


class MemoryLayer(nn.Module):
    """Project, route, convolve, write to and read from the memory, mix, gate and project back."""

    def __init__(self, config: LayerConfig, backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.dynamics, self.rule = Dynamics(config), WriteRule(config)
        keys, values = config.key_heads * config.head_dim, config.num_heads * config.value_dim
        self.qkv_widths = [keys, keys, values]

        # The order of these parts is a stored format. What one convolution reads lies together.
        controls = self.dynamics.widths | self.rule.widths
        if config.routed:
            self.in_parts = Parts({"q": keys, "gate": values})
            self.memory_parts = Parts({"kv": keys + values} | controls)
            self.router = Router(config)
            self.memory_proj = GroupedLinear(
                config.total_memories, config.hidden_size, self.memory_parts.total
            )
        else:
            self.in_parts = Parts({"qkv": sum(self.qkv_widths), "gate": values} | controls)
        self.in_proj = Linear(config.hidden_size, self.in_parts.total)
        if config.conv_size:
            self.conv = ShortConvolution(sum(self.qkv_widths), config.conv_size)
        self.out_norm = GatedNorm(config.value_dim, config.norm_eps)
        self.out_proj = Linear(values, config.hidden_size)

    @classmethod
    def from_preset(cls, preset: str, *, backend: str = "auto", **options: Any) -> "MemoryLayer":
        """A named layer. `options` are fields of `LayerConfig`, and need `hidden_size`."""
        return cls(LayerConfig.from_preset(preset, **options), backend)

    def projections(self) -> dict[str, Tensor]:
        """Views of the fused input weights by name, to read or fill in place.

        Each is [width, hidden_size], or [memories, width, hidden_size] if each memory has its own.
        """
        views = self.in_parts.split(self.in_proj.weight.detach(), -2)
        if self.config.routed:
            views |= self.memory_parts.split(self.memory_proj.weight.detach(), -2)
        names = "kv" if self.config.routed else "qkv"
        fused = views.pop(names).split(self.qkv_widths[-len(names) :], -2)
        return views | dict(zip(names, fused, strict=True))

    def forward(
        self,
        x: Tensor,
        state: MemoryState | None = None,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        sequences: Sequences | None = None,
        return_state: bool = True,
        diagnostics: bool = False,
        backend: str | None = None,
    ) -> LayerOutput:
        """Mix `x`, [B, T, hidden_size], over time. `state` is never changed.

        `attention_mask` is [B, T], zero at padding. `cu_seqlens`, over the flattened batch, or
        `position_ids` that restart, pack several sequences in a row. `sequences` stands for all
        three, where many layers share them.
        """
        config = self.config
        check_hidden(x, config.hidden_size)
        if diagnostics and config.rule != "bayesian":
            raise ValueError(f"diagnostics need the bayesian rule; this layer's is {config.rule}.")
        if sequences is None:
            sequences = Sequences.of(x, attention_mask, cu_seqlens, position_ids)
        if state is not None:
            check_state(state, MemoryState, self._state_shapes(sequences.total))

        batch_shape = x.shape[:2]
        x = sequences.clear_padding(x).flatten(0, 1)
        route = self.router(x) if config.routed else None
        segments = Segments.of(sequences, route, config.total_memories)
        gate, parts = self._project(x, segments, sequences)

        options: dict[str, Any] = {"backend": backend or self.backend}
        if diagnostics:
            options["diagnostics"] = True
        # Whole rows go to the op as a batch, which is cheaper than a pack.
        if sequences.are_rows and route is None:
            shape = tuple(batch_shape)
        else:
            shape, options["cu_seqlens"] = (1, segments.segment.shape[0]), segments.cu_seqlens
        y, state, report = self._recur(parts, segments, shape, state, return_state, options)

        y = segments.to_tokens(y.flatten(0, 1))
        y = y.squeeze(1) if route is None else (y * route.weights[..., None, None]).sum(1)
        hidden = self.out_proj(self.out_norm(y, gate)).unflatten(0, batch_shape)

        if report is not None:
            slots = (segments.to_tokens(part.flatten(0, 1)) for part in report)
            per_token = (part if config.routed else part.squeeze(1) for part in slots)
            report = ops.Diagnostics(*(part.unflatten(0, batch_shape) for part in per_token))
        if route is None:
            return LayerOutput(hidden, state, widen(x.new_zeros(())), None, report)
        memories = route.memories[:, : config.top_k].unflatten(0, batch_shape)
        memories = memories.masked_fill(~sequences.real[..., None], -1)
        return LayerOutput(
            hidden, state, balance_loss(route, segments, sequences), memories, report
        )

    def _project(
        self, x: Tensor, segments: Segments, sequences: Sequences
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's output gate, and each row's inputs to the recurrence."""
        parts = self.in_parts.split(self.in_proj(x))
        gate = parts.pop("gate")
        parts = {name: segments.to_rows(part) for name, part in parts.items()}
        if self.config.routed:
            starts = segments.cu_seqlens[:-1].view(-1, sequences.total)[:, 0]
            rows = segments.to_rows(x.to(gate.dtype))  # autocast's type, if it is on
            parts |= self.memory_parts.split(self.memory_proj(rows, starts))
            parts["qkv"] = torch.cat([parts.pop("q"), parts.pop("kv")], -1)
        return gate, parts

    def _recur(
        self,
        parts: dict[str, Tensor],
        segments: Segments,
        shape: tuple[int, ...],
        state: MemoryState | None,
        return_state: bool,
        options: dict[str, Any],
    ) -> tuple[Tensor, MemoryState | None, Any]:
        """One convolution and one op over all segments. The op sees the rows as `shape`."""
        config, qkv, history = self.config, parts.pop("qkv"), None
        if state is not None:
            mean, cov, history = (None if part is None else part.flatten(0, 1) for part in state)
            assert mean is not None
            options = options | {"state": ops.State(mean, cov)}
        if config.conv_size:
            qkv, history = self.conv(qkv, segments, history, return_state)

        q, k, v = F.silu(qkv).unflatten(0, shape).split(self.qkv_widths, -1)
        q = _unit(q.unflatten(-1, (config.key_heads, config.head_dim)), config.head_dim**-0.5)
        k = _unit(k.unflatten(-1, (config.key_heads, config.head_dim)), 1.0)
        v = v.unflatten(-1, (config.num_heads, config.value_dim))
        parts = {name: part.unflatten(0, shape) for name, part in parts.items()}
        dynamics, step = self.dynamics(parts, v)
        y, final, *report = self.rule(
            [q, k, v], parts, step, return_state=return_state, **dynamics, **options
        )

        state = None
        if return_state:
            by_memory = (config.total_memories, final.mean.shape[0] // config.total_memories)
            cov, history = (
                None if part is None else part.unflatten(0, by_memory)
                for part in (final.cov, history)
            )
            state = MemoryState(final.mean.unflatten(0, by_memory), cov, history)
        return y, state, report[0] if report else None

    def _state_shapes(self, num_sequences: int) -> list[tuple[int, ...] | None]:
        config = self.config
        lead, dim = (config.total_memories, num_sequences), config.head_dim
        cov = (*lead, config.num_heads, config.noise_groups, dim, dim)
        return [
            (*lead, config.num_heads, dim, config.value_dim),
            cov if config.rule == "bayesian" else None,
            (*lead, config.conv_size - 1, sum(self.qkv_widths)) if config.conv_size else None,
        ]


class GatedNorm(nn.RMSNorm):
    """Normalises each head's read, then gates it."""

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        y = widen(y)
        y = F.rms_norm(y, self.normalized_shape, self.weight.to(y.dtype), self.eps)
        return (y.flatten(-2) * F.silu(widen(gate))).to(gate.dtype)


def _unit(x: Tensor, length: float) -> Tensor:
    """Scale each head's vector to `length`."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=dtype)
    return (x * (length * (norm.square() + UNIT_EPS).rsqrt())).to(x.dtype)
