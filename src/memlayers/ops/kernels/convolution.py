"""From projections to q, k and v in one pass: gather, convolution, SiLU and unit length.

The plain form is `ShortConvolution` and `activate` in layers/convolution.py. Each row of a tile
walks along its own run of rows, and keeps the last few in registers, so that each is read once.
"""

# A tuple's length depends on SIZE.
# mypy: disable-error-code="misc"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.rows import load_rows, look_up, sigmoid, silu_slope, store_rows
from memlayers.ops.kernels.tiles import INTERPRETED, kernel, prefetch_lines
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.modes import first_order_only

TILE = 1024  # elements
GROUP = constexpr(4)  # rows that are loaded at once
MOST_STEPS = 64
BUSY_PROGRAMS = 1500  # below this many, shorter runs fill a GPU better


class Part(NamedTuple):
    """q, k or v."""

    x: tensor  # its first channel in the projection
    token: tensor  # each row's place in x, or None
    out: tensor  # in the backward, the gradient of it
    dx: tensor
    dx_token: tensor


@triton.jit
def _prefetch_rows(
    x: tensor, row: tensor, length: tensor, left: tensor, STRIDE: constexpr, DIM: constexpr
) -> None:
    if not INTERPRETED:
        LINE: constexpr = 1024 // x.dtype.element_ty.primitive_bitwidth
        column = (
            tl.arange(0, triton.next_power_of_2((DIM + LINE - 1) // LINE))[None, None, :] * LINE
        )
        wanted = (row[:, :, None] < length) & (column < DIM) & (left > 2 * GROUP)
        prefetch_lines(x + row[:, :, None] * STRIDE + column, wanted.to(tl.int32))


@triton.jit
def _convolve_head(
    part: Part,
    shared: tl.tuple,
    sizes: tl.tuple,
    head: tensor,
    block: tensor,
    STRIDES: constexpr,
    FIRST: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    LENGTH: constexpr,
    FORM: constexpr,
) -> None:
    """One head of a part that starts at the convolution's channel FIRST, over a block of runs."""
    segment, history, taps, dtaps = shared
    length, period, steps = sizes
    RUNS: constexpr = FORM[0]
    CHANNELS: constexpr = FORM[1]
    SIZE: constexpr = FORM[2]
    BACKWARD: constexpr = dtaps is not None
    BLOCK: constexpr = triton.next_power_of_2(DIM)
    channel, inside = head * DIM + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < DIM
    zero = tl.zeros([RUNS, BLOCK], tl.float32)
    # All by lag: the taps and their gradients; earlier inputs, and their gradients so far.
    weights, dweights = (), ()
    inputs, dinputs = (), ()
    for lag in tl.static_range(SIZE):
        tap = tl.load(taps + (FIRST + channel) * SIZE + SIZE - 1 - lag, inside, other=0.0)
        weights = weights + (tap.to(tl.float32)[None, :],)
        dweights, inputs, dinputs = dweights + (zero,), inputs + (zero,), dinputs + (zero,)

    # A run starts early for the inputs that it needs, and ends late for the gradients.
    own = steps - (SIZE - 1) * (1 + BACKWARD)
    first = (block * RUNS + tl.arange(0, RUNS)).to(tl.int64) * own - (SIZE - 1)
    age = tl.zeros([RUNS], tl.int32)  # of a row within its segment, exact up to SIZE − 1
    if segment is None:
        age = ((first + period * SIZE - 1) % period).to(tl.int32)
    last = age - 1
    for start in tl.range(0, steps, GROUP, num_stages=1, disable_licm=True):
        loaded = ()
        coming = first[:, None] + (start + 2 * GROUP) + tl.arange(0, GROUP)[None, :]
        if part.token is None:
            _prefetch_rows(part.x + head * DIM, coming, length, steps - start, STRIDES[0], DIM)
        if BACKWARD:
            _prefetch_rows(part.out + head * DIM, coming, length, steps - start, HEADS * DIM, DIM)
        for i in tl.static_range(GROUP):
            row = first + start + i
            present = (row >= 0) & (row < length)
            at = part.x + look_up(part.token, row, present)[:, None] * STRIDES[0] + channel[None, :]
            x = tl.load(at, present[:, None] & inside[None, :], other=0.0)
            at = part.out + row[:, None] * (HEADS * DIM) + channel[None, :]
            dy = tl.load(at, present[:, None] & inside[None, :], other=0.0) if BACKWARD else x
            now = (
                last if segment is None else tl.load(segment + row, present, other=-1).to(tl.int32)
            )
            loaded = loaded + ((x, dy, now),)

        for i in tl.static_range(GROUP):
            row, step = first + start + i, start + i - (SIZE - 1)
            present = (row >= 0) & (row < length)
            x, dy, now = loaded[i]
            age = tl.where(age + 1 < period if segment is None else now == last, age + 1, 0)
            last, moved, z = now, (x.to(tl.float32),), x.to(tl.float32) * weights[0]
            for lag in tl.static_range(1, SIZE):
                before = zero
                if history is not None:
                    sequence = row // period if segment is None else now.to(tl.int64)
                    place = (sequence * (SIZE - 1) + SIZE - 1 - lag) * CHANNELS + FIRST
                    before = load_rows(history, place, present & (age == 0), channel, inside)
                moved = moved + (tl.where(age[:, None] > 0, inputs[lag - 1], before),)
                z += moved[lag] * weights[lag]
            inputs, gate = moved, sigmoid(z)
            y = z * gate
            if LENGTH is not None:
                shrink = tl.rsqrt(tl.sum(y * y, 1) + FORM[3])[:, None]
            if not BACKWARD:
                if LENGTH is not None:
                    y *= LENGTH * shrink
                store_rows(part.out, row * (HEADS * DIM), present & (step >= 0), channel, inside, y)
            else:
                dz = dy.to(tl.float32)
                if LENGTH is not None:
                    along = tl.sum(dz * y, 1)[:, None] * shrink * shrink
                    dz = (dz - y * along) * (LENGTH * shrink)
                dz *= silu_slope(z, gate)
                counted = tl.where((step >= 0) & (step < own), dz, 0.0)
                sums, moved = (dweights[0] + counted * inputs[0],), (dz * weights[0],)
                for lag in tl.static_range(1, SIZE):
                    sums = sums + (dweights[lag] + counted * inputs[lag],)
                    reached = dinputs[lag - 1] + dz * weights[lag]
                    moved = moved + (
                        tl.where((present & (age >= lag))[:, None], reached, dinputs[lag - 1]),
                    )
                dweights, dinputs, row = sums, moved, row - (SIZE - 1)
                done = (step >= SIZE - 1) & (row < length)
                place = look_up(part.dx_token, row, done) * STRIDES[1]
                store_rows(part.dx, place, done, channel, inside, dinputs[SIZE - 1])
    if BACKWARD:
        for lag in tl.static_range(SIZE):
            entry = (block.to(tl.int64) * CHANNELS + FIRST + channel) * SIZE + SIZE - 1 - lag
            tl.store(dtaps + entry, tl.sum(dweights[lag], 0), inside)


@triton.jit
def _copy_share(
    source: tensor, target: tensor, count: tensor, WIDTH: constexpr, STRIDE: constexpr
) -> None:
    """Copy this program's share of a contiguous [count, WIDTH] tensor to strided rows."""
    if WIDTH > 0:
        BLOCK: constexpr = min(triton.next_power_of_2(WIDTH), 1024)
        ROWS: constexpr = 4096 // BLOCK
        step = tl.num_programs(0) * ROWS
        for start in range(tl.program_id(0).to(tl.int64) * ROWS, count, step):
            for column in range(0, WIDTH, BLOCK):
                row, channel = start + tl.arange(0, ROWS), column + tl.arange(0, BLOCK)
                tile = load_rows(source, row * WIDTH, row < count, channel, channel < WIDTH)
                store_rows(target, row * STRIDE, row < count, channel, channel < WIDTH, tile)


@kernel
def convolve(
    by_token: tensor,
    by_row: tensor,
    token: tensor,
    qkv: tl.tuple,
    shared: tl.tuple,
    gradients: tl.tuple,
    others: tl.tuple,
    length: tensor,
    period: tensor,
    steps: tensor,
    SHAPE: constexpr,
    WIDTHS: constexpr,
    SLOTS: constexpr,
    FORM: constexpr,
) -> None:
    """The backward fills `gradients`: those of `by_token`, `by_row` and, with `by_row`, each row's
    q. It also copies in those of the `others`, which follow the convolution's channels.

    Without a segment for each row, sequences have `period` rows. SHAPE is Hk, D, H, m. WIDTHS has
    that of each projection, and then those of the others.
    """
    KEYS: constexpr = SHAPE[0] * SHAPE[1]
    dby_token, dby_row, dq_rows = gradients
    head = tl.program_id(0) % (2 * SHAPE[0] + SHAPE[2])
    block, sizes = tl.program_id(0) // (2 * SHAPE[0] + SHAPE[2]), (length, period, steps)
    STRIDE: constexpr = WIDTHS[0] if by_row is None else WIDTHS[1]
    if by_row is None:
        q = Part(by_token, token, qkv[0], dby_token, token)
        k = Part(
            by_token + KEYS, token, qkv[1], None if dby_token is None else dby_token + KEYS, token
        )
    else:
        q = Part(by_token, token, qkv[0], dq_rows, None)
        k = Part(by_row, None, qkv[1], dby_row, None)
    v = Part(k.x + KEYS, k.token, qkv[2], None if k.dx is None else k.dx + KEYS, k.dx_token)
    Q_STRIDES: constexpr = WIDTHS[0], WIDTHS[0] if by_row is None else KEYS
    STRIDES: constexpr = STRIDE, STRIDE
    if head < SHAPE[0]:
        _convolve_head(
            q, shared, sizes, head, block, Q_STRIDES, 0, SHAPE[0], SHAPE[1], SHAPE[1] ** -0.5, FORM
        )
    elif head < 2 * SHAPE[0]:
        head -= SHAPE[0]
        _convolve_head(k, shared, sizes, head, block, STRIDES, KEYS, SHAPE[0], SHAPE[1], 1.0, FORM)
    else:
        head -= 2 * SHAPE[0]
        _convolve_head(
            v, shared, sizes, head, block, STRIDES, 2 * KEYS, SHAPE[2], SHAPE[3], None, FORM
        )
    if others is not None:
        last = dby_token + (WIDTHS[0] - WIDTHS[3])
        _copy_share(others[0], last - WIDTHS[2], length // SLOTS, WIDTHS[2], WIDTHS[0])
        _copy_share(others[1], last, length // SLOTS, WIDTHS[3], WIDTHS[0])
        if by_row is not None:
            _copy_share(others[2], dby_row + (WIDTHS[1] - WIDTHS[4]), length, WIDTHS[4], WIDTHS[1])


def _run(
    inputs: Any, qkv: Any, eps: float, gradients: Tensors = (None,) * 3, others: Any = None
) -> Any:
    """Given the `gradients` to fill, this is the backward. It returns the shares of the taps'."""
    by_token, by_row, taps, history, segment, token = inputs
    (batch, period, key_heads, key_dim), (_, _, heads, dim) = qkv[0].shape, qkv[2].shape
    length, size, backward = batch * period, taps.shape[1], others is not None
    runs = max(TILE // rows.power_of_2(max(key_dim, dim)), 1)
    overlap, columns = (size - 1) * (1 + backward), 2 * key_heads + heads
    own = min(
        max(length * columns // (runs * BUSY_PROGRAMS), 2 * overlap, 1),
        max(MOST_STEPS - overlap, overlap),
    )
    steps = blocks(own + overlap, GROUP.value) * GROUP.value
    count = blocks(length, runs * (steps - overlap))
    dtaps = taps.new_empty(count, *taps.shape, dtype=torch.float32) if backward else None
    widths = (
        by_token.shape[1],
        0 if by_row is None else by_row.shape[1],
        *(x.shape[1] for x in others or ()),
    )
    tensors = (
        by_token,
        by_row,
        token,
        tuple(qkv),
        (segment, history, taps, dtaps),
        gradients,
        others,
    )
    constants = (
        (key_heads, key_dim, heads, dim),
        widths,
        length // by_token.shape[0],
        (runs, taps.shape[0], size, eps),
    )
    rows.launch(convolve, count * columns, *tensors, length, period, steps, *constants)
    return dtaps


@opaque
def convolve_forward(
    by_token: Tensor,
    by_row: Tensor | None,
    taps: Tensor,
    history: Tensor | None,
    segment: Tensor | None,
    token: Tensor | None,
    shape: list[int],
    eps: float,
) -> Tensors:
    qkv = tuple(by_token.new_empty(shape[:2] + shape[i : i + 2]) for i in (2, 2, 4))
    _run((by_token, by_row, taps, history, segment, token), qkv, eps)
    return qkv


@opaque
def convolve_backward(
    by_token: Tensor,
    by_row: Tensor | None,
    taps: Tensor,
    history: Tensor | None,
    segment: Tensor | None,
    token: Tensor | None,
    inverse: Tensor | None,
    doutputs: list[Tensor],
    eps: float,
) -> Tensors:
    dby_token, dby_row, dq_rows = torch.empty_like(by_token), None, None
    if by_row is not None:
        dby_row = torch.empty_like(by_row)
        dq_rows = by_row.new_empty(by_row.shape[0], doutputs[0].shape[2] * doutputs[0].shape[3])
    inputs, gradients = (
        (by_token, by_row, taps, history, segment, token),
        (dby_token, dby_row, dq_rows),
    )
    dtaps = _run(inputs, doutputs[:3], eps, gradients, tuple(doutputs[3:]))
    if dq_rows is not None and inverse is not None:
        rows.collect(dq_rows, inverse, dby_token)
    return dby_token, dby_row, rows.add_up(dtaps, taps.dtype)


class Convolve(torch.autograd.Function):
    """Returns q, k and v, and then the projections' other parts. `shape` is B, T, Hk, D, H, m.

    `by_token` starts with q, k and v; or with q alone, if `by_row` starts with k and v. `widths`
    has the parts of each. Passing the others through here lets the backward write each
    projection's gradient once, where autograd would join it from pieces.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        *tensors, inverse, shape, widths, ctx.eps = args
        ctx.save_for_backward(*tensors, inverse)
        others = [
            tensors[source].narrow(1, sum(own[:index]), own[index])
            for source, own in enumerate(widths)
            for index in range(1, len(own))
        ]
        if torch.compiler.is_compiling():  # a traced function may not return views of its inputs
            others = [part.clone() for part in others]
        return *convolve_forward(*tensors, shape, ctx.eps), *others

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *doutputs: Tensor) -> Tensors:
        gradients = convolve_backward(*ctx.saved_tensors, list(contiguous(*doutputs)), ctx.eps)
        return *gradients, *(None,) * 7
