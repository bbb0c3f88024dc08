"""The gain pass, first step: the noise and the decay of each chunk, which need no covariance."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    RUNNING,
    Channels,
    Source,
    add_mix,
    between,
    load_steps,
    running_decay,
)
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    find_chunk,
    kernel,
    load_keys,
    load_numbers,
    matrix_tile,
    operand,
    store_row,
)

# Rows of the table: r²; the least that kᵀP̄k can be; and, with scalar decay, the process noise that
# has gathered since the chunk began.
OBS_VAR, LEAST_SPREAD, GATHERED = constexpr(1), constexpr(2), constexpr(3)
# With decay by channel, each chunk also has two numbers a channel: its decay and its noise.
ACROSS, FRESH = constexpr(0), constexpr(1)


@triton.jit
def channel_row(
    channels: tensor, chunk: Chunk, ROW: constexpr, start: tensor, SPEC: constexpr
) -> tensor:
    first = channels + (chunk.entry * 2 + ROW) * SPEC.key_rows + start
    return first + tl.arange(0, SPEC.key_tile)


@triton.jit
def channel_tile(x: tensor, entry: tensor, start: tensor, SPEC: constexpr) -> tensor:
    """Addresses of a [channels, tokens] tile, in a buffer that is padded to whole tiles."""
    return matrix_tile(x, entry, start, 0, SPEC.key_rows, CHUNK, SPEC.key_tile, CHUNK)[0]


@kernel
def gain_prepare(
    k: tensor,
    log_decay: tensor,
    process_var: tensor,
    obs_var: tensor,
    table_out: tensor,
    channels_out: tensor,
    noise_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """With decay by channel, `noise_out` takes the gathered noise times the keys."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    noise = load_numbers(process_var, chunk, SPEC)
    store_row(table_out, chunk, OBS_VAR, load_numbers(obs_var, chunk, SPEC, 1.0))
    norms = tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        norms += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
        if SPEC.diagonal:
            steps = load_steps(Channels(log_decay, chunk, start), SPEC)
            tl.store(
                channel_row(channels_out, chunk, ACROSS, start, SPEC), tl.exp2(tl.sum(steps, 0))
            )
            ones = operand(tl.full([CHUNK, CHUNK], 1.0, tl.float32), SPEC)
            gathered = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
            gathered, _ = add_mix(
                gathered,
                ones,
                Source(noise[None, :]),
                Channels(log_decay, chunk, start, 2),
                SPEC,
                False,
                True,
            )
            tl.store(channel_tile(noise_out, chunk.entry, start, SPEC), gathered * tl.trans(keys))
            fresh = tl.sum(tl.where(tl.arange(0, CHUNK)[None, :] == CHUNK - 1, gathered, 0.0), 1)
            tl.store(channel_row(channels_out, chunk, FRESH, start, SPEC), fresh)
    store_row(table_out, chunk, LEAST_SPREAD, noise * norms)
    if not SPEC.diagonal:
        running, _ = running_decay(log_decay, chunk, SPEC)
        store_row(table_out, chunk, RUNNING, running)
        store_row(table_out, chunk, GATHERED, tl.sum(between(2 * running) * noise[None, :], 1))
