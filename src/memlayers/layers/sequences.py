"""Which sequence each token belongs to. Padding and both ways of packing all end up here."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Sequences(NamedTuple):
    """The sequences of a [B, T] batch. A model finds them once, for all its layers."""

    total: int  # N, empty sequences included
    found: Tensor | None  # `ids`, unless each row is one whole sequence
    shape: tuple[int, int]
    device: torch.device
    packed: bool  # whether sequences differ from rows
    masked: bool  # whether padding may lie before a real token

    @classmethod
    def of(
        cls,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> "Sequences":
        """Find the sequences of `x`, [B, T, ...]. `cu_seqlens` overrides `position_ids`."""
        batch, length = x.shape[:2]
        real = None
        if attention_mask is not None:
            _check_per_token("attention_mask", attention_mask, x)
            real = attention_mask != 0

        if cu_seqlens is not None:
            total, ids = _from_borders(cu_seqlens, x)
        elif position_ids is not None:
            if position_ids.ndim == 2 and position_ids.shape[0] == 1:
                position_ids = position_ids.expand(batch, -1)
            _check_per_token("position_ids", position_ids, x)
            total, ids = _from_positions(position_ids, real)
        elif real is None:
            return cls(batch, None, (batch, length), x.device, False, False)
        else:
            total, ids = batch, _row_numbers(batch, length, x.device)

        if real is not None:
            ids = ids.masked_fill(~real, total)
        packed = cu_seqlens is not None or total != batch
        return cls(total, ids, (batch, length), x.device, packed, real is not None)

    @property
    def ids(self) -> Tensor:
        """[B, T], each token's sequence, rising over the flattened batch; N at padding."""
        return _row_numbers(*self.shape, self.device) if self.found is None else self.found

    @property
    def are_rows(self) -> bool:
        """Whether each row is one whole sequence."""
        return not (self.packed or self.masked)

    @property
    def real(self) -> Tensor:
        """[B, T], False at padding."""
        return self.ids < self.total

    def clear_padding(self, x: Tensor) -> Tensor:
        """Zero [B, T, C] at padding, whatever was there."""
        return x if self.are_rows else torch.where(self.real[..., None], x, 0)


def check_hidden(x: Tensor, hidden_size: int) -> None:
    if x.ndim != 3 or x.shape[-1] != hidden_size:
        raise ValueError(f"x must have shape [batch, time, {hidden_size}], got {list(x.shape)}.")


def require(condition: Tensor, message: str) -> None:
    """Check a tensor's values without making the host wait: on a GPU, the device asserts."""
    if condition.device.type == "cuda" or torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def _row_numbers(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(batch, device=device)[:, None].expand(-1, length)


def _check_per_token(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.shape != x.shape[:2] or tensor.device != x.device:
        raise ValueError(
            f"{name} must have shape {list(x.shape[:2])} on {x.device}, "
            f"got {list(tensor.shape)} on {tensor.device}."
        )


def _from_borders(cu_seqlens: Tensor, x: Tensor) -> tuple[int, Tensor]:
    is_list = cu_seqlens.ndim == 1 and cu_seqlens.shape[0] > 1
    if not is_list or cu_seqlens.is_floating_point() or cu_seqlens.device != x.device:
        raise ValueError(
            f"cu_seqlens must be [sequences + 1] integers on {x.device}, "
            f"got {list(cu_seqlens.shape)} of {cu_seqlens.dtype} on {cu_seqlens.device}."
        )
    tokens = x.shape[0] * x.shape[1]
    require(
        (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= tokens),
        "cu_seqlens must start at 0, never fall, and end within the flattened batch.",
    )
    ends = cu_seqlens[1:].long().contiguous()
    ids = torch.searchsorted(ends, torch.arange(tokens, device=x.device), right=True)
    return ends.shape[0], ids.view(x.shape[:2])


def _from_positions(position_ids: Tensor, real: Tensor | None) -> tuple[int, Tensor]:
    """A sequence starts with each row, and wherever a real token's position fails to rise."""
    batch, length = position_ids.shape
    if length <= 1:
        return batch, _row_numbers(batch, length, position_ids.device)
    if real is None:
        restarts = position_ids.diff() <= 0
    else:
        columns = torch.arange(length, device=real.device)
        previous = torch.where(real, columns, -1).cummax(1).values[:, :-1]
        falls = position_ids[:, 1:] <= position_ids.gather(1, previous.clamp(min=0))
        restarts = falls & real[:, 1:] & (previous >= 0)
    ids = F.pad(restarts, (1, 0), value=True).flatten().cumsum(0) - 1
    # Every sequence costs work, even an empty one, so counting them is worth one wait. A graph
    # cannot wait, and has to allow for one a token.
    in_graph = torch.compiler.is_compiling() or (
        ids.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    return batch * length if in_graph else int(ids[-1]) + 1, ids.view(batch, length)
