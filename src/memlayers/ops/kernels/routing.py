"""The router, and a counting sort of the rows by memory. The plain forms are layers/routing.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.products import FLOAT32_PRODUCT
from memlayers.ops.kernels.rows import load_rows, store_rows
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.modes import first_order_only

TOKENS, BLOCK = constexpr(64), constexpr(64)  # of x, in a tile


@kernel
def choose_memories(
    x: tensor,
    weight: tensor,
    route: tl.tuple,
    gradients: tl.tuple,
    length: tensor,
    WIDTH: constexpr,
    MEMORIES: constexpr,
    TOP_K: constexpr,
    SLOTS: constexpr,
) -> None:
    """Fill `route`; or, given somewhere to put them, the gradients of x and the weight."""
    scores, memories, weights = route
    dscores, dweights, dx, dweight = gradients
    program = tl.program_id(0).to(tl.int64)
    token = program * TOKENS + tl.arange(0, TOKENS)
    memory = tl.arange(0, max(16, triton.next_power_of_2(MEMORIES)))
    present, exists, at = token < length, memory < MEMORIES, token * SLOTS
    logits = tl.zeros([TOKENS, memory.shape[0]], tl.float32)  # in the backward, their gradient
    if dscores is not None:
        shares = load_rows(scores, token * MEMORIES, present, memory, exists)
        pulls = load_rows(dscores, token * MEMORIES, present, memory, exists)
        logits += shares * (pulls - tl.sum(shares * pulls, 1)[:, None])
    if dweights is not None:
        shares, pulls = tl.zeros_like(logits), tl.zeros_like(logits)
        for rank in tl.static_range(TOP_K):
            won = memory[None, :] == tl.load(memories + at + rank, present, other=-1)[:, None]
            shares = tl.where(won, tl.load(weights + at + rank, present)[:, None], shares)
            pulls = tl.where(won, tl.load(dweights + at + rank, present)[:, None], pulls)
        logits += shares * (pulls - tl.sum(shares * pulls, 1)[:, None])

    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inputs = load_rows(x, token * WIDTH, present, column, column < WIDTH)
        matrix = load_rows(weight, memory * WIDTH, exists, column, column < WIDTH)
        if dx is None:
            logits = tl.dot(inputs, tl.trans(matrix), logits, input_precision=FLOAT32_PRODUCT)
        else:
            dinputs = tl.dot(logits, matrix, input_precision=FLOAT32_PRODUCT)
            store_rows(dx, token * WIDTH, present, column, column < WIDTH, dinputs)
            dmatrix = tl.dot(tl.trans(logits), inputs, input_precision=FLOAT32_PRODUCT)
            partial = (program * MEMORIES + memory) * WIDTH
            store_rows(dweight, partial, exists, column, column < WIDTH, dmatrix)

    if dx is None:
        free = tl.broadcast_to(exists[None, :], logits.shape)
        logits = tl.where(free, logits, -float("inf"))
        peak = tl.max(logits, 1)
        shares = tl.exp(logits - peak[:, None])
        shares /= tl.sum(shares, 1)[:, None]
        store_rows(scores, token * MEMORIES, present, memory, exists, shares)
        top, total = (), tl.zeros([TOKENS], tl.float32)
        for rank in tl.static_range(TOP_K):
            best, winner = best_of(logits, free, memory[None, :])
            free &= memory[None, :] != winner[:, None]
            tl.store(memories + at + rank, winner, present)
            top = top + (tl.exp(best - peak),)
            total += top[rank]
        for rank in tl.static_range(TOP_K):
            tl.store(weights + at + rank, top[rank] / total, present)
        if SLOTS > TOP_K:
            tl.store(memories + at + TOP_K, MEMORIES, present)
            tl.store(weights + at + TOP_K, 1.0, present)


@triton.jit
def best_of(logits: tensor, free: tensor, memory: tensor) -> tl.tuple:
    """The highest free logit on the last axis, and its memory. Even NaN picks a free one."""
    best = tl.max(tl.where(free, logits, -float("inf")), -1)
    lower = logits < tl.expand_dims(best, -1)
    return best, tl.min(tl.where(free & ~lower, memory, memory.shape[-1]), -1)


def _run(x: Tensor, weight: Tensor, route: Any, gradients: Any, top_k: int) -> None:
    (length, width), slots = x.shape, route[1].shape[1]
    arguments = x, weight, tuple(route), gradients, length, width, weight.shape[0], top_k, slots
    rows.launch(choose_memories, blocks(length, TOKENS.value), *arguments, num_stages=2)


@opaque
def route_forward(x: Tensor, weight: Tensor, top_k: int, slots: int) -> Tensors:
    scores = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)
    memories = x.new_empty(x.shape[0], slots, dtype=torch.int64)
    route = scores, memories, scores.new_empty(memories.shape)
    _run(x, weight, route, (None,) * 4, top_k)
    return route


@opaque
def route_backward(
    x: Tensor,
    weight: Tensor,
    route: list[Tensor],
    dscores: Tensor | None,
    dweights: Tensor | None,
    top_k: int,
) -> Tensors:
    dx = torch.empty_like(x)
    partials = route[0].new_empty(blocks(x.shape[0], TOKENS.value), *weight.shape)
    _run(x, weight, route, (dscores, dweights, dx, partials), top_k)
    return dx, rows.add_up(partials, weight.dtype)


class ChooseMemories(torch.autograd.Function):
    """The fields of a `Route`, from contiguous tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, top_k: int, slots: int) -> Tensors:
        route = route_forward(x, weight, top_k, slots)
        ctx.save_for_backward(x, weight, *route)
        ctx.set_materialize_grads(False)
        ctx.top_k = top_k
        return route

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dscores: Any, _: Any, dweights: Any) -> Tensors:
        x, weight, *route = ctx.saved_tensors
        pulls = contiguous(dscores, dweights)
        return *route_backward(x, weight, route, *pulls, ctx.top_k), None, None


