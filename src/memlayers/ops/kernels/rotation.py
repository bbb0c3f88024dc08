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

from memlayers.ops.backend import Turned
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import CHUNK, Chunk, chunk_of, find_chunk, find_piece
from memlayers.ops.kernels.launch import Pack, Tensors, contiguous, opaque, total_of_group
from memlayers.ops.kernels.tiles import (
    kernel,
    load_keys,
    load_state,
    only_if,
    state_tile,
    store_keys,
    token_tile,
)
from memlayers.ops.kernels.tiling import Spec

TURN = constexpr(2 * math.pi)
MOST_PIECES = 256


@triton.jit
def pairs_of(tile: tensor) -> tuple[tensor, tensor]:
    return tl.split(tl.reshape(tile.to(tl.float32), [tile.shape[0], tile.shape[1] // 2, 2]))


@triton.jit
def torque_of(x: tensor, dx: tensor) -> tensor:
    """The gradient of an angle that each pair of x is turned back by."""
    even, odd = pairs_of(x)
    deven, dodd = pairs_of(dx)
    return deven * odd - dodd * even


@triton.jit
def pairs_at(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    """The first row of `angle_tile`."""
    pairs = start // 2 + tl.arange(0, SPEC.key_tile // 2)
    first = x + (chunk.token * SPEC.heads + chunk.head) * (SPEC.key_dim // 2)
    return first + pairs, pairs < SPEC.key_dim // 2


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
                even, odd = pairs_of(
                    load_keys(sources[i], chunk, start, SPEC, 1 if BACKWARD else SPEC.group)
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
def twist_gradients(
    history: tensor,
    dhistory: tensor,
    dinitial: tensor,
    dtwist_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SIDES: constexpr,
) -> None:
    """The torque on the state before a chunk, stored at its first token. P turns on two SIDES."""
    piece = find_piece(tl.program_id(0), CHUNK, cu_seqlens, sequences, length, SPEC)
    if piece.left <= 0:
        return
    chunk = chunk_of(piece, 0, SPEC)
    SIZE: constexpr = SPEC.key_dim * SPEC.value_dim
    before = dhistory + (chunk.entry - SPEC.heads) * SIZE
    if piece.index == 0:
        before = dinitial + (piece.sequence * SPEC.heads + piece.head) * SIZE
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        torque = tl.zeros([SPEC.value_tile, SPEC.key_tile // 2], tl.float32)
        for row in range(0, SPEC.value_dim, SPEC.value_tile):
            at, mask = state_tile(before, 0, row, start, SPEC.value_dim, SPEC)
            torque += torque_of(
                load_state(history, chunk, row, start, SPEC), tl.load(at, mask, other=0.0)
            )
        first, inside = pairs_at(dtwist_out, chunk, start, SPEC)
        tl.store(first, -SIDES * tl.sum(torque, 0), inside)


@kernel
def angle_gradients(
    turned: tl.tuple,
    dturned: tl.tuple,
    dtwist: tensor,
    dangle_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """A token's angle turns all that follows it, so its gradient is the sum of their torques.

    Those cancel, but their rounding errors would grow with the length. So each chunk starts from
    the exact value at its first token, and spreads out what it then misses the next chunk's by.
    """
    start = tl.program_id(0) % SPEC.key_tiles * SPEC.key_tile
    chunk = find_chunk(tl.program_id(0) // SPEC.key_tiles, cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    torque = tl.zeros([CHUNK, SPEC.key_tile // 2], tl.float32)
    for i in tl.static_range(2):
        torque += torque_of(
            load_keys(turned[i], chunk, start, SPEC), load_keys(dturned[i], chunk, start, SPEC)
        )
    first, inside = pairs_at(dtwist, chunk, start, SPEC)
    exact = tl.load(first, inside, other=0.0)
    missed = tl.zeros_like(exact)
    if chunk.left > CHUNK:
        following = tl.load(first + CHUNK * SPEC.heads * (SPEC.key_dim // 2), inside, other=0.0)
        missed = exact - tl.sum(torque, 0) - following
    torque += missed[None, :] * (1 / CHUNK)
    at, mask = angle_tile(dangle_out, chunk, start, SPEC)
    tl.store(at, exact[None, :] - tl.cumsum(torque, 0) + torque, mask)


def _spec(k: Tensor, angle: Tensor) -> Spec:
    heads, key_heads, key_dim = map(int, (angle.shape[2], *k.shape[2:]))
    return Spec(heads, heads // key_heads, key_dim, 0, False, False)


def _turn(
    pack: Pack, spec: Spec, angle: Tensor, sources: Tensors, targets: Tensors, whole: Tensor | None
) -> None:
    if pack.traced:
        return
    size = tiling.CHUNK * max(4, -(-pack.length // (tiling.CHUNK * MOST_PIECES)))
    programs = pack.pieces(size) * spec.key_tiles
    totals = angle.new_empty(programs, spec.heads, spec.key_tile // 2, dtype=torch.float64)
    pack.run(turn_pairs, programs, spec, None, angle, totals, None, None, size, BACKWARD=False)
    args = sources, angle, totals, targets, whole, size
    pack.run(turn_pairs, programs, spec, *args, BACKWARD=whole is None)


def twist_gradient(
    pack: Pack, spec: Spec, history: Tensor, dhistory: Tensor, dinitial: Tensor, sides: int
) -> Tensor:
    """A pass's gradient of `Turned.twist`, at each chunk's first token. No other is read."""
    dtwist = pack.like.new_zeros(
        *pack.like.shape[:2], spec.heads, spec.key_dim // 2, dtype=torch.float32
    )
    args = history, dhistory, dinitial.mT.to(history.dtype).contiguous(), dtwist
    pack.run(twist_gradients, pack.pieces(tiling.CHUNK), tiling.square(spec), *args, SIDES=sides)
    return dtwist


@opaque
def turn_forward(q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None) -> Tensors:
    pack, heads = Pack.of(k, cu_seqlens), angle.shape[2]
    turned = tuple(pack.per_token(heads, k.shape[3], dtype=k.dtype) for _ in range(2))
    whole = pack.per_sequence(*angle.shape[2:])
    _turn(pack, _spec(k, angle), angle, (q, k), turned, whole)
    return *turned, whole


@opaque
def turn_backward(
    q: Tensor,
    k: Tensor,
    angle: Tensor,
    cu_seqlens: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dtwist: Tensor,
    group: int,
) -> Tensors:
    pack, spec = Pack.of(k, cu_seqlens), _spec(k, angle)
    dsources = tuple(pack.per_token(*k.shape[2:], dtype=k.dtype) for _ in range(2))
    _turn(pack, spec, angle, (dq, dk), dsources, None)
    dangle, programs = pack.gradient_of(angle), pack.pieces(tiling.CHUNK) * spec.key_tiles
    pack.run(angle_gradients, programs, spec, (q, k), (dq, dk), dtwist, dangle)
    return *(total_of_group(x, group) for x in dsources), dangle


class _TurnBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None
    ) -> Tensors:
        ctx.group = angle.shape[2] // k.shape[2]
        q, k, whole = turn_forward(q, k, angle, cu_seqlens)
        ctx.save_for_backward(q, k, angle, cu_seqlens)
        ctx.mark_non_differentiable(whole)  # the twist's gradient already holds the final state's
        return q, k, whole, whole.new_zeros(()).expand(angle.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, _: Tensor, dtwist: Tensor) -> Tensors:
        return *turn_backward(*ctx.saved_tensors, *contiguous(dq, dk, dtwist), ctx.group), None


def turn_back(q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None) -> Turned:
    """See `Backend.turn_back`."""
    return Turned(*_TurnBack.apply(*contiguous(q, k, angle, cu_seqlens)))
