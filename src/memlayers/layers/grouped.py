"""A projection for each memory, of the rows that are routed to it, as one grouped product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.linear import FEW_ROWS, INIT_STD
from memlayers.layers.routing import Segments
from memlayers.ops.dispatch import generation_of
from memlayers.ops.modes import first_order_only


class GroupedLinear(nn.Module):
    """One matrix for each group of consecutive rows."""

    def __init__(self, groups: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def forward(self, x: Tensor, segments: Segments, fused: bool = False) -> Tensor:
        """From [tokens, C] to the rows, each by its memory's matrix. A memory may have none."""
        weight = self.weight.to(x.dtype)
        if fused and _has_grouped_kernel(x):
            return _ProductByKernel.apply(
                x, weight, segments.ends, segments.token, segments.inverse
            )
        assert segments.ends is not None
        x, borders = segments.to_rows(x, fused), F.pad(segments.ends, (1, 0))
        if x.shape[0] == 0 or (x.is_cpu and not torch.compiler.is_compiling()):
            return _product_by_slabs(x, weight, borders)
        return _product_by_tiles(x, weight, borders)

    def step(self, x: Tensor, slots: Tensor, fused: bool) -> Tensor:
        """Project row n of N by group g, for each number g · N + n in its row of `slots`."""
        if fused and len(x) <= FEW_ROWS:
            from memlayers.ops.kernels import decoding

            return decoding.project(x, self.weight, slots=slots)
        if x.is_cpu and len(x) == 1:
            return torch.cat([x @ self.weight[group].T for group in slots[0].tolist()])
        # A batch needs most groups, and reading their weights is all that costs time.
        by_all = torch.bmm(x.expand(len(self.weight), -1, -1), self.weight.mT)
        return by_all.flatten(0, 1).index_select(0, slots.flatten())


def _has_grouped_kernel(x: Tensor) -> bool:
    """Elsewhere, torch's grouped product reads the borders on the host, or refuses."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and x.shape[0] > 0 and x.shape[1] % 8 == 0):
        return False
    return generation_of(x.device) in (9, 10)


class _ProductByKernel(torch.autograd.Function):
    """The rows are several times the tokens, so the backward gathers them again."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        x, weight, ends, token, _ = tensors
        ctx.save_for_backward(*tensors)
        return torch._grouped_mm(x.index_select(0, token), weight.mT, offs=ends)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor | None, ...]:
        from memlayers.ops.kernels.rows import sum_rows

        x, weight, ends, token, inverse = ctx.saved_tensors
        drows, dx, dweight = drows.contiguous(), None, None
        if ctx.needs_input_grad[1]:
            dweight = torch._grouped_mm(drows.T, x.index_select(0, token), offs=ends)
            # An empty group's gradient is zero, whether or not the kernel writes it.
            dweight.masked_fill_((ends == F.pad(ends, (1, -1))).view(-1, 1, 1), 0)
        if ctx.needs_input_grad[0]:
            slots = token.shape[0] // x.shape[0]
            (dx,) = sum_rows(torch._grouped_mm(drows, weight, offs=ends), inverse, slots)
        return dx, dweight, None, None, None


def _product_by_slabs(x: Tensor, weight: Tensor, borders: Tensor) -> Tensor:
    """For a CPU, where reading the borders is free."""
    slabs = x.split(borders.diff().tolist())
    return torch.cat([F.linear(*pair) for pair in zip(slabs, weight.unbind(), strict=True)])


def _product_by_tiles(x: Tensor, weight: Tensor, borders: Tensor) -> Tensor:
    """Static shapes on any device: pad each group to whole tiles, and multiply them as a batch.

    Padding adds at most a quarter to the work, however the rows are shared out.
    """
    rows, groups = x.shape[0], weight.shape[0]
    size = (rows + 4 * groups - 1) // (4 * groups)
    tiles = min(rows, 5 * groups)
    borders = borders.long()
    tile_borders = F.pad(((borders.diff() + size - 1) // size).cumsum(0), (1, 0))

    def group_of(index: Tensor, borders: Tensor) -> Tensor:
        return (index[:, None] >= borders[1:-1]).sum(1)

    row = torch.arange(rows, device=x.device)
    place = row + (tile_borders * size - borders)[group_of(row, borders)]
    tiled = x.new_zeros(tiles * size, x.shape[1]).index_copy(0, place, x).view(tiles, size, -1)
    weights = weight[group_of(torch.arange(tiles, device=x.device), tile_borders)]
    return torch.bmm(tiled, weights.mT).flatten(0, 1).index_select(0, place)
