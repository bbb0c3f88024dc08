"""A chunk's triangular systems, on the device."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK
from memlayers.ops.kernels.products import dot, two_parts, with_diagonal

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
        joined = solve_dot(solve_dot(inverse, overlap, SPEC), inverse, SPEC)
        inverse = tl.where(apart >> level == 1, (-joined).to(inverse.dtype), inverse)
    return inverse


@triton.jit
def fit_rows(x: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    """x as the other operand of a solve, and the scale of each row that brings it into range.

    When a chunk repeats a key, its writes cancel but their rounding errors add up. In bfloat16 they
    would add up to more than the tolerance, so products with a solve take float16.
    """
    if SPEC.float32:
        return x.to(tl.float32), 1.0
    else:
        largest = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
        return (x * (1.0 / largest)).to(tl.float16), largest


@triton.jit
def solve_dot(a: tensor, b: tensor, SPEC: constexpr) -> tensor:
    return dot(a, b, None, SPEC) if SPEC.float32 else tl.dot(a.to(tl.float16), b)


@triton.jit
def times_solve(x: tensor, solve: tensor, SPEC: constexpr) -> tensor:
    x, scale = fit_rows(x, SPEC)
    return solve_dot(x, solve, SPEC) * scale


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
def eliminate(
    pivot_rows: tensor, rows: tensor, obs_var: tensor, floor: tensor
) -> tuple[tensor, tensor, tensor]:
    """Eliminate a panel's pivots from its later columns. Returns those, the same over their pivots,
    and the spreads.

    The axes are groups of rows, the rows of a group, and the columns. Every group has its own copy
    of the pivots' rows, within one warp. So no pivot waits for a barrier: each gather is one
    shuffle.
    """
    lane = tl.arange(0, PANEL)[None, :]
    block, rest = columns_of(pivot_rows), columns_of(rows)
    spread, done, weights = floor, (), ()
    for j in tl.static_range(PANEL):
        floored = tl.maximum(block[0], floor, tl.PropagateNan.ALL)
        spread = tl.where(lane == j, floored, spread)
        precision = tl.gather(
            1.0 / (floored + obs_var), tl.full([rows.shape[0], PANEL], j, tl.int32), 1
        )
        block_weight, weight = block[0] * precision, rest[0] * precision
        done, weights = done + (rest[0],), weights + (weight,)
        new_block, new_rest = (), ()
        for i in tl.static_range(1, PANEL - j):
            overlap = tl.gather(block[0], tl.full([rows.shape[0], PANEL], j + i, tl.int32), 1)
            new_block = new_block + (block[i] - overlap * block_weight,)
            new_rest = new_rest + (rest[i] - overlap * weight,)
        block, rest = new_block, new_rest
    return stack_of(done), stack_of(weights), spread


@triton.jit
def side_by_side(x: tensor, SPEC: constexpr, LEFT: constexpr) -> tensor:
    """Lay the copies of a panel side by side, as an operand of one product that splits both.

    The four copies take the four pairs of high and low parts. In float32, the first takes it all.
    """
    COPIES: constexpr = x.shape[0] * PANEL // CHUNK
    x = tl.permute(tl.reshape(x, [COPIES, CHUNK, PANEL]), 1, 0, 2)
    copy = tl.arange(0, COPIES)[None, :, None]
    if SPEC.float32:
        high, low = x, tl.zeros_like(x)
    else:
        high, low = two_parts(x)
    if COPIES == 4:
        x = tl.where((copy % 2 if LEFT else copy // 2) == 0, high, low)
    elif LEFT:
        x = tl.where(copy == 0, high, low)
        x = tl.permute(tl.join(x, x), 0, 3, 1, 2)
    else:
        x = tl.permute(tl.join(high, low), 0, 3, 1, 2)
    return tl.reshape(x, [CHUNK, CHUNK])


@triton.jit
def factor_gram(
    gram: tensor, obs_vars: tensor, floors: tensor, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """Factor gram + diag(obs_var) = L diag(spread + obs_var) Lᵀ, and return L⁻ᵀ and the spread.

    Only the lower triangle is read. `obs_vars` and `floors` point at a number for each token; the
    floor bounds the spread from below, as exact arithmetic does.

    The column operations that make the matrix triangular turn the identity into L⁻ᵀ. One tile holds
    both: rows of L⁻ᵀ above the current pivot, and rows of the matrix below.
    """
    PANELS: constexpr = CHUNK // PANEL
    token = tl.arange(0, CHUNK)
    # Each half of a warp takes a group of rows, so the groups come in several copies.
    GROUPS: constexpr = 2 * SPEC.warps
    group = tl.arange(0, GROUPS)[:, None, None] % PANELS
    lane = tl.arange(0, PANEL)[None, :, None]
    column = tl.arange(0, PANEL)[None, None, :]
    spread = tl.zeros([GROUPS, PANEL], tl.float32)
    for index in tl.range(PANELS, disable_licm=True):
        pivots = tl.broadcast_to(tl.arange(0, PANEL)[None, :] + index * PANEL, [GROUPS, PANEL])
        obs_var, floor = tl.load(obs_vars + pivots), tl.load(floors + pivots)

        # Choose between the panels that one thread holds, and fetch the rest by address.
        even, odd = tl.split(tl.permute(tl.reshape(gram, [CHUNK, 2, 2, PANEL]), 1, 3, 0, 2))
        two_panels = tl.where(index % 2 == 0, even, odd)
        at = (column + index // 2 * PANEL) * CHUNK + lane
        pivot_rows = pick(two_panels, at + index * PANEL + 0 * group)
        rows = pick(two_panels, at + group * PANEL)
        # The pivots' own rows become rows of the inverse, which start as the identity.
        unit = (group * PANEL + lane == column + index * PANEL).to(tl.float32)
        rows, weights, found = eliminate(
            pivot_rows, tl.where(group == index, unit, rows), obs_var, floor
        )
        spread = tl.where(tl.arange(0, GROUPS)[:, None] == index, found, spread)

        # One product puts the panel back, and takes it out of the later columns.
        weights = side_by_side(tl.where(group > index, -weights, unit), SPEC, False)
        within = token // PANEL == index
        gram = tl.where(within[:, None] | within[None, :], 0.0, gram)
        gram = dot(side_by_side(rows, SPEC, True), tl.trans(weights), gram, SPEC)
    return tl.where(token[:, None] <= token[None, :], gram, 0.0), pick(spread, token)
