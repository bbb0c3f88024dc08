"""One token of any rule, written into chosen slots of a state. The plain form is ops/slots.py.

A program owns some columns of a mean or a covariance, with all their rows. The filter's gain needs
u = P̄k from all of P's columns, so a first launch only reads them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import contiguous
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.types import Filter, Inputs, State

COLUMNS = 32


@triton.jit
def _number(x: tensor, at: tensor, DEFAULT: constexpr) -> tensor:
    if x is None:
        return DEFAULT
    else:
        return tl.load(x + at).to(tl.float32)


@triton.jit
def _dynamics(
    log_decay: tensor, angle: tensor, at: tensor, channel: tensor, DIM: constexpr, DECAYS: constexpr
) -> tl.tuple:
    """(A x)ᵢ is straightᵢ · xᵢ + acrossᵢ · xⱼ, where j is the other channel of i's pair."""
    channel = tl.minimum(channel, DIM - 1)
    straight = tl.full(channel.shape, 1.0, tl.float32)
    if log_decay is not None:
        straight = tl.exp(_number(log_decay, at * DECAYS + channel // (DIM // DECAYS), 0.0))
    across = straight
    if angle is not None:
        turn = _number(angle, at * (DIM // 2) + channel // 2, 0.0)
        across *= tl.where(channel % 2 == 0, -tl.sin(turn), tl.sin(turn))
        straight *= tl.cos(turn)
    return straight, across


@kernel
def step_slots(
    q: tensor,
    k: tensor,
    v: tensor,
    numbers: tl.tuple,
    slots: tensor,
    mean: tensor,
    cov: tensor,
    u: tensor,
    y: tensor,
    sequences: tensor,
    HEADS: constexpr,
    SHARED_BY: constexpr,
    DIM: constexpr,
    GROUPS: constexpr,
    WIDTH: constexpr,
    DECAYS: constexpr,
    ERASE: constexpr,
    COLUMNS: constexpr,
    MEAN_TILES: constexpr,
    TILES: constexpr,
    EARLY: constexpr,
) -> None:
    """With no mean tiles, only find u. WIDTH counts one noise group's value channels."""
    log_decay, angle, strength, process_var, obs_var, log_carry = numbers
    tile, at_group = tl.program_id(0) % TILES, (tl.program_id(0) // TILES).to(tl.int64)
    at, group = at_group // GROUPS, at_group % GROUPS
    row = tl.arange(0, triton.next_power_of_2(DIM))
    rows.wait_for_inputs(EARLY)
    slot = rows.look_up(slots, at // HEADS, True)
    held, entry = (slot >= 0) & (slot < sequences), slot * HEADS + at % HEADS
    # Not `held & ...`, which Triton 3.9's interpreter would widen to the slots' type.
    present = (row < tl.where(held, DIM, 0))[:, None]
    k += at // SHARED_BY * DIM
    key = tl.load(k + row, row < DIM, other=0.0).to(tl.float32)
    straight, across = _dynamics(log_decay, angle, at, row, DIM, DECAYS)
    straight, across = straight[:, None], across[:, None]
    if cov is None:
        write = key * _number(strength, at, 1.0)
    elif MEAN_TILES > 0:
        spread = tl.load(u + at_group * DIM + row, row < DIM, other=0.0)
        beta = 1 / (_number(obs_var, at_group, 1.0) + tl.sum(key * spread))
        write = beta * spread

    if MEAN_TILES > 0 and tile < MEAN_TILES:
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        inside, STRIDE = column < WIDTH, GROUPS * WIDTH
        mask = present & inside[None, :]
        columns = mean + (entry * DIM * STRIDE + group * WIDTH) + column[None, :]
        m = straight * tl.load(columns + row[:, None] * STRIDE, mask, other=0.0)
        if angle is not None:
            m += across * tl.load(columns + (row ^ 1)[:, None] * STRIDE, mask, other=0.0)
        query = tl.load(q + at // SHARED_BY * DIM + row, row < DIM, other=0.0).to(tl.float32)
        error = tl.load(v + at_group * WIDTH + column, inside, other=0.0).to(tl.float32)
        if ERASE:
            error -= tl.sum(m * key[:, None], 0)
        m += write[:, None] * error[None, :]
        read = tl.sum(m * query[:, None], 0)
        tl.debug_barrier()  # every thread has read before any writes
        tl.store(columns + row[:, None] * STRIDE, m, mask)
        read = tl.where(held, read, tl.where(slot < 0, 0.0, float("nan")))
        tl.store(y + at_group * WIDTH + column, read, inside)
    elif cov is not None:
        # Each product is the same for (i, j) as for (j, i), which keeps P exactly symmetric.
        j = (tile - MEAN_TILES) * COLUMNS + tl.arange(0, COLUMNS)
        within = present & (j < DIM)[None, :]
        matrix = cov + (entry * GROUPS + group) * (DIM * DIM)
        own, right = matrix + row[:, None] * DIM, j[None, :]
        straight_j, across_j = _dynamics(log_decay, angle, at, j, DIM, DECAYS)
        straight_j, across_j = straight_j[None, :], across_j[None, :]
        p = straight * straight_j * tl.load(own + right, within, other=0.0)
        if angle is not None:
            other = matrix + (row ^ 1)[:, None] * DIM
            p += across * across_j * tl.load(other + (right ^ 1), within, other=0.0)
            half = straight * across_j * tl.load(own + (right ^ 1), within, other=0.0)
            p += half + across * straight_j * tl.load(other + right, within, other=0.0)
        p *= tl.exp(_number(log_carry, at, tl.zeros([], tl.float32)))
        p += tl.where(row[:, None] == right, _number(process_var, at, 0.0), 0.0)
        if MEAN_TILES == 0:
            tl.store(u + at_group * DIM + j, tl.sum(p * key[:, None], 0), j < DIM)
        else:
            spread_j = tl.load(u + at_group * DIM + j, j < DIM, other=0.0)
            p -= beta * (spread[:, None] * spread_j[None, :])
            tl.debug_barrier()
            tl.store(own + right, p, within)


def step(
    inputs: Inputs,
    strength: Tensor | None,
    noise: Filter | None,
    erase: bool,
    state: State,
    slots: Tensor | None,
) -> Tensor:
    q, k, v, slots = contiguous(*inputs[:3], slots)
    (batch, _, heads, value_dim), (key_heads, dim) = v.shape, k.shape[2:]
    log_decay, y = inputs.log_decay, torch.empty_like(v)
    numbers = contiguous(log_decay, inputs.angle, strength, *(noise or (None,) * 3)[:3])
    groups, cov, u, cov_tiles = 1, None, None, 0
    if noise is not None:
        groups, cov, cov_tiles = noise.obs_var.shape[3], state.cov, blocks(dim, COLUMNS)
        u = state.mean.new_empty(batch, heads, groups, dim)
    decays = log_decay.shape[3] if log_decay is not None and log_decay.ndim == 4 else 1
    tensors = q, k, v, numbers, slots, state.mean, cov, u, y, state.mean.shape[0]
    shape = heads, heads // key_heads, dim, groups, value_dim // groups, decays, erase, COLUMNS
    for mean_tiles in [0] * (noise is not None) + [blocks(value_dim // groups, COLUMNS)]:
        tiles = mean_tiles + cov_tiles
        programs, constants = batch * heads * groups * tiles, (*shape, mean_tiles, tiles)
        rows.launch_early(step_slots, programs, *tensors, *constants, enable_fp_fusion=False)
    return y
