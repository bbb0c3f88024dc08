"""The mean pass as PyTorch sees it: buffers, launches and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton.language import constexpr

from memlayers.ops.backend import Reads
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.by_channel import state_gradients, unfold
from memlayers.ops.kernels.launch import (
    Pack,
    Tensors,
    contiguous,
    opaque,
    total_of_group,
)
from memlayers.ops.kernels.mean_gradients import mean_gradients
from memlayers.ops.kernels.mean_prepare import mean_prepare
from memlayers.ops.kernels.mean_scan import join_pieces, mean_scan
from memlayers.ops.kernels.rotation import twist_gradient
from memlayers.ops.kernels.tiling import CHUNK, TABLE_ROWS, Spec

# Below this, a piece's extra launches cost more than running it beside the others saves.
SHORTEST_PIECE = 1024
_compiled_for_pieces: set[tuple[Any, ...]] = set()


def _spec(k: Tensor, v: Tensor, log_decay: Tensor | None, erase: bool) -> Spec:
    heads, value_dim = map(int, v.shape[2:])
    key_heads, key_dim = map(int, k.shape[2:])
    diagonal = log_decay is not None and log_decay.dim() == 4
    return Spec(
        heads, heads // key_heads, key_dim, value_dim, k.dtype == torch.float32, diagonal, erase
    )


def _scan(
    pack: Pack, spec: Spec, prepared: Tensors, inputs: Tensors, outputs: Tensors, backward: bool
) -> None:
    """Run `mean_scan`. Sequences too few to fill the GPU are cut into pieces that run at once."""
    if pack.traced:
        return
    gpu = tiling.gpu_of(pack.like.device)
    spec = tiling.for_mean_scan(
        spec, gpu, sum(x is not None for x in (*prepared[:3], prepared[6])), outputs[2] is not None
    )
    source, derrors, _ = inputs
    # Where keys of more than 128 channels are also w, the portable forward measures faster.
    wide_keys = spec.key_dim > 128 and spec.erase and prepared[2] is None and not backward
    gluon = derrors is None and not wide_keys and pack.suits_gluon(spec, source, *prepared[:3])
    main = tiling.for_gluon_mean_scan(spec) if gluon else spec
    size = pack.piece_size(main.heads * main.value_tiles, gpu.programs(main), SHORTEST_PIECE)
    cut = size < pack.length
    shape = cut * (pack.tokens // size + 1), spec.heads, spec.summary_rows, spec.key_dim
    borders = pack.like.new_empty(shape, dtype=torch.float32)
    # Compile for pieces on the first call, so that no later length has to.
    variant = spec, backward, *(x is None or x.dtype for x in (pack.cu_seqlens, *prepared, *inputs))
    if cut or variant not in _compiled_for_pieces:
        _compiled_for_pieces.add(variant)
        programs = cut * pack.pieces(size) * spec.summary_rows // spec.value_tile
        args = prepared, *inputs, borders, *(None,) * len(outputs), size
        pack.run(mean_scan, programs, spec, *args, BACKWARD=backward)
        tiles, rows = (
            tiling.for_join(spec),
            {"HEIGHT": constexpr(spec.summary_rows), "FIRST_KEY": spec.value_rows},
        )
        programs = cut * pack.sequences * tiles.value_tiles
        pack.run(join_pieces, programs, tiles, borders, size, BACKWARD=backward, **rows)

    programs, args = (
        pack.pieces(size) * main.value_tiles,
        (prepared, *inputs, borders, *outputs, size),
    )
    if gluon:
        from memlayers.ops.kernels import mean_hopper

        pack.run(
            mean_hopper.mean_scan,
            programs,
            main,
            *args,
            BACKWARD=backward,
            BORDER_ROWS=spec.summary_rows,
        )
    else:
        pack.run(mean_scan, programs, main, *args, BACKWARD=backward)


@opaque
def mean_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    writes: Tensor | None,
    strength: Tensor | None,
    log_decay: Tensor | None,
    mean: Tensor | None,
    solves: Tensor | None,
    cu_seqlens: Tensor | None,
    remainder: Tensor | None,
    erase: bool,
    return_errors: bool,
    return_state: bool,
    training: bool,
) -> Tensors:
    pack, spec = Pack.of(v, cu_seqlens), _spec(k, v, log_decay, erase)
    heads, key_dim, value_dim, dtype = spec.heads, spec.key_dim, spec.value_dim, spec.operand_dtype
    scores = pack.per_chunk(heads, CHUNK, CHUNK, dtype=dtype)
    scales = pack.per_chunk(heads, key_dim if spec.diagonal else TABLE_ROWS * CHUNK)
    errors = new_solves = None
    if erase and solves is None:
        solves = new_solves = torch.empty_like(scores, dtype=spec.solve_dtype)
    folded = tuple(
        pack.per_token(heads, key_dim, dtype=dtype, cleared=False) if needed else None
        for needed in (spec.diagonal, spec.diagonal and erase, spec.diagonal)
    )
    low = remainder
    if spec.diagonal and erase and not spec.float32:  # folding rounds w again
        low = pack.per_token(heads, key_dim, dtype=dtype, cleared=False)
    tiles = tiling.for_mean_prepare(spec, tiling.gpu_of(v.device))
    args = (q, k, writes, strength, log_decay, remainder), scores, solves, scales, (*folded, low)
    pack.run(mean_prepare, pack.pieces(CHUNK), tiles, *args, SOLVING=new_solves is not None)

    y = pack.per_token(heads, value_dim, dtype=v.dtype)
    final = pack.per_sequence(heads, key_dim, value_dim) if return_state else None
    history = pack.per_chunk(heads, value_dim, key_dim, dtype=dtype) if training else None
    if erase and (training or return_errors):
        errors = pack.per_token(heads, value_dim, dtype=dtype, cleared=return_errors)
    prepared = *(folded if spec.diagonal else (q, k, writes)), scores, solves, scales, low
    _scan(pack, spec, prepared, (v, None, mean), (y, errors, history, final), backward=False)
    return y, errors, final, history, scores, new_solves, scales, *folded


@opaque
def mean_backward(
    q: Tensor,
    k: Tensor,
    writes: Tensor | None,
    strength: Tensor | None,
    log_decay: Tensor | None,
    errors: Tensor,
    history: Tensor,
    prepared: list[Tensor | None],
    dy: Tensor,
    derrors: Tensor | None,
    dfinal: Tensor | None,
    cu_seqlens: Tensor | None,
    erase: bool,
    needs_dmean: bool,
    needs_dtwist: bool,
) -> Tensors:
    pack, spec = Pack.of(dy, cu_seqlens), _spec(k, dy, log_decay, erase)
    gpu, chunks, scales = tiling.gpu_of(dy.device), pack.pieces(CHUNK), prepared[-1]
    dv = pack.gradient_of(dy)
    dmean = dtwist = None
    if needs_dmean or needs_dtwist:
        dmean = pack.per_sequence(spec.heads, spec.key_dim, spec.value_dim)
    states = history, torch.empty_like(history)
    _scan(pack, spec, (*prepared, None), (dy, derrors, dfinal), (dv, None, states[1], dmean), True)
    if dmean is not None and needs_dtwist:
        dtwist = twist_gradient(pack, spec, *states, dmean, sides=1)

    dq, dk = (pack.per_token(spec.heads, spec.key_dim, dtype=k.dtype) for _ in range(2))
    dwrites = pack.gradient_of(writes)
    dw, values = dk if dwrites is None else dwrites, (dy, dv, errors)
    if spec.diagonal:
        # The results' own buffers hold the gradients of the folded tensors, where there are enough.
        dfolded = dq, dk if erase else None, torch.empty_like(dk) if erase and dw is dk else dw
        dscores = pack.per_chunk(spec.heads, CHUNK, CHUNK, dtype=history.dtype)
        dpairs = dscores, torch.empty_like(dscores) if erase else None
        through = pack.per_chunk(spec.heads, spec.key_dim)
        tiles = tiling.for_products(spec, gpu)
        results = dfolded, through, dpairs
        pack.run(state_gradients, chunks, tiles, values, states, scales, *results, SYMMETRIC=False)
        del states
        readers = (q, dfolded[0], dpairs[0], dq), (k, dfolded[1], dpairs[1], dk)
        writer = writes, dfolded[2], dw
        dstrength, ddecay = unfold(pack, spec, readers, writer, strength, log_decay, through, False)
    else:
        dstrength, ddecay = pack.gradient_of(strength), pack.gradient_of(log_decay)
        args = (q, k, writes, strength, log_decay), scales, values, states
        outputs = dq, dk, dw, dstrength, ddecay
        pack.run(mean_gradients, chunks, tiling.for_products(spec, gpu), *args, outputs)
    dq, dk = total_of_group(dq, spec.group), total_of_group(dk, spec.group)
    return dq, dk, dv, dwrites, dstrength, ddecay, dmean if needs_dmean else None, dtwist


class _MeanPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twist: Tensor | None, *args: Any) -> Tensors:
        q, k, v, writes, strength, log_decay, _, solves, cu_seqlens = args[:9]
        erase, return_errors = args[10:12]
        y, errors, final, history, scores, new_solves, scales, *folded = mean_forward(*args)
        ctx.erase = erase
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            *(cu_seqlens, q, k, writes, strength, log_decay, errors if erase else v, history),
            *((q, k, writes) if folded[0] is None else folded),
            *(scores, new_solves if solves is None else solves, scales),
        )
        return y, errors if return_errors else None, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Tensors:
        cu_seqlens, *saved = ctx.saved_tensors
        dy, derrors, dfinal = contiguous(*output_gradients)
        if dy is None:
            dy = torch.zeros_like(saved[5], dtype=saved[0].dtype)
        flags = ctx.erase, ctx.needs_input_grad[7], ctx.needs_input_grad[0]
        gradients = mean_backward(*saved[:7], saved[7:], dy, derrors, dfinal, cu_seqlens, *flags)
        return gradients[-1], *gradients[:-1], *(None,) * 7


def mean_pass(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    mean: Tensor | None,
    *,
    strength: Tensor | None,
    writes: Tensor | None,
    remainder: Tensor | None,
    erase: bool,
    solve: Tensor | None,
    twist: Tensor | None,
    cu_seqlens: Tensor | None,
    return_errors: bool,
    return_state: bool,
) -> Reads:
    """See `Backend.mean_pass`."""
    tensors = contiguous(q, k, v, writes, strength, log_decay, mean, solve, cu_seqlens, remainder)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    args = *tensors, erase, return_errors, return_state, training
    y, errors, final = _MeanPass.apply(twist, *args) if training else mean_forward(*args)[:3]
    return Reads(y, v if return_errors and not erase else errors, final)
