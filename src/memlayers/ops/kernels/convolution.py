"""From projections to q, k and v in one pass: gather, convolution, SiLU and unit length.

The plain form is `ShortConvolution` and `activate` in layers/convolution.py.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.rows import load_rows, look_up, sigmoid, silu_slope, store_rows
from memlayers.ops.kernels.tiles import CHUNK, kernel, prefetch

TILE = constexpr(1024)  # elements


@triton.jit
def _convolve_head(
    x: tensor,
    token: tensor,
    out: tensor,
    shared: tl.tuple,
    head: tensor,
    first_row: tensor,
    length: tensor,
    STRIDE: constexpr,
    FIRST: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    LENGTH: constexpr,
    EPS: constexpr,
    CHANNELS: constexpr,
    SIZE: constexpr,
) -> None:
    """One head of q, k or v, whose part starts at channel FIRST, over a chunk of rows.

    In the backward, `out` is the output's gradient, and `dz` gets that of the convolution's.
    """
    segment, cu_seqlens, history, taps, dz, dtaps = shared
    BLOCK: constexpr = triton.next_power_of_2(DIM)
    ROWS: constexpr = min(max(TILE // BLOCK, 1), CHUNK)
    channel, inside = head * DIM + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < DIM
    left = tl.minimum(length - first_row, CHUNK).to(tl.int32)
    if token is None:
        prefetch(x, first_row * STRIDE + head * DIM, left, STRIDE, DIM)
    if dz is not None:
        prefetch(out, (first_row * HEADS + head) * DIM, left, HEADS * DIM, DIM)
    weights, dweights = (), ()
    for lag in tl.static_range(SIZE):
        tap = tl.load(taps + (SIZE - 1 - lag) * CHANNELS + FIRST + channel, inside, other=0.0)
        weights = weights + (tap.to(tl.float32)[None, :],)
        dweights = dweights + (tl.zeros([ROWS, BLOCK], tl.float32),)

    for start in tl.range(0, left, ROWS, num_stages=1):
        row = first_row + start + tl.arange(0, ROWS)
        present = row < length
        if dz is not None:  # early, so that it arrives while the rest is computed
            dy = load_rows(out, row * (HEADS * DIM), present, channel, inside)
        own = tl.load(segment + row, present, other=-1).to(tl.int32)
        z, inputs = tl.zeros([ROWS, BLOCK], tl.float32), ()
        for lag in tl.static_range(SIZE):
            earlier = tl.load(segment + row - lag, present & (row >= lag), other=-2)
            seen = present if lag == 0 else earlier.to(tl.int32) == own
            tile = load_rows(x, look_up(token, row - lag, seen) * STRIDE, seen, channel, inside)
            if history is not None and lag > 0:
                time = row - lag - tl.load(cu_seqlens + own, present, other=0)
                at = ((own.to(tl.int64) + 1) * (SIZE - 1) + time) * CHANNELS + FIRST
                tile += load_rows(history, at, present & (time < 0), channel, inside)
            z += tile * weights[lag]
            inputs = inputs + (tile,)
        gate = sigmoid(z)
        y = z * gate
        if LENGTH is not None:
            shrink = tl.rsqrt(tl.sum(y * y, 1) + EPS)[:, None]
        if dz is None:
            if LENGTH is not None:
                y *= LENGTH * shrink
            store_rows(out, row * (HEADS * DIM), present, channel, inside, y)
        else:
            if LENGTH is not None:
                dy = (dy - y * (tl.sum(dy * y, 1)[:, None] * shrink * shrink)) * (LENGTH * shrink)
            dy *= silu_slope(z, gate)
            store_rows(dz, row * CHANNELS + FIRST, present, channel, inside, dy)
            sums = ()
            for lag in tl.static_range(SIZE):
                sums = sums + (dweights[lag] + dy * inputs[lag],)
            dweights = sums
    if dz is not None:
        for lag in tl.static_range(SIZE):
            entry = (first_row // CHUNK * SIZE + SIZE - 1 - lag) * CHANNELS + FIRST
            tl.store(dtaps + entry + channel, tl.sum(dweights[lag], 0), inside)


@kernel
def convolve(
    q_in: tensor,
    kv_in: tensor,
    q_token: tensor,
    kv_token: tensor,
    qkv: tl.tuple,
    shared: tl.tuple,
    length: tensor,
    Q_STRIDE: constexpr,
    KV_STRIDE: constexpr,
    KEY_HEADS: constexpr,
    KEY_DIM: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    EPS: constexpr,
    SIZE: constexpr,
) -> None:
    KEYS: constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: constexpr = 2 * KEYS + HEADS * DIM
    head = tl.program_id(0) % (2 * KEY_HEADS + HEADS)
    row = (tl.program_id(0) // (2 * KEY_HEADS + HEADS)).to(tl.int64) * CHUNK
    # fmt: off
    if head < KEY_HEADS:
        _convolve_head(q_in, q_token, qkv[0], shared, head, row, length,
                       Q_STRIDE, 0, KEY_HEADS, KEY_DIM, KEY_DIM**-0.5, EPS, CHANNELS, SIZE)
    elif head < 2 * KEY_HEADS:
        _convolve_head(kv_in, kv_token, qkv[1], shared, head - KEY_HEADS, row, length,
                       KV_STRIDE, KEYS, KEY_HEADS, KEY_DIM, 1.0, EPS, CHANNELS, SIZE)
    else:
        _convolve_head(kv_in + KEYS, kv_token, qkv[2], shared, head - 2 * KEY_HEADS, row, length,
                       KV_STRIDE, 2 * KEYS, HEADS, DIM, None, EPS, CHANNELS, SIZE)
    # fmt: on


def _run(
    by_token: Tensor,
    by_row: Tensor | None,
    token: Tensor | None,
    qkv: Any,
    shared: Any,
    eps: float,
) -> None:
    (length,), (key_heads, key_dim), (heads, dim) = (
        shared[0].shape,
        qkv[0].shape[2:],
        qkv[2].shape[2:],
    )
    kv_in = by_token[:, key_heads * key_dim :] if by_row is None else by_row
    inputs = by_token, kv_in, token, token if by_row is None else None, tuple(qkv), shared, length
    shape = by_token.stride(0), kv_in.stride(0), key_heads, key_dim, heads, dim
    programs = rows.blocks(length, CHUNK.value) * (2 * key_heads + heads)
    rows.launch(convolve, programs, *inputs, *shape, eps, shared[3].shape[0])


@opaque
def convolve_forward(
    by_token: Tensor,
    by_row: Tensor | None,
    taps: Tensor,
    history: Tensor | None,
    token: Tensor | None,
    segment: Tensor,
    cu_seqlens: Tensor,
    shape: list[int],
    eps: float,
) -> Tensors:
    qkv = tuple(by_token.new_empty(shape[:2] + shape[i : i + 2]) for i in (2, 2, 4))
    shared = segment, cu_seqlens, history, taps, None, None
    _run(by_token, by_row, token, qkv, shared, eps)
    return qkv


@opaque
def convolve_backward(
    by_token: Tensor,
    by_row: Tensor | None,
    taps: Tensor,
    history: Tensor | None,
    token: Tensor | None,
    segment: Tensor,
    cu_seqlens: Tensor,
    inverse: Tensor | None,
    dqkv: list[Tensor],
    eps: float,
) -> Tensors:
    """The projections' gradients are written only in the columns that the convolution read."""
    dz = by_token.new_empty(segment.shape[0], taps.shape[1])
    chunks = rows.blocks(segment.shape[0], CHUNK.value)
    dtaps = taps.new_empty(chunks, *taps.shape, dtype=torch.float32)
    shared = segment, cu_seqlens, history, taps, dz, dtaps
    _run(by_token, by_row, token, dqkv, shared, eps)
    split = taps.shape[1] if by_row is None else dqkv[0].shape[2] * dqkv[0].shape[3]
    dby_token, dby_row = torch.empty_like(by_token), None
    rows.collect(dz[:, :split], inverse, segment, taps, dby_token[:, :split])
    if by_row is not None:
        dby_row, width = torch.empty_like(by_row), taps.shape[1] - split
        rows.collect(dz[:, split:], None, segment, taps[:, split:], dby_row[:, :width])
    return dby_token, dby_row, dtaps.sum(0)


