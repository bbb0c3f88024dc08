"""The rest of a block for one token a sequence. The plain forms are the modules' `step` methods."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.routing import best_of
from memlayers.ops.kernels.rows import launch_early, load_rows, sigmoid, wait_for_inputs
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks

PROJECT_OUTPUTS = 4  # of each program, for inputs of up to 1,024 channels


@kernel
def project_row(
    x: tensor,
    weight: tensor,
    slots: tensor,
    scale: tensor,
    residual: tensor,
    out: tensor,
    sequences: tensor,
    EPS: constexpr,
    WIDTH: constexpr,
    OUT_WIDTH: constexpr,
    SLOTS: constexpr,
    GATED: constexpr,
    OUTPUTS: constexpr,
    EARLY: constexpr,
) -> None:
    # Rows come first, so that those which share weights find them in the cache.
    row = tl.program_id(0) % (sequences * SLOTS)
    output = tl.program_id(0) // (sequences * SLOTS) * OUTPUTS + tl.arange(0, OUTPUTS)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    present, inside = output < OUT_WIDTH, column < WIDTH
    if slots is not None:
        wait_for_inputs(EARLY)
        weight += tl.load(slots + row).to(tl.int64) // sequences * (OUT_WIDTH * WIDTH)
    start = output.to(tl.int64) * WIDTH
    matrix = load_rows(weight, start, present, column, inside)
    if GATED:
        second = load_rows(weight, start + OUT_WIDTH * WIDTH, present, column, inside)
    if slots is None:
        wait_for_inputs(EARLY)
    vector = tl.load(x + row // SLOTS * WIDTH + column, inside, other=0.0).to(tl.float32)
    shrink = 1.0
    if scale is not None:
        shrink = tl.rsqrt(tl.sum(vector * vector) * (1 / WIDTH) + EPS)
        vector *= tl.load(scale + column, inside, other=0.0).to(tl.float32)
    y = tl.sum(matrix * vector[None, :], 1) * shrink
    if GATED:
        y *= sigmoid(y) * tl.sum(second * vector[None, :], 1) * shrink
    if residual is not None:
        y += tl.load(residual + row * OUT_WIDTH + output, present, other=0.0).to(tl.float32)
    tl.store(out + row * OUT_WIDTH + output, y, present)


def project(
    x: Tensor,
    weight: Tensor,
    *,
    slots: Tensor | None = None,
    norm: torch.nn.RMSNorm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """x Wᵀ for a few rows: perhaps after a norm, and before SwiGLU or a residual's addition.

    With `slots`, [N, slots], each row of the result takes the matrix of its slot's memory.
    """
    count, width = 1 if slots is None else slots.shape[1], weight.shape[-2] // (1 + gated)
    out = x.new_empty(x.shape[0] * count, width)
    scale, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    outputs = max(PROJECT_OUTPUTS * 1024 // rows.power_of_2(max(x.shape[1], 1024)), 1)
    tensors = x, weight, slots, scale, residual, out, x.shape[0]
    programs = out.shape[0] * blocks(width, outputs)
    constants = eps, x.shape[1], width, count, gated, outputs
    launch_early(project_row, programs, *tensors, *constants)
    return out


@kernel
def route_row(
    x: tensor,
    weight: tensor,
    slots: tensor,
    weights: tensor,
    sequences: tensor,
    WIDTH: constexpr,
    MEMORIES: constexpr,
    TOP_K: constexpr,
    SLOTS: constexpr,
    EARLY: constexpr,
) -> None:
    row, memory = tl.program_id(0), tl.arange(0, triton.next_power_of_2(MEMORIES))
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    free, slot = memory < MEMORIES, tl.arange(0, triton.next_power_of_2(SLOTS))
    matrix = load_rows(weight, memory * WIDTH, free, column, column < WIDTH)
    wait_for_inputs(EARLY)
    vector = tl.load(x + row * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
    logits = tl.sum(matrix * vector[None, :], 1)
    chosen, top = tl.full(slot.shape, MEMORIES, tl.int32), tl.zeros(slot.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        best, winner = best_of(logits, free, memory)
        chosen, top = tl.where(slot == rank, winner, chosen), tl.where(slot == rank, best, top)
        free &= memory != winner
    top = tl.where(slot < TOP_K, top, -float("inf"))
    shares = tl.exp(top - tl.max(top))
    shares = tl.where(slot < TOP_K, shares / tl.sum(shares), 1.0)
    tl.store(slots + row * SLOTS + slot, chosen * sequences + row, slot < SLOTS)
    tl.store(weights + row * SLOTS + slot, shares, slot < SLOTS)


def route(x: Tensor, weight: Tensor, top_k: int, shared: bool) -> tuple[Tensor, Tensor]:
    (length, width), count = x.shape, top_k + shared
    slots = x.new_empty(length, count, dtype=torch.int64)
    weights = x.new_empty(length, count, dtype=torch.float32)
    constants = width, weight.shape[0], top_k, count
    launch_early(route_row, length, x, weight, slots, weights, length, *constants)
    return slots, weights


@triton.jit
def _shift_head(
    x: tensor,
    taps: tensor,
    history: tensor,
    out: tensor,
    DIM: constexpr,
    LENGTH: constexpr,
    EPS: constexpr,
    CHANNELS: constexpr,
    SIZE: constexpr,
) -> None:
    channel = tl.arange(0, triton.next_power_of_2(DIM))
    inside = channel < DIM
    z, inputs = tl.zeros(channel.shape, tl.float32), ()
    for tap in tl.static_range(SIZE):
        source = x if tap == SIZE - 1 else history + tap * CHANNELS
        inputs = inputs + (tl.load(source + channel, inside, other=0.0).to(tl.float32),)
        z += inputs[tap] * tl.load(taps + channel * SIZE + tap, inside, other=0.0).to(tl.float32)
    y = z * sigmoid(z)
    if LENGTH is not None:
        y *= LENGTH * tl.rsqrt(tl.sum(y * y) + EPS)
    tl.store(out + channel, y, inside)
    tl.debug_barrier()  # every thread has read before any writes
    for tap in tl.static_range(1, SIZE):
        tl.store(history + (tap - 1) * CHANNELS + channel, inputs[tap], inside)


@triton.jit
def convolve_row(
    q_in: tensor,
    kv_in: tensor,
    taps: tensor,
    history: tensor,
    slots: tensor,
    qkv: tl.tuple,
    Q_STRIDE: constexpr,
    KV_STRIDE: constexpr,
    KEY_HEADS: constexpr,
    KEY_DIM: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    EPS: constexpr,
    SIZE: constexpr,
    SLOTS: constexpr,
    EARLY: constexpr,
) -> None:
    KEYS: constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: constexpr = 2 * KEYS + HEADS * DIM
    head = tl.program_id(0) % (2 * KEY_HEADS + HEADS)
    row = (tl.program_id(0) // (2 * KEY_HEADS + HEADS)).to(tl.int64)
    at = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(head - 2 * KEY_HEADS, 0) * DIM
    wait_for_inputs(EARLY)
    history += rows.look_up(slots, row, True) * ((SIZE - 1) * CHANNELS) + at
    taps += at * SIZE
    kv_in += row * KV_STRIDE + at - KEYS
    if head < KEY_HEADS:
        x, out = q_in + row // SLOTS * Q_STRIDE + at, qkv[0] + row * KEYS + at
        _shift_head(x, taps, history, out, KEY_DIM, KEY_DIM**-0.5, EPS, CHANNELS, SIZE)
    elif head < 2 * KEY_HEADS:
        out = qkv[1] + row * KEYS + at - KEYS
        _shift_head(kv_in, taps, history, out, KEY_DIM, 1.0, EPS, CHANNELS, SIZE)
    else:
        out = qkv[2] + row * (HEADS * DIM) + at - 2 * KEYS
        _shift_head(kv_in, taps, history, out, DIM, None, EPS, CHANNELS, SIZE)


def convolve(
    q_in: Tensor,
    kv_in: Tensor,
    weight: Tensor,
    history: Tensor,
    slots: Tensor | None,
    heads: list[int],
    eps: float,
) -> tuple[Tensor, ...]:
    """q, k and v, [rows, heads, width]. Each row's history moves on by its input."""
    length = kv_in.shape[0]
    qkv = tuple(q_in.new_empty(length, *heads[i : i + 2]) for i in (0, 0, 2))
    shape = q_in.stride(0), kv_in.stride(0), *heads, eps, weight.shape[1], length // q_in.shape[0]
    programs = length * (2 * heads[0] + heads[2])
    launch_early(convolve_row, programs, q_in, kv_in, weight, history, slots, qkv, *shape)
    return qkv


