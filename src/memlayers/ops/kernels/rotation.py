"""The change of frame that turns rotating dynamics into plain decay.

Running sums of angles are kept in float64 and wrapped, so that they do not drift on long inputs.
Each direction is two launches of one kernel: the first only totals each piece of a sequence, and
the second starts each piece from the totals of the others.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import CHUNK, Chunk, chunk_of, find_piece
from memlayers.ops.kernels.launch import Pack, Tensors, contiguous, opaque, total_of_group
from memlayers.ops.kernels.tiles import kernel, load_keys, only_if, store_keys, token_tile
from memlayers.ops.kernels.tiling import Spec

TURN = constexpr(2 * math.pi)
MOST_PIECES = 256


@triton.jit
def load_pairs(
    x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr, SHARED_BY: constexpr
) -> tuple[tensor, tensor]:
    tile = load_keys(x, chunk, start, SPEC, SHARED_BY).to(tl.float32)
    return tl.split(tl.reshape(tile, [CHUNK, SPEC.key_tile // 2, 2]))


@triton.jit
def angle_tile(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    return token_tile(x, chunk, start // 2, SPEC.heads, 1, SPEC.key_dim // 2, SPEC.key_tile // 2)


@triton.jit
def wrapped(angle: tensor) -> tensor:
    turn = tl.full([], TURN, tl.float64)
    return (angle - turn * tl.floor(angle * (1 / turn) + 0.5)).to(tl.float32)


@kernel
def turn_pairs(
    sources: tl.tuple,
    angle: tensor,
    totals: tensor,
    targets: tl.tuple,
    whole_out: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    """Turn each source back by the running angle; or, BACKWARD, turn its gradient forward."""
    program = tl.program_id(0) // SPEC.key_tiles
    start = tl.program_id(0) % SPEC.key_tiles * SPEC.key_tile
    piece = find_piece(program, piece_size, cu_seqlens, sequences, length, SPEC)
    if piece.left < 0:
        return
    PAIRS: constexpr = SPEC.key_tiles * SPEC.key_tile // 2
    pairs = start // 2 + tl.arange(0, SPEC.key_tile // 2)
    totals += program.to(tl.int64) * PAIRS + pairs
    before = tl.zeros([SPEC.key_tile // 2], tl.float64)
    if targets is not None:
        for back in range(piece.index):
            before += tl.load(totals - (back + 1) * (SPEC.heads * PAIRS))
    for index in range(tl.cdiv(tl.minimum(piece.left, piece_size), CHUNK)):
        chunk = chunk_of(piece, index, SPEC)
        at, mask = angle_tile(angle, chunk, start, SPEC)
        steps = tl.load(at, mask, other=0.0).to(tl.float64)
        if targets is not None:
            running = wrapped(before[None, :] + tl.cumsum(steps, 0))
            cos, sin = tl.cos(running), tl.sin(running if BACKWARD else -running)
            for i in tl.static_range(2):
                even, odd = load_pairs(
                    sources[i], chunk, start, SPEC, 1 if BACKWARD else SPEC.group
                )
                turned = tl.interleave(cos * even - sin * odd, sin * even + cos * odd)
                store_keys(targets[i], chunk, start, turned, SPEC)
        before += tl.sum(steps, 0)
    if targets is None:
        tl.store(totals, before)
    elif whole_out is not None:
        whole = whole_out + (piece.sequence * SPEC.heads + piece.head) * (SPEC.key_dim // 2) + pairs
        tl.store(
            whole, wrapped(before), only_if(piece.left <= piece_size, pairs < SPEC.key_dim // 2)
        )


@kernel
def angle_gradients(
    turned: tl.tuple,
    dturned: tl.tuple,
    dwhole: tensor,
    totals: tensor,
    dangle_out: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """A token's angle turns all that follows it: sum their torques."""
    program = tl.program_id(0) // SPEC.key_tiles
    start = tl.program_id(0) % SPEC.key_tiles * SPEC.key_tile
    piece = find_piece(program, piece_size, cu_seqlens, sequences, length, SPEC)
    if piece.left <= 0:
        return
    PAIRS: constexpr = SPEC.key_tiles * SPEC.key_tile // 2
    pairs = start // 2 + tl.arange(0, SPEC.key_tile // 2)
    totals += program.to(tl.int64) * PAIRS + pairs
    after = tl.zeros([SPEC.key_tile // 2], tl.float32)
    if dangle_out is not None:
        whole = dwhole + (piece.sequence * SPEC.heads + piece.head) * (SPEC.key_dim // 2) + pairs
        after = tl.load(whole, pairs < SPEC.key_dim // 2, other=0.0)
        for ahead in range(1, tl.cdiv(piece.left, piece_size)):
            after += tl.load(totals + ahead * (SPEC.heads * PAIRS))
    chunks = tl.cdiv(tl.minimum(piece.left, piece_size), CHUNK)
    for step in range(chunks):
        chunk = chunk_of(piece, chunks - 1 - step, SPEC)
        torque = tl.zeros([CHUNK, SPEC.key_tile // 2], tl.float32)
        for i in tl.static_range(2):
            even, odd = load_pairs(turned[i], chunk, start, SPEC, 1)
            deven, dodd = load_pairs(dturned[i], chunk, start, SPEC, 1)
            torque += deven * odd - dodd * even
        after += tl.sum(torque, 0)
        if dangle_out is not None:
            at, mask = angle_tile(dangle_out, chunk, start, SPEC)
            tl.store(at, after[None, :] - tl.cumsum(torque, 0) + torque, mask)
    if dangle_out is None:
        tl.store(totals, after)


def _plan(
    pack: Pack, k: Tensor, angle: Tensor, dtype: torch.dtype
) -> tuple[Spec, int, int, Tensor]:
    """The kernels' constants, the size of a piece, the programs a head, and room for the totals."""
    heads = angle.shape[2]
    spec = Spec(heads, heads // k.shape[2], k.shape[3], 0, False, False)
    spec = tiling.square(spec)
    size = tiling.CHUNK * max(4, -(-pack.length // (tiling.CHUNK * MOST_PIECES)))
    shape = pack.pieces(size), heads, spec.key_tiles * spec.key_tile // 2
    return spec, size, shape[0] * spec.key_tiles, k.new_empty(shape, dtype=dtype)


def _turn(
    pack: Pack, k: Tensor, angle: Tensor, sources: Tensors, targets: Tensors, whole: Tensor | None
) -> None:
    spec, size, programs, totals = _plan(pack, k, angle, torch.float64)
    pack.run(turn_pairs, programs, spec, None, angle, totals, None, None, size, BACKWARD=False)
    args = sources, angle, totals, targets, whole, size
    pack.run(turn_pairs, programs, spec, *args, BACKWARD=whole is None)


@opaque
def turn_forward(q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None) -> Tensors:
    pack, heads = Pack.of(k, cu_seqlens), angle.shape[2]
    turned = tuple(pack.per_token(heads, k.shape[3], dtype=k.dtype) for _ in range(2))
    whole = pack.per_sequence(*angle.shape[2:])
    if not pack.traced:
        _turn(pack, k, angle, (q, k), turned, whole)
    return *turned, whole


@opaque
def turn_backward(
    q: Tensor,
    k: Tensor,
    angle: Tensor,
    cu_seqlens: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dwhole: Tensor,
    group: int,
) -> Tensors:
    pack = Pack.of(k, cu_seqlens)
    dsources = tuple(pack.per_token(*k.shape[2:], dtype=k.dtype) for _ in range(2))
    dangle = pack.per_token(*angle.shape[2:], dtype=angle.dtype)
    if not pack.traced:
        _turn(pack, k, angle, (dq, dk), dsources, None)
        spec, size, programs, totals = _plan(pack, k, angle, torch.float32)
        for out in (None, dangle):
            pack.run(angle_gradients, programs, spec, (q, k), (dq, dk), dwhole, totals, out, size)
    return *(total_of_group(x, group) for x in dsources), dangle


class _TurnBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None
    ) -> Tensors:
        ctx.group = angle.shape[2] // k.shape[2]
        q, k, whole = turn_forward(q, k, angle, cu_seqlens)
        ctx.save_for_backward(q, k, angle, cu_seqlens)
        return q, k, whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor) -> Tensors:
        return *turn_backward(*ctx.saved_tensors, *contiguous(*output_gradients), ctx.group), None


def turn_back(
    q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """See `Backend.turn_back`."""
    return _TurnBack.apply(*contiguous(q, k, angle, cu_seqlens))
