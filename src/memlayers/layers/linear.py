"""Projections: several fused into one product, and one for each memory in a grouped product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.ops import resolve_backend
from memlayers.ops.types import state_dtype

INIT_STD = 0.02
# Fused outputs are padded to a multiple of this, so that each row starts where tensor cores and
# vector loads need it to. The padding's weights are stored, and never read.
ALIGNMENT = 16
FEW_ROWS = 2  # up to here, reading the weights once a row beats a matrix product


def uses_kernels(backend: str, x: Tensor, key_dim: int = 0) -> bool:
    """Whether to take the fused forms. They go with the ops' Triton back end."""
    return resolve_backend(backend, x.device, x.dtype, key_dim) == "triton" and x.numel() > 0


def widen(x: Tensor) -> Tensor:
    """At least float32."""
    return x.to(state_dtype(x.dtype))


class Linear(nn.Linear):
    """No bias, and small normal starting weights."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def step(self, x: Tensor, fused: bool, residual: Tensor | None = None) -> Tensor:
        """Project one token a sequence, and add `residual`, which may be overwritten."""
        if fused and len(x) <= FEW_ROWS:
            from memlayers.ops.kernels import decoding

            return decoding.project(x, self.weight, residual=residual)
        return x @ self.weight.T if residual is None else residual.addmm_(x, self.weight.T)


class Parts:
    """Names the consecutive parts of a fused projection's output."""

    def __init__(self, widths: dict[str, int]) -> None:
        self.names = list(widths)
        self.widths = [*widths.values(), -sum(widths.values()) % ALIGNMENT]
        self.total = sum(self.widths)

    def split(self, fused: Tensor, dim: int = -1) -> dict[str, Tensor]:
        return dict(zip(self.names, fused.split(self.widths, dim)[:-1], strict=True))


class GroupedLinear(nn.Module):
    """One matrix for each group of consecutive rows."""

    def __init__(self, groups: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        """Group g has the rows from `starts[g]` on; it may be empty. The last takes the rest."""
        weight = self.weight.to(x.dtype)
        borders = F.pad(starts, (0, 1), value=0)
        borders[-1:].fill_(x.shape[0])
        if _has_grouped_kernel(x):
            return _product_by_kernel(x, weight, borders)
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
    return torch.version.hip is None and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _product_by_kernel(x: Tensor, weight: Tensor, borders: Tensor) -> Tensor:
    if weight.requires_grad and torch.is_grad_enabled():
        # An empty group's gradient is zero, whether or not the kernel writes it.
        weight = torch.where(borders.diff()[:, None, None] > 0, weight, 0)
    return torch._grouped_mm(x, weight.mT, offs=borders[1:].clone())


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
    tiles = torch.sym_min(rows, 5 * groups)
    borders = borders.long()
    tile_borders = F.pad(((borders.diff() + size - 1) // size).cumsum(0), (1, 0))

    def group_of(index: Tensor, borders: Tensor) -> Tensor:
        return (index[:, None] >= borders[1:-1]).sum(1)

    row = torch.arange(rows, device=x.device)
    place = row + (tile_borders * size - borders)[group_of(row, borders)]
    tiled = x.new_zeros(tiles * size, x.shape[1]).index_copy(0, place, x).view(tiles, size, -1)
    weights = weight[group_of(torch.arange(tiles, device=x.device), tile_borders)]
    return torch.bmm(tiled, weights.mT).flatten(0, 1).index_select(0, place)
