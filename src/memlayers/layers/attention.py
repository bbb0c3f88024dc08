"""Causal softmax attention with rotary positions, for baselines and hybrids."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memlayers.layers.linear import Linear, widen
from memlayers.layers.recurrence import rotary_frequencies
from memlayers.layers.sequences import Sequences, check_hidden, require
from memlayers.layers.state import AttentionState, LayerOutput, check_state
from memlayers.ops.dispatch import generation_of
from memlayers.ops.modes import is_traced

QUERY_BLOCK = 2048  # queries under one mask, so that memory stays linear in the length
MOST_FLASH_SEQUENCES = 2**16 - 1  # they are one axis of its grid


class Attention(nn.Module):
    """Called as `MemoryLayer` is. Its state grows with every token."""

    def __init__(self, hidden_size: int, head_dim: int = 64, rotary_base: float = 1e4) -> None:
        super().__init__()
        if head_dim <= 0 or head_dim % 2 or hidden_size % head_dim:
            raise ValueError(
                f"Attention's head size must be even and divide hidden_size {hidden_size}, "
                f"got {head_dim}."
            )
        self.hidden_size, self.head_dim, self.rotary_base = hidden_size, head_dim, rotary_base
        self.num_heads = hidden_size // head_dim
        self.in_proj = Linear(hidden_size, 3 * hidden_size)  # q, k, v
        self.out_proj = Linear(hidden_size, hidden_size)

    def forward(
        self,
        x: Tensor,
        state: AttentionState | None = None,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        sequences: Sequences | None = None,
        return_state: bool = True,
    ) -> LayerOutput:
        check_hidden(x, self.hidden_size)
        if sequences is None:
            sequences = Sequences.of(x, attention_mask, cu_seqlens, position_ids)
        if sequences.packed:
            _check_pack(sequences, holds_state=return_state or state is not None)
        if state is not None:
            self.check_state(state, x.shape[0])

        qkv = self.in_proj(sequences.clear_padding(x))
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        real, positions = sequences.real, _positions(sequences)
        if state is not None:
            positions = positions + state.real.sum(1, keepdim=True)
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        if state is not None:
            k = torch.cat([state.keys.to(k.dtype), k], 2)
            v = torch.cat([state.values.to(v.dtype), v], 2)
            real = torch.cat([state.real, real], 1)

        if x.shape[1] == 0:
            y = q
        elif sequences.are_rows and state is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif _suits_flash(q, sequences) or _can_split(q, sequences):
            y = _attend_by_sequence(q, k, v, sequences)
        elif sequences.packed:
            y = _attend_in_masked_pack(q, k, v, sequences)
        else:
            y = _attend_in_blocks(q, k, v, real)
        hidden = self.out_proj(y.transpose(1, 2).flatten(2))
        state = AttentionState(k, v.contiguous(), real) if return_state else None
        return LayerOutput(hidden, state, widen(x.new_zeros(())))

    def step(
        self, x: Tensor, state: AttentionState, residual: Tensor, column: Tensor, fused: bool
    ) -> Tensor:
        """`residual` plus the output for one token a sequence, [N, hidden_size].

        The contiguous `state` has spare columns, which are not real. The token fills `column`.
        """
        qkv = self.in_proj.step(x, fused).view(len(x), 3, self.num_heads, 1, self.head_dim)
        q, k = self._rotate(qkv[:, :2].transpose(0, 1), state.real.sum(1, keepdim=True))
        state.keys.index_copy_(2, column, k)
        state.values.index_copy_(2, column, qkv[:, 2])
        state.real.index_fill_(1, column, True)
        if fused:
            from memlayers.ops.kernels import decoding

            y = decoding.attend(q, *state)
        else:
            end = int(column) + 1
            y = _attend(q, state.keys[:, :, :end], state.values[:, :, :end], state.real[:, :end])
        return self.out_proj.step(y.flatten(1), fused, residual)

    def check_state(self, state: Any, num_sequences: int) -> None:
        seen = state[0].shape[2]
        shape = (num_sequences, self.num_heads, seen, self.head_dim)
        check_state(state, AttentionState, [shape, shape, (num_sequences, seen)])

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn channels (i, i + D/2) by each token's position."""
        like = widen(x.new_empty(0))
        frequencies = rotary_frequencies(self.head_dim // 2, self.rotary_base, like)
        angle = positions[:, None, :, None] * frequencies
        cos, sin = angle.cos(), angle.sin()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def _check_pack(sequences: Sequences, holds_state: bool) -> None:
    if holds_state:
        raise ValueError(
            "Attention keeps no state for packed sequences. Give each its own padded row, "
            "or pass return_state=False (use_cache=False to a model)."
        )
    if sequences.ids.shape[0] > 1 and sequences.ids.shape[1] > 0:
        last = sequences.ids.masked_fill(~sequences.real, -1).amax(1)
        require(
            (sequences.ids[1:].amin(1) > last[:-1]).all(),
            "Attention needs cu_seqlens to have a border at the start of every row.",
        )


def _positions(sequences: Sequences) -> Tensor:
    """[B, T], the number of real tokens before each in its sequence."""
    real = sequences.real.long()
    before = real.cumsum(1) - real
    if not sequences.packed:
        return before
    rising = sequences.ids.masked_fill(~sequences.real, -1).cummax(1).values
    return before - before.gather(1, torch.searchsorted(rising, rising))


def _suits_flash(q: Tensor, sequences: Sequences) -> bool:
    if not (q.is_cuda and sequences.packed) or sequences.masked:
        return False
    fits = q.element_size() == 2 and q.shape[3] % 8 == 0 and q.shape[3] <= 128
    # Its backward takes a float32 buffer of 128 tokens for each sequence, even an empty one.
    groups, tokens = sequences.total + q.shape[0], q.shape[0] * q.shape[2]
    few = groups <= MOST_FLASH_SEQUENCES and (groups <= 256 or groups * 8 <= tokens)
    return fits and few and generation_of(q.device) >= 8


def _can_split(q: Tensor, sequences: Sequences) -> bool:
    """On a CPU, reading the borders is free."""
    plain = sequences.packed and not sequences.masked
    return plain and q.is_cpu and not is_traced(q) and q.numel() > 0


def _attend_by_sequence(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
    """The cost follows a pack's sequences, and not its rows."""
    batch, length = q.shape[0], q.shape[2]
    # Adding the row's number splits the padding too, so that no group is longer than a row.
    groups = sequences.ids + torch.arange(batch, device=q.device)[:, None]
    numbers = torch.arange(sequences.total + batch + 1, device=q.device)
    borders = torch.searchsorted(groups.flatten(), numbers, out_int32=True)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v))
    y: Any
    if q.is_cpu:
        lengths = [count for count in borders.diff().tolist() if count]
        parts = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
        reads = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in parts]
        y = torch.cat(reads, 2).squeeze(0).transpose(0, 1)
    else:
        from torch.nn.attention.varlen import varlen_attn  # loads the compiler

        y = varlen_attn(q, k, v, borders, borders, length, length, window_size=(-1, 0))
    return y.unflatten(0, (batch, length)).transpose(1, 2)