class Convolve(torch.autograd.Function):
    """Returns q, k and v, and then the projections' other parts. `shape` is B, T, Hk, D, H, m.

    `by_token` starts with q, k and v; or with q alone, if `by_row` starts with k and v. `widths`
    has the parts of each. Passing the others through here lets the backward write each
    projection's gradient once, where autograd would join it from pieces.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        *tensors, inverse, shape, ctx.widths, ctx.eps = args
        ctx.save_for_backward(*tensors, inverse)
        others = _other_parts(tensors, ctx.widths)
        if torch.compiler.is_compiling():  # a traced function may not return views of its inputs
            others = [part.clone() for part in others]
        return *convolve_forward(*tensors, shape, ctx.eps), *others

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *doutputs: Tensor) -> Tensors:
        gradients = convolve_backward(*ctx.saved_tensors, list(contiguous(*doutputs[:3])), ctx.eps)
        for part, gradient in zip(_other_parts(gradients, ctx.widths), doutputs[3:], strict=True):
            part.copy_(gradient)
        return *gradients, *(None,) * 8


def _other_parts(projections: Any, widths: list[list[int]]) -> list[Tensor]:
    return [
        projections[source].narrow(1, sum(own[:index]), own[index])
        for source, own in enumerate(widths)
        for index in range(1, len(own))
    ]


@opaque
def sum_rows(x: Tensor, inverse: Tensor, slots: int) -> Tensors:
    """The sum of each token's rows: the gradient of copying tokens to rows."""
    out = x.new_empty(x.shape[0] // slots, x.shape[1])
    rows.collect(x.contiguous(), inverse, None, None, out)
    return (out,)
