"""A chunk's triangular systems, on the device."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.tiles import CHUNK, dot, with_diagonal

PANEL = constexpr(16)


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
    return inverse


@triton.jit
def times_solve(x: tensor, solve: tensor, SPEC: constexpr) -> tensor:
    """x @ solve in float16, each row of x scaled into its range.

    When a chunk repeats a key, its writes cancel but their rounding errors add up. In bfloat16 they
    would add up to more than the tolerance.
    """
    if SPEC.float32:
        return dot(x, solve, None, SPEC)
    else:
        largest = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
        return tl.dot((x * (1.0 / largest)).to(tl.float16), solve) * largest


@triton.jit
def pick(x: tensor, index: tensor) -> tensor:
    """x.flatten()[index]. Triton does this through shared memory, in any layout."""
    flat = tl.gather(tl.reshape(x, [x.numel]), tl.reshape(index, [index.numel]), 0)
    return tl.reshape(flat, index.shape)


@triton.jit
def columns_of(x: tensor) -> tl.tuple:
    """Unstack the last axis, which puts it in each thread's own registers."""
    if x.shape[2] == 1:
        return (tl.reshape(x, x.shape[:2]),)
    else:
        halves = tl.reshape(x, [x.shape[0], x.shape[1], 2, x.shape[2] // 2])
        left, right = tl.split(tl.permute(halves, 0, 1, 3, 2))
        return columns_of(left) + columns_of(right)


@triton.jit
def stack_of(columns: tl.tuple) -> tensor:
    """The inverse of `columns_of`."""
    COUNT: constexpr = len(columns)
    if COUNT == 1:
        return tl.reshape(columns[0], [columns[0].shape[0], columns[0].shape[1], 1])
    else:
        both = tl.join(stack_of(columns[: COUNT // 2]), stack_of(columns[COUNT // 2 :]))
        return tl.reshape(tl.permute(both, 0, 1, 3, 2), [both.shape[0], both.shape[1], COUNT])


@triton.jit
def eliminate(panel: tensor, first: tensor, obs_var: tensor, floor: tensor) -> tuple[tensor, tensor]:
    """Eliminate within a panel's columns. Its pivots' rows start at `first`.

    Each warp holds the pivots' rows in half of its lanes and a quarter of the panel in the others.
    So no pivot waits for a barrier, and each gather below is one shuffle.
    """
    warp = tl.arange(0, CHUNK // PANEL)[:, None]
    lane = tl.arange(0, 2 * PANEL)[None, :]
    pivot_row = first + lane % PANEL + 0 * warp
    row = tl.where(lane < PANEL, pivot_row, (warp - 1) * PANEL + lane)
    column = tl.arange(0, PANEL)[None, None, :]
    rows = pick(tl.trans(panel), column * CHUNK + row[:, :, None])
    # The pivots' own rows become rows of the inverse, which start as the identity.
    spent = (lane >= PANEL) & (row == pivot_row)
    unit = ((lane - PANEL)[:, :, None] == column).to(tl.float32)
    pending = columns_of(tl.where(spent[:, :, None], unit, rows))
    obs_var, floor = pick(obs_var, pivot_row), pick(floor, pivot_row)

    spread, done = floor, ()
    for j in tl.static_range(PANEL):
        current = pending[0]
        floored = tl.maximum(current, floor, tl.PropagateNan.ALL)
        spread = tl.where(lane == j, floored, spread)
        precision = tl.gather(1.0 / (floored + obs_var), tl.full(row.shape, j, tl.int32), 1)
        scaled = current * precision
        rest = ()
        for i in tl.static_range(j + 1, PANEL):
            overlap = tl.gather(current, tl.full(row.shape, i, tl.int32), 1)
            rest = rest + (pending[i - j] - overlap * scaled,)
        pending, done = rest, done + (current,)

    token = tl.arange(0, CHUNK)
    held = token // PANEL * (2 * PANEL) + PANEL + token % PANEL
    at = tl.arange(0, PANEL)[None, :] * (2 * CHUNK) + held[:, None]
    return pick(tl.permute(stack_of(done), 2, 0, 1), at), pick(spread, token % PANEL)


@triton.jit
def factor_gram(
    gram: tensor, obs_var: tensor, floor: tensor, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """Factor gram + diag(obs_var) = L diag(spread + obs_var) Lᵀ, and return L⁻ᵀ and the spread.

    Only the lower triangle is read. `floor` bounds the spread from below, as exact arithmetic does.
    The column operations that make the matrix triangular turn the identity into L⁻ᵀ. One tile holds
    both: rows of L⁻ᵀ above the current pivot, and rows of the matrix below.
    """
    token = tl.arange(0, CHUNK)
    PANELS: constexpr = CHUNK // PANEL
    spread = floor
    for index in range(PANELS):
        first = index * PANEL
        chosen = tl.arange(0, PANELS)[None, :, None] == index
        panel = tl.sum(tl.where(chosen, tl.reshape(gram, [CHUNK, PANELS, PANEL]), 0.0), 1)
        panel, pivots = eliminate(panel, first, obs_var, floor)
        within = token // PANEL == index
        spread = tl.where(within, pivots, spread)

        # One product puts the panel back, and takes it out of the later columns.
        column = first + tl.arange(0, PANEL)
        weights = panel * (-1.0 / pick(spread + obs_var, column))[None, :]
        unit = (token[:, None] == column[None, :]).to(tl.float32)
        weights = tl.where(token[:, None] >= first + PANEL, weights, unit)
        kept = tl.where(within[:, None] | within[None, :], 0.0, gram)
        gram = dot(panel, tl.trans(weights), kept, SPEC, SPLIT=True)
    return tl.where(token[:, None] <= token[None, :], gram, 0.0), spread