def _attend_in_masked_pack(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> Tensor:
    """A mask does not stop a NaN. So it is taken out, and put back in its own sequence's reads."""
    finite, ids = (q.isfinite() & k.isfinite() & v.isfinite()).all(3).all(1), sequences.ids
    q, k, v = (x.where(finite[:, None, :, None], 0) for x in (q, k, v))
    spoilt = ids.masked_fill(finite | ~sequences.real, -1).cummax(1).values == ids
    return _Spoil.apply(_attend_in_blocks(q, k, v, ids), v, spoilt[:, None, :, None])


class _Spoil(torch.autograd.Function):
    """`y`, with NaN where `spoilt`. A NaN in its gradient goes round it, to the token's own `v`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, v: Tensor, spoilt: Tensor) -> Tensor:
        return y.masked_fill(spoilt, torch.nan)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        return dy.nan_to_num(0, 0, 0), dy * 0, None


def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, group: Tensor) -> Tensor:
    """Tokens attend within their `group`: a sequence, or the padding. The queries are the last."""
    if q.shape[2] <= QUERY_BLOCK:
        return _attend(q, k, v, group)
    blocks, end = [], k.shape[2] - q.shape[2]
    for queries in q.split(QUERY_BLOCK, 2):
        end += queries.shape[2]
        inputs = (queries, k[:, :, :end], v[:, :, :end], group[:, :end])
        # The backward builds each mask again; saved, together they would be quadratic.
        blocks.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(blocks, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, group: Tensor) -> Tensor:
    past = k.shape[2] - q.shape[2]
    visible = (group[:, past:, None] == group[:, None, :]).tril(past)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None])