@kernel
def place_rows(
    memories: tensor,
    ids: tensor,
    counts: tensor,
    outputs: tl.tuple,
    length: tensor,
    sequences: tensor,
    MEMORIES: constexpr,
    SLOTS: constexpr,
    COUNTING: constexpr,
) -> None:
    """Count a block's rows by memory; or, from the counts' running sum, put them in place.

    Tokens already lie in the order of their sequences. Padding counts as one more memory.
    """
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lane, present = tl.arange(0, triton.next_power_of_2(MEMORIES + 1)), token < length
    sequence = tl.load(ids + token, present, other=0).to(tl.int32)
    padding, chosen = sequence >= sequences, ()
    visits = tl.zeros([TOKENS, lane.shape[0]], tl.int32)
    for slot in tl.static_range(SLOTS):
        memory = tl.load(memories + token * SLOTS + slot, present, other=-1).to(tl.int32)
        chosen = chosen + (tl.where(padding, MEMORIES, memory),)
        visits += (chosen[slot][:, None] == lane[None, :]).to(tl.int32)
    counts += lane * tl.num_programs(0) + tl.program_id(0)
    if COUNTING:
        tl.store(counts, tl.sum(visits, 0), lane <= MEMORIES)
    else:
        segment, order, inverse, row_token = outputs
        ends = tl.load(counts, lane <= MEMORIES, other=0)
        places = ends[None, :] - tl.cumsum(visits, 0, reverse=True)
        for slot in tl.static_range(SLOTS):
            row = tl.sum(tl.where(chosen[slot][:, None] == lane[None, :], places, 0), 1)
            row += tl.where(padding, slot, 0)
            own = chosen[slot] * sequences + tl.where(padding, 0, sequence)
            tl.store(segment + row, own, present)
            tl.store(order + row, token * SLOTS + slot, present)
            tl.store(inverse + token * SLOTS + slot, row, present)
            tl.store(row_token + row, token, present)


@kernel
def find_borders(
    segment: tensor,
    cu_seqlens: tensor,
    ends: tensor,
    length: tensor,
    sequences: tensor,
    MEMORIES: constexpr,
) -> None:
    """Bisect the sorted rows. The last memory's slab ends with the padding."""
    wanted = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    low, size = tl.zeros([TOKENS], tl.int32), length.to(tl.int32)
    while size > 1:
        half = size // 2
        low += tl.where(tl.load(segment + low + half - 1) < wanted, half, 0)
        size -= half
    low += (tl.load(segment + low) < wanted).to(tl.int32)
    tl.store(cu_seqlens + wanted, low, wanted <= MEMORIES * sequences)
    memory = wanted // sequences
    is_end = (wanted % sequences == 0) & (memory > 0) & (memory <= MEMORIES)
    tl.store(ends + memory - 1, tl.where(memory == MEMORIES, length, low), is_end)


@opaque
def sort_rows(memories: Tensor, ids: Tensor, sequences: int, total_memories: int) -> Tensors:
    """The tensors of `Segments`, in its order. Padding's segment is E · N."""
    (length, slots), size = memories.shape, memories.numel()
    programs = blocks(length, TOKENS.value)
    counts = memories.new_empty((total_memories + 1) * programs)
    outputs = ids.new_empty(size, dtype=torch.int32), *(ids.new_empty(size) for _ in range(3))
    shape = length, sequences, total_memories, slots
    rows.launch(place_rows, programs, memories, ids, counts, outputs, *shape, True)
    rows.launch(place_rows, programs, memories, ids, counts.cumsum(0), outputs, *shape, False)
    borders = (
        outputs[0].new_empty(total_memories * sequences + 1),
        outputs[0].new_empty(total_memories),
    )
    programs = blocks(total_memories * sequences + 1, TOKENS.value)
    rows.launch(find_borders, programs, outputs[0], *borders, size, sequences, total_memories)
    return *borders, *outputs
