"""The process noise under decay by channel. It keeps to the diagonals of P and Λ, so each channel
is a scalar recurrence: one warp takes a chunk, a token at a time, and only memory limits it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK, Chunk, find_chunk
from memlayers.ops.kernels.decay import LOG2_E, floored
from memlayers.ops.kernels.gain_prepare import LEAST_SPREAD, OBS_VAR
from memlayers.ops.kernels.tiles import (
    channel_row,
    kernel,
    load_channel_row,
    load_numbers,
    store_row,
    table_row,
)


@triton.jit
def token_at(
    x: tensor, chunk: Chunk, t: tensor, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> tuple[tensor, tensor]:
    channels = tl.arange(0, SPEC.key_tile)
    first = ((chunk.token + t) * (SPEC.heads // SHARED_BY) + chunk.head // SHARED_BY) * SPEC.key_dim
    return x + first + channels, channels < SPEC.key_dim


@triton.jit
def load_token(
    x: tensor, chunk: Chunk, t: tensor, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> tensor:
    at, mask = token_at(x, chunk, t, SPEC, SHARED_BY)
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def store_token(x: tensor, chunk: Chunk, t: tensor, row: tensor, SPEC: constexpr) -> None:
    at, mask = token_at(x, chunk, t, SPEC)
    tl.store(at, row, mask)


@triton.jit
def number_at(x: tensor, chunk: Chunk, t: tensor, SPEC: constexpr) -> tensor:
    return x + (chunk.token + t) * SPEC.heads + chunk.head


@triton.jit
def load_step(log_decay: tensor, chunk: Chunk, t: tensor, SPEC: constexpr) -> tensor:
    return floored(load_token(log_decay, chunk, t, SPEC) * LOG2_E)


@kernel
def gather_noise(
    k: tensor,
    log_decay: tensor,
    process_var: tensor,
    obs_var: tensor,
    table_out: tensor,
    across_out: tensor,
    fresh_out: tensor,
    noise_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """`gain_prepare` for this decay. Also stores the chunk's decay, the noise gathered by its end,
    and each key times the noise gathered by then."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    store_row(table_out, chunk, OBS_VAR, load_numbers(obs_var, chunk, SPEC, 1.0))
    store_row(table_out, chunk, LEAST_SPREAD, tl.zeros([CHUNK], tl.float32))
    tl.debug_barrier()
    gathered = tl.zeros([SPEC.key_tile], tl.float32)
    running = tl.zeros([SPEC.key_tile], tl.float32)
    for t in range(tl.minimum(chunk.left, CHUNK)):
        step, key = load_step(log_decay, chunk, t, SPEC), load_token(k, chunk, t, SPEC, SPEC.group)
        noise = tl.load(number_at(process_var, chunk, t, SPEC)).to(tl.float32)
        gathered = gathered * tl.exp2(2 * step) + noise
        running += step
        store_token(noise_out, chunk, t, gathered * key, SPEC)
        tl.store(table_row(table_out, chunk, LEAST_SPREAD) + t, noise * tl.sum(key * key))
    at, mask = channel_row(across_out, chunk, 0, SPEC)
    tl.store(at, tl.exp2(running), mask)
    at, mask = channel_row(fresh_out, chunk, 0, SPEC)
    tl.store(at, gathered, mask)


@kernel
def add_noise_gradients(
    tokens: tl.tuple,
    log_decay: tensor,
    process_var: tensor,
    pulls: tensor,
    traces: tensor,
    dcov_diagonal: tensor,
    scratch: tensor,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """Add the paths that start at the noise to the gradients of the keys and of the decay."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    k, writes, dzs = tokens
    dk_out, dnoise_out, ddecay_out = outputs
    count = tl.minimum(chunk.left, CHUNK)
    gathered = tl.zeros([SPEC.key_tile], tl.float32)
    for t in range(count):
        noise = tl.load(number_at(process_var, chunk, t, SPEC)).to(tl.float32)
        gathered *= tl.exp2(2 * load_step(log_decay, chunk, t, SPEC))
        store_token(scratch, chunk, t, gathered, SPEC)
        gathered += noise
    tl.debug_barrier()

    reach = load_channel_row(dcov_diagonal, chunk, 0, SPEC)  # Λ's diagonal
    for t in range(count - 1, -1, -1):
        step, earlier = load_step(log_decay, chunk, t, SPEC), load_token(scratch, chunk, t, SPEC)
        noise = tl.load(number_at(process_var, chunk, t, SPEC)).to(tl.float32)
        dz, dk = load_token(dzs, chunk, t, SPEC), load_token(dk_out, chunk, t, SPEC)
        dk -= tl.load(number_at(pulls, chunk, t, SPEC)) * load_token(writes, chunk, t, SPEC)
        # The tokens' traces nearly cancel, so each is put back as it was before dz was rounded.
        key, trace = (
            load_token(k, chunk, t, SPEC, SPEC.group),
            tl.load(number_at(traces, chunk, t, SPEC)),
        )
        lost = (trace - tl.sum(dz * key)) / tl.maximum(tl.sum(key * key), 1e-20)
        reach += (dz + lost * key) * key
        ddecay = load_token(ddecay_out, chunk, t, SPEC) + 2 * earlier * reach
        store_token(dk_out, chunk, t, dk + (earlier + noise) * dz, SPEC)
        store_token(ddecay_out, chunk, t, ddecay, SPEC)
        tl.store(number_at(dnoise_out, chunk, t, SPEC), tl.sum(reach))
        reach *= tl.exp2(2 * step)
