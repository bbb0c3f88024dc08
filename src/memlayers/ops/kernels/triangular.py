"""A chunk's triangular systems, on the device."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.tiles import CHUNK, dot, lower, with_diagonal


@triton.jit
def invert_unit_lower(overlap: tensor, SPEC: constexpr) -> tensor:
    """(I + overlap)⁻¹ for strictly lower `overlap`, by doubling the inverted diagonal blocks.

    Unlike a power series, this forms nothing larger than the result. Its entries are of order 1
    wherever the recurrence is stable, so they can take float16, with three more bits than bfloat16.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = with_diagonal(tl.where(apart == 1, -overlap, 0.0), 1.0)
    if not SPEC.float32:
        inverse, overlap = inverse.to(tl.float16), overlap.to(tl.float16)
    for level in tl.static_range(1, 6):
        if SPEC.float32:
            joined = dot(dot(inverse, overlap, None, SPEC), inverse, None, SPEC)
        else:
            joined = tl.dot(tl.dot(inverse, overlap).to(tl.float16), inverse)
        inverse = tl.where(apart >> level == 1, (-joined).to(inverse.dtype), inverse)
    return inverse.to(tl.float32)


@triton.jit
def halves(x: tensor) -> tuple[tensor, tensor]:
    """The first and the second half of a vector."""
    return tl.split(tl.trans(tl.reshape(x, [2, x.shape[0] // 2])))


@triton.jit
def columns_of(x: tensor) -> tuple[tensor, ...]:
    """A matrix as one vector a column. Each thread then holds a row, in its registers."""
    if x.shape[1] == 2:
        return tl.split(x)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))
        return columns_of(left) + columns_of(right)


@triton.jit
def matrix_of(columns: tuple[tensor, ...]) -> tensor:
    """The inverse of `columns_of`."""
    COUNT: constexpr = len(columns)
    if COUNT == 2:
        return tl.join(columns[0], columns[1])
    else:
        both = tl.join(matrix_of(columns[: COUNT // 2]), matrix_of(columns[COUNT // 2 :]))
        return tl.reshape(tl.permute(both, 0, 2, 1), [both.shape[0], COUNT])


@triton.jit
def eliminate(gram: tensor, obs_var: tensor, floor: tensor) -> tuple[tensor, tensor]:
    """`factor_gram` for a panel that fits in a warp, where a gather is one shuffle.

    Lane i holds row i. Column j of the matrix is spent after pivot j, so lane j is reused for
    column j of the inverse.
    """
    SIZE: constexpr = gram.shape[0]
    lane = tl.arange(0, SIZE)
    pending = columns_of(gram)
    spread = floor
    done = ()
    for j in tl.static_range(SIZE):
        column = pending[0]
        floored = tl.maximum(column, floor, tl.PropagateNan.ALL)
        spread = tl.where(lane == j, floored, spread)
        precision = tl.gather(1.0 / (floored + obs_var), tl.full([SIZE], j, tl.int32), 0)
        unit = tl.where(lane == j, 1.0, column)
        done = (*done, unit)
        scaled = unit * precision
        rest = ()
        for i in tl.static_range(j + 1, SIZE):
            overlap = tl.gather(column, tl.full([SIZE], i, tl.int32), 0)
            rest = (*rest, tl.where(lane == j, 0.0, pending[i - j]) - overlap * scaled)
        pending = rest
    return lower(tl.trans(matrix_of(done))), spread


@triton.jit
def factor_gram(
    gram: tensor, obs_var: tensor, floor: tensor, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """Factor gram + diag(obs_var) = L diag(spread + obs_var) Lᵀ, and return L⁻¹ and the spread.

    Only the lower triangle is read. `floor` bounds the spread from below, as exact arithmetic does.
    """
    SIZE: constexpr = gram.shape[0]
    if SIZE <= SPEC.panel:
        return eliminate(gram, obs_var, floor)
    else:
        HALF: constexpr = SIZE // 2
        left, right = tl.split(tl.permute(tl.reshape(gram, [2, HALF, 2, HALF]), 1, 3, 0, 2))
        first, cross = tl.split(left)
        _, second = tl.split(right)
        first_var, second_var = halves(obs_var)
        first_floor, second_floor = halves(floor)

        first, first_spread = factor_gram(first, first_var, first_floor, SPEC)
        cross = dot(cross, tl.trans(first), None, SPEC, SPLIT=True)
        weights = cross * (-1.0 / (first_spread + first_var))[None, :]
        second = dot(weights, tl.trans(cross), second, SPEC, SPLIT=True)
        cross = dot(weights, first, None, SPEC, SPLIT=True)
        second, second_spread = factor_gram(second, second_var, second_floor, SPEC)
        cross = dot(second, cross, None, SPEC, SPLIT=True)

        blocks = tl.join(tl.join(first, cross), tl.join(tl.zeros_like(second), second))
        inverse = tl.reshape(tl.permute(blocks, 2, 0, 3, 1), [SIZE, SIZE])
        return inverse, tl.reshape(tl.trans(tl.join(first_spread, second_spread)), [SIZE])
