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
from triton.language import constexpr, tensor

from memlayers.ops.backend import Turned
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import CHUNK, chunk_of, find_piece
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.pack import Pack, total_of_group
from memlayers.ops.kernels.tiles import (
    kernel,
    load_keys,
    only_if,
    store_keys,
)
from memlayers.ops.kernels.tiling import Spec
from memlayers.ops.kernels.twist import angle_tile, pairs_of
from memlayers.ops.modes import first_order_only
from memlayers.ops.types import Inputs

TURN = constexpr(2 * math.pi)
MOST_PIECES = 256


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
                even, odd = pairs_of(load_keys(sources[i], chunk, start, SPEC, SPEC.group))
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


@opaque
def turn_both(
    q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None, backward: bool
) -> Tensors:
    """q and k turned back, and each sequence's whole angle; or their gradients turned forward."""
    pack, spec = Pack.of(k, cu_seqlens), Spec.of(k, angle.shape[2], 0, None, False)
    turned = tuple(pack.per_token(spec.heads, spec.key_dim, dtype=k.dtype) for _ in range(2))
    whole = None if backward else pack.per_sequence(*angle.shape[2:])
    if not pack.traced:
        size = tiling.CHUNK * max(4, tiling.blocks(pack.length, tiling.CHUNK * MOST_PIECES))
        programs = pack.pieces(size) * spec.key_tiles
        totals = angle.new_empty(programs, spec.heads, spec.key_tile // 2, dtype=torch.float64)
        pack.run(turn_pairs, programs, spec, None, angle, totals, None, None, size, BACKWARD=False)
        args = (q, k), angle, totals, turned, whole, size
        pack.run(turn_pairs, programs, spec, *args, BACKWARD=backward)
        pack.clear_margins(*turned)
    return *turned, whole


class _TurnBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, angle: Tensor, cu_seqlens: Tensor | None
    ) -> Tensors:
        ctx.group = angle.shape[2] // k.shape[2]
        q, k, whole = turn_both(q, k, angle, cu_seqlens, False)
        ctx.save_for_backward(angle, cu_seqlens)
        ctx.mark_non_differentiable(whole)
        return q, k, whole

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dq: Tensor, dk: Tensor, _: Tensor) -> Tensors:
        dq, dk, _ = turn_both(*contiguous(dq, dk), *ctx.saved_tensors, True)
        return total_of_group(dq, ctx.group), total_of_group(dk, ctx.group), None, None


def turn_back(inputs: Inputs) -> Turned:
    """See `Backend.turn_back`."""
    assert inputs.angle is not None
    tensors = contiguous(inputs.q, inputs.k, inputs.angle.detach(), inputs.cu_seqlens)
    q, k, whole = _TurnBack.apply(*tensors)
    return Turned(q, k, whole, twist=inputs.angle)
