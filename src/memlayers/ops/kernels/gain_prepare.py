"""The gain pass, first step: the noise and the decay of each chunk, which need no covariance."""

import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import find_chunk
from memlayers.ops.kernels.decay import (
    RUNNING,
    between,
    running_decay,
)
from memlayers.ops.kernels.tiles import kernel, load_keys, load_numbers, store_row

# Rows of the table: r²; the least that kᵀP̄k can be; and, with scalar decay, the process noise that
# has gathered since the chunk began.
OBS_VAR, LEAST_SPREAD, GATHERED = constexpr(1), constexpr(2), constexpr(3)


@kernel
def gain_prepare(
    k: tensor,
    log_decay: tensor,
    process_var: tensor,
    obs_var: tensor,
    table_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """For scalar decay; `gain_noise` has the other."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    noise = load_numbers(process_var, chunk, SPEC)
    store_row(table_out, chunk, OBS_VAR, load_numbers(obs_var, chunk, SPEC, 1.0))
    keys = load_keys(k, chunk, 0, SPEC, SPEC.group).to(tl.float32)
    store_row(table_out, chunk, LEAST_SPREAD, noise * tl.sum(keys * keys, 1))
    running, _ = running_decay(load_numbers(log_decay, chunk, SPEC))
    store_row(table_out, chunk, RUNNING, running)
    store_row(table_out, chunk, GATHERED, tl.sum(between(2 * running) * noise[None, :], 1))
