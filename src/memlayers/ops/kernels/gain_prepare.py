"""The gain pass, first step: the noise and the decay of each chunk, which need no covariance."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    RUNNING,
    add_mix,
    between,
    load_steps,
    running_decay,
)
from memlayers.ops.kernels.tiles import (
    CHUNK,
    channel_row,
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
    across_out: tensor,
    fresh_out: tensor,
    noise_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """With decay by channel, also store the chunk's decay and noise, and each key times its noise."""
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
            twice = load_steps(log_decay, chunk, start, SPEC, 2)
            ones = operand(tl.full([CHUNK, CHUNK], 1.0, tl.float32), SPEC)
            gathered = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
            gathered = add_mix(gathered, ones, noise[None, :], twice, SPEC, False)
            tl.store(channel_tile(noise_out, chunk.entry, start, SPEC), gathered * tl.trans(keys))
            at, mask = channel_row(fresh_out, chunk, start, SPEC)
            tl.store(
                at,
                tl.sum(tl.where(tl.arange(0, CHUNK)[None, :] == CHUNK - 1, gathered, 0.0), 1),
                mask,
            )
            at, mask = channel_row(across_out, chunk, start, SPEC)
            tl.store(at, tl.exp2(tl.sum(load_steps(log_decay, chunk, start, SPEC), 0)), mask)
    store_row(table_out, chunk, LEAST_SPREAD, noise * norms)
    if not SPEC.diagonal:
        running, _ = running_decay(load_numbers(log_decay, chunk, SPEC))
        store_row(table_out, chunk, RUNNING, running)
        store_row(table_out, chunk, GATHERED, tl.sum(between(2 * running) * noise[None, :], 1))