@kernel
def attend_piece(
    q: tensor,
    keys: tensor,
    values: tensor,
    real: tensor,
    reads: tensor,
    log_sums: tensor,
    length: tensor,
    piece_size: tensor,
    HEADS: constexpr,
    DIM: constexpr,
) -> None:
    BLOCK: constexpr = triton.next_power_of_2(DIM)
    TOKENS: constexpr = max(4096 // BLOCK, 1)
    program, pieces = tl.program_id(0).to(tl.int64), tl.cdiv(length, piece_size)
    head, first = program // pieces, program % pieces * piece_size
    channel, inside = tl.arange(0, BLOCK), tl.arange(0, BLOCK) < DIM
    query = tl.load(q + head * DIM + channel, inside, other=0.0).to(tl.float32) * DIM**-0.5
    # Each of a tile's rows keeps a softmax of its own, so that warps meet only at the end.
    peak, total = tl.full([TOKENS], -3e38, tl.float32), tl.zeros([TOKENS], tl.float32)
    read, end = tl.zeros([TOKENS, BLOCK], tl.float32), tl.minimum(first + piece_size, length)
    for start in range(first, end, TOKENS):
        token = start + tl.arange(0, TOKENS)
        seen = tl.load(real + head // HEADS * length + token, token < end, other=0) != 0
        at = (head * length + token) * DIM
        score = tl.sum(load_rows(keys, at, token < end, channel, inside) * query[None, :], 1)
        value = load_rows(values, at, token < end, channel, inside)
        score = tl.where(seen, score, -float("inf"))
        higher = tl.maximum(peak, score)
        kept, share = tl.exp(peak - higher), tl.exp(score - higher)
        read = read * kept[:, None] + value * share[:, None]
        peak, total = higher, total * kept + share
    kept = tl.exp(peak - tl.max(peak))
    whole = tl.maximum(tl.sum(total * kept), 1e-30)
    tl.store(reads + program * DIM + channel, tl.sum(read * kept[:, None], 0) / whole, inside)
    tl.store(log_sums + program, tl.max(peak) + tl.log(whole))


def attend(q: Tensor, keys: Tensor, values: Tensor, real: Tensor) -> Tensor:
    """Attention of one query a head, over pieces of the keys at once so as to fill the GPU."""
    batch, heads, length, dim = keys.shape
    size = max(256, blocks(length * batch * heads, 2048))
    reads = q.new_empty(batch, heads, blocks(length, size), dim, dtype=torch.float32)
    log_sums = reads.new_empty(reads.shape[:3])
    tensors = q.contiguous(), keys, values, real, reads, log_sums
    rows.launch(attend_piece, log_sums.numel(), *tensors, length, size, heads, dim)
    return (log_sums.softmax(2)[..., None] * reads).sum(2).to(q.dtype)
