"""The one memory layer. Every preset is this block around another recurrence."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from memlayers import ops
from memlayers.layers.config import LayerConfig
from memlayers.layers.convolution import UNIT_EPS, ShortConvolution, activate
from memlayers.layers.grouped import GroupedLinear
from memlayers.layers.linear import Linear, Parts, is_intercepted, uses_kernels
from memlayers.layers.norm import GatedNorm
from memlayers.layers.recurrence import CONTROL_LIMITS, Dynamics, WriteRule, op_controls
from memlayers.layers.routing import Router, Segments, balance_loss
from memlayers.layers.sequences import Sequences, check_hidden
from memlayers.layers.state import LayerOutput, MemoryState, check_state
from memlayers.ops.modes import is_traced
from memlayers.ops.types import state_dtype


class MemoryLayer(nn.Module):
    """Project, route, convolve, write to and read from the memory, mix, gate and project back."""

    def __init__(self, config: LayerConfig, backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.dynamics, self.rule = Dynamics(config), WriteRule(config)
        keys, values = config.key_heads * config.head_dim, config.num_heads * config.value_dim
        self.qkv_widths = [keys, keys, values]
        self.heads = [config.key_heads, config.head_dim, config.num_heads, config.value_dim]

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
        # Each projection as the block takes it apart: the convolution's input first, then the
        # gate if it has one, and last the controls with the padding.
        layouts = [(self.in_parts, 2)] + ([(self.memory_parts, 1)] if config.routed else [])
        self.splits = [[*parts.widths[:n], sum(parts.widths[n:])] for parts, n in layouts]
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
            self.check_state(state, sequences.total)

        batch_shape, backend = x.shape[:2], backend or self.backend
        fused = uses_kernels(backend, x, config.head_dim)
        x = sequences.clear_padding(x).flatten(0, 1)
        by_token = self.in_proj(x)  # first, so that a GPU has work while the host sorts the rows
        route = self.router(x, fused) if config.routed else None
        # Whole rows go to the kernels as a batch, which is cheaper than a pack.
        as_batch, by_row = sequences.are_rows and route is None, None
        segments: Any = None
        mean, cov, history = _by_segment(state)
        convolves = fused and not (history is not None and history.requires_grad)
        whole_fused_rows = as_batch and convolves
        if not whole_fused_rows or diagnostics:
            segments = Segments.of(sequences, route, config.total_memories, fused)
        if config.routed:
            by_row = self.memory_proj(x.to(by_token.dtype), segments, fused)

        shape = tuple(batch_shape) if as_batch else (1, segments.segment.shape[0])
        if whole_fused_rows and state is None and self._fits_one_node(by_token):
            y, final = self._as_one_node(by_token, shape, return_state)
        else:
            (q, k, v), gate, controls = self._convolve(
                by_token,
                by_row,
                None if whole_fused_rows else segments,
                history,
                shape,
                convolves,
            )
            if route is None and not as_batch:
                controls = segments.to_rows(controls)
            options = op_controls(self.dynamics, self.rule, controls, v, fused)
            options |= {"backend": backend, "return_state": return_state}
            options["state"] = None if mean is None else ops.State(mean, cov)
            options["cu_seqlens"] = None if as_batch else segments.cu_seqlens
            if config.rule == "bayesian":
                options |= {"prior_var": config.prior_var, "diagnostics": diagnostics}
            y, final, *reports = getattr(ops, config.rule)(q, k, v, **options)
            weights = None if route is None else route.weights
            y = self.out_norm(y, gate, weights, None if as_batch else segments.inverse, fused)
        hidden = self.out_proj(y).unflatten(0, batch_shape)

        state = None
        if return_state:
            history = self._next_history(by_token, by_row, segments, history, shape)
            lead = (config.total_memories, sequences.total)
            held = [None if part is None else part.unflatten(0, lead) for part in (*final, history)]
            state = MemoryState._make(held)
        report = None
        if diagnostics:
            slots = (segments.to_tokens(part.flatten(0, 1)) for part in reports[0])
            per_token = (part if config.routed else part.squeeze(1) for part in slots)
            report = ops.Diagnostics(*(part.unflatten(0, batch_shape) for part in per_token))
        if route is None:
            return LayerOutput(
                hidden, state, x.new_zeros((), dtype=state_dtype(x.dtype)), None, report
            )
        memories = route.memories[:, : config.top_k].unflatten(0, batch_shape)
        if not sequences.are_rows:
            memories = memories.masked_fill(~sequences.real[..., None], -1)
        loss = balance_loss(route, segments, sequences, config.top_k)
        return LayerOutput(hidden, state, loss, memories, report)

    def step(
        self, x: Tensor, state: MemoryState, residual: Tensor, backend: str, fused: bool
    ) -> Tensor:
        """`residual` plus the output for one token a sequence, [N, hidden_size].

        The contiguous `state` changes in place, and only in the memories that a token visits.
        """
        config, keys = self.config, self.qkv_widths[0]
        by_token = self.in_proj.step(x, fused)
        joined, gate, controls = by_token.split(self.splits[0], 1)
        kv, slots, weights = joined[:, keys:], None, None
        if config.routed:
            slots, weights = self.router.step(x, fused)
            kv, controls = self.memory_proj.step(x, slots, fused).split(self.splits[1], 1)
            slots = slots.flatten()
        mean, cov, history = _by_segment(state)
        if fused and config.conv_size:
            from memlayers.ops.kernels.decoding import convolve

            qkv = convolve(by_token, kv, self.conv.weight, history, slots, self.heads, UNIT_EPS)
        else:
            if config.routed:
                joined = torch.cat([joined.repeat_interleave(len(kv) // len(x), 0), kv], 1)
            if config.conv_size:
                joined = self.conv.step(joined, history, slots)
            qkv = activate(joined, self.heads)
        q, k, v = (part[:, None] for part in qkv)
        options = op_controls(self.dynamics, self.rule, controls, v, fused)
        y = ops.step(config.rule, q, k, v, ops.State(mean, cov), slots, backend=backend, **options)
        y = self.out_norm(y, gate, weights, None, fused)
        return self.out_proj.step(y, fused, residual)

    def _fits_one_node(self, by_token: Tensor) -> bool:
        config, norm = self.config, self.out_norm
        gated = config.dynamics == "scalar" and (config.rule == "delta" or config.step_weight)
        # Below a frozen projection, separate nodes can leave out most of the backward.
        frozen = torch.is_grad_enabled() and not by_token.requires_grad
        plain = type(norm) is GatedNorm and not is_traced(by_token) and not is_intercepted(norm)
        return gated and plain and not frozen

    def _as_one_node(
        self, by_token: Tensor, shape: tuple[int, ...], return_state: bool
    ) -> tuple[Tensor, ops.State]:
        from memlayers.ops.kernels.block import Block, run_block

        norm, dynamics = self.out_norm, self.dynamics
        layout = tuple(self.heads), tuple(self.splits[0])
        eps = UNIT_EPS, cast(float, norm.eps)
        block = Block(*layout, self.config.rule, CONTROL_LIMITS, *eps, return_state)
        weights = self._taps(by_token), norm.weight, dynamics.A_log, dynamics.dt_bias
        y, mean = run_block(block, shape, by_token, *weights)
        return y, ops.State(mean)

    def _convolve(
        self,
        by_token: Tensor,
        by_row: Tensor | None,
        segments: Segments | None,
        history: Tensor | None,
        shape: tuple[int, ...],
        fused: bool,
    ) -> tuple[Any, Tensor, Tensor]:
        """q, k and v, with the rows as `shape`; the gate; and the last projection's controls.

        The fused form needs no `segments` for a batch of whole rows.
        """
        if fused:
            from memlayers.ops.kernels.convolution import Convolve

            history = None if history is None else history.contiguous()
            order = (
                [None] * 3
                if segments is None
                else [segments.segment, segments.token, segments.inverse]
            )
            settings = [*shape, *self.heads], self.splits, UNIT_EPS
            outputs = Convolve.apply(
                by_token, by_row, self._taps(by_token), history, *order, *settings
            )
            return outputs[:3], outputs[3], outputs[-1]

        assert segments is not None
        qkv, gate, controls = by_token.split(self.splits[0], 1)
        qkv = segments.to_rows(qkv)
        if by_row is not None:
            kv, controls = by_row.split(self.splits[1], 1)
            qkv = torch.cat([qkv, kv], 1)
        if self.config.conv_size:
            qkv = self.conv(qkv, segments, history)
        return activate(qkv.unflatten(0, shape), self.heads), gate, controls

    def _taps(self, like: Tensor) -> Tensor:
        """For the kernel, which also gathers, activates and scales. No convolution is one tap."""
        if self.config.conv_size:
            return self.conv.weight.contiguous()
        return like.new_ones(sum(self.qkv_widths), 1)

    def _next_history(
        self,
        by_token: Tensor,
        by_row: Tensor | None,
        segments: Segments | None,
        history: Tensor | None,
        shape: tuple[int, ...],
    ) -> Tensor | None:
        if not self.config.conv_size:
            return None
        if segments is None:
            inputs = by_token[:, : self.in_parts.widths[0]].unflatten(0, shape)
            return self.conv.history_after_batch(inputs, history)

        def inputs_of(row: Tensor) -> Tensor:
            if by_token.shape[0] == 0:
                return by_token.new_zeros(*row.shape, sum(self.qkv_widths))
            token = row if segments.token is None else segments.token[row]
            inputs = by_token[token, : self.in_parts.widths[0]]
            if by_row is None:
                return inputs
            return torch.cat([inputs, by_row[row, : self.memory_parts.widths[0]]], -1)

        return self.conv.next_history(inputs_of, segments, history)

    def check_state(self, state: object, num_sequences: int) -> None:
        config = self.config
        lead, dim = (config.total_memories, num_sequences), config.head_dim
        cov = (*lead, config.num_heads, config.noise_groups, dim, dim)
        shapes: list[tuple[int, ...] | None] = [
            (*lead, config.num_heads, dim, config.value_dim),
            cov if config.rule == "bayesian" else None,
            (*lead, config.conv_size - 1, sum(self.qkv_widths)) if config.conv_size else None,
        ]
        check_state(state, MemoryState, shapes)


def _by_segment(state: MemoryState | None) -> list[Any]:
    """The mean, the covariance and the convolution's history, each [E · N, ...] or None."""
    return [None if part is None else part.flatten(0, 1) for part in state or (None,) * 3]
