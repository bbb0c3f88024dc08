"""Compiling and starting kernels, and showing them to `torch.compile`.

A layer's kernels are short enough for the host to be the limit, so a launch that has been seen
before goes straight to the compiled kernel.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
import triton
from torch import Tensor

from memlayers.ops.kernels.replay import recording, run_or_replay, tensors_in
from memlayers.ops.kernels.tiling import TESTED_TRITON
from memlayers.ops.modes import is_traced

Tensors = tuple[Tensor | None, ...]
Starter = Callable[..., None]  # takes the number of programs, and then the arguments

_INTERPRETED = triton.knobs.runtime.interpret
_PLAIN = frozenset([type(None), bool, int, float, str])
_compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 12), "memlayers-compile")
_compiling: dict[tuple[Any, ...], Future[Any]] = {}
_starters: dict[tuple[Any, ...], Starter | None] = {}
_size_places: dict[int, list[int]] = {}
_loading = threading.Lock()
_only_compile = ContextVar("only_compile", default=False)


def launch(function: Any, programs: int, *args: Any, **constants: Any) -> bool:
    """Run a kernel on its tensors' device. Returns whether this form of it is new.

    Only compile-time constants and Triton's options may be given by name.
    """
    start, new = None, False
    if not _INTERPRETED:
        kinds, addresses = _describe(args)
        for index in _sizes(function):
            kinds[index] = args[index] >> 31  # only its width matters
        key = id(function), *kinds, *constants.items()
        start = _starters.get(key)
        new = start is None and key not in _starters
    if _only_compile.get():
        if new and key not in _compiling:
            _ = function.cache_key  # here, since it depends on the order in which it is asked for
            _compiling[key] = _compilers.submit(_compile, function, args, constants)
        return new
    if new:
        begun = _compiling.pop(key, None)
        kernel = begun.result() if begun else _compile(function, args, constants)
        start = _starter(kernel, _device_of(args), len(function.params) - len(args))
        _starters[key] = start
    run = start or partial(_start_by_triton, function, constants)
    if recorder := recording.get():
        recorder.add(partial(run, programs), args, address=start is not None)
    run(programs, *(addresses if start else args))
    return new


def _start_by_triton(function: Any, constants: dict[str, Any], programs: int, *args: Any) -> None:
    # The interpreter calls PyTorch, which a recording must not take for the launcher's own work.
    with torch._C.DisableTorchFunction(), torch.cuda.device(_device_of(args)):
        function[(programs,)](*args, **constants)


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Launches run nothing, and their kernels compile side by side in the background."""
    token = _only_compile.set(True)
    try:
        yield
    finally:
        _only_compile.reset(token)


def _describe(args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """All that a compiled kernel may assume about each argument; and what the kernel is given."""
    kinds, values = list(args), list(args)
    for index, x in enumerate(args):
        kind = type(x)
        if kind in _PLAIN:  # most are, and this is far quicker than asking for a subclass
            continue
        if kind is tuple:
            inner_kinds, inner_values = _describe(x)
            kinds[index], values[index] = tuple(inner_kinds), tuple(inner_values)
        elif isinstance(x, Tensor):
            values[index] = address = x.data_ptr()
            kinds[index] = x.dtype, x.get_device(), address & 15 == 0
    return kinds, values


def _sizes(function: Any) -> list[int]:
    """Where a kernel has the arguments that it is not specialised for."""
    if id(function) not in _size_places:  # a kernel's own hash is slow
        _size_places[id(function)] = [x.num for x in function.params if x.do_not_specialize]
    return _size_places[id(function)]


def _device_of(args: tuple[Any, ...]) -> int:
    tensors = list(tensors_in(args))
    devices = {str(x.device) for x in tensors}
    if len(devices) > 1:
        raise ValueError(f"inputs and weights must be on one device, but are on {sorted(devices)}")
    return tensors[0].get_device()


def _compile(function: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    with torch.cuda.device(_device_of(args)):
        return function.warmup(*args, grid=(1,), **constants)


def _starter(kernel: Any, device: int, named: int) -> Starter | None:
    """Load a kernel, and return the short way to run it, on a release that has been tested.

    Two threads that load at once can get each other's launcher, so this is never done in the
    background.
    """
    if not TESTED_TRITON:
        return None
    with _loading, torch.cuda.device(device):
        run, stream_of = kernel.run, triton.runtime.driver.active.get_current_stream
    if run.global_scratch_size or run.profile_scratch_size:
        return None
    flags = run.launch_cooperative_grid, run.launch_pdl
    handles = kernel.function, *flags, None, None, kernel.packed_metadata, None, None, None
    run, unread, current_device = run.launch, (None,) * named, torch._C._cuda_getDevice

    def start(programs: int, *values: Any) -> None:
        if current_device() == device:
            run(programs, 1, 1, stream_of(device), *handles, *values, *unread)
        else:
            with torch.cuda.device(device):
                start(programs, *values)

    return start


def contiguous(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if x is None else x.contiguous() for x in tensors)


def replayed(function: Callable[..., Tensors]) -> Callable[..., tuple[Any, ...]]:
    """Mark a launcher whose steps may be recorded and repeated. `replay.py` has the conditions."""

    def call(*args: Any) -> Tensors:
        if is_traced(args[0]) or _only_compile.get():
            return function(*args)
        return run_or_replay(function, args)

    return call


def opaque(function: Callable[..., Tensors]) -> Callable[..., tuple[Any, ...]]:
    """Make a launcher one node of a compiled graph. Eager calls skip the dispatcher, and replay.

    The launcher is its own fake implementation: it allocates, but a `Pack.traced` launches nothing.
    An operator cannot return None, so an empty Boolean tensor stands for it.
    """

    @wraps(function)
    def filled(*args: Any) -> list[Tensor]:
        return [args[0].new_empty(0, dtype=torch.bool) if x is None else x for x in function(*args)]

    filled.__annotations__["return"] = list[Tensor]
    operator = torch.library.custom_op(f"memlayers::{function.__name__}", filled, mutates_args=())
    operator.register_fake(filled)
    eager = replayed(function)

    def call(*args: Any) -> Tensors:
        if torch.compiler.is_compiling():
            return tuple(None if x.dtype == torch.bool else x for x in operator(*args))
        return eager(*args)

    return call
