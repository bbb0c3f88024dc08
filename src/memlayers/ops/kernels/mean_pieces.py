"""Launching the mean scan. Sequences too few to fill a GPU are cut into pieces that run at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.forgetting import find_tails
from memlayers.ops.kernels.launch import Tensors
from memlayers.ops.kernels.mean_scan import join_pieces, mean_scan
from memlayers.ops.kernels.pack import Pack, constants_of
from memlayers.ops.kernels.tiling import SPAN, Spec

if tiling.TESTED_TRITON:
    from memlayers.ops.kernels import mean_hopper, mean_hopper_fused

# Below this, a piece's extra launches cost more than running it beside the others saves.
SHORTEST_PIECE = 1024


class Scan(NamedTuple):
    """One direction of a mean pass. The tuples are in the order of `mean_scan`'s arguments."""

    pack: Pack
    spec: Spec
    prepared: Tensors
    inputs: Tensors
    outputs: Tensors
    numbers: Tensors  # the strength and the decay
    # Fills `prepared`, given what is skipped and the size of a piece. The backward has none.
    prepare: Callable[[Pack, Tensor | None, int], None] | None = None

    @property
    def along_keys(self) -> bool:
        """Whether w is a multiple of k, under a scalar decay."""
        return self.prepared[2] is None


def run_scan(scan: Scan) -> None:
    pack, spec, prepared, inputs, outputs, numbers, prepare = scan
    if pack.traced:
        return
    gpu, backward = tiling.gpu_of(pack.like.device), prepare is None
    streams = 1 + (prepared[1] is not None) + (prepared[2] is not None) + (prepared[6] is not None)
    spec = tiling.for_mean_scan(spec, gpu, streams, outputs[2] is not None)
    gluon = inputs[1] is None and tiling.suits_gluon(spec, pack.like)
    fused = gluon and scan.along_keys and not backward
    forms = tiling.for_gluon_mean_scan(spec, fused) if gluon else (spec,)
    main = forms[0]
    capacity = gpu.multiprocessors * main.scanners if fused else gpu.programs(main)
    size = pack.piece_size(main.heads * main.value_tiles, capacity, SHORTEST_PIECE, SPAN)
    tiles = pack.pieces(size) * main.value_tiles
    if tiles * main.heads <= gpu.multiprocessors:  # each can have a multiprocessor to itself
        main = forms[-1]

    if prepare and not fused:
        prepare(pack, None, size)
    if size < pack.length:
        borders = _find_borders(scan, spec, size, fused)
    else:
        borders = pack.like.new_empty(0, dtype=torch.float32)
    args: tuple[Any, ...] = prepared, inputs[0], (inputs[2], borders), outputs, size
    flags: dict[str, Any] = {"BORDER_ROWS": spec.summary_rows} if gluon else {}
    if fused:
        kernel, args = mean_hopper_fused.mean_scan, (numbers, *args)
    elif gluon:
        kernel, flags["BACKWARD"] = mean_hopper.mean_scan, backward
    else:
        kernel, flags["BACKWARD"] = mean_scan, backward
        args = prepared, *inputs, borders, None, *outputs, size
    if pack.run(kernel, tiles // main.scanners, main, *args, **flags):
        # Compile what other sizes would need now, so that none of them has to wait.
        for form in forms:
            pack.run(kernel, 0, form, *args, **flags)
        _find_borders(scan._replace(pack=pack.emptied()), spec, size, fused)


def _find_borders(scan: Scan, spec: Spec, size: int, unprepared: bool) -> Tensor:
    """The true states at the borders between pieces of this size."""
    pack, cuts, backward = scan.pack, scan.pack.tokens // size, scan.prepare is None
    shape = cuts + 1, spec.heads, spec.summary_rows, spec.key_dim
    borders, skips = pack.like.new_empty(shape, dtype=torch.float32), None
    if scan.along_keys:
        skips = pack.like.new_empty(shape[:2], dtype=torch.int32)
        tensors = scan.prepared[1], *scan.numbers, skips
        pack.run(find_tails, cuts, tiling.whole_rows(spec, 4), *tensors, size, BACKWARD=backward)
    if scan.prepare and unprepared:
        scan.prepare(pack, skips, size)
    args = scan.prepared, *scan.inputs, borders, skips, *(None,) * len(scan.outputs), size
    pack.run(mean_scan, cuts * spec.summary_rows // spec.value_tile, spec, *args, BACKWARD=backward)
    tiles, flags = tiling.for_join(spec), {"SCAN": constants_of(spec), "BACKWARD": backward}
    pack.run(join_pieces, cuts * tiles.value_tiles, tiles, borders, skips, size, **flags)
    return borders
