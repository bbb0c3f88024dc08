"""Before an op's first call, start compiling all its kernels at once, the backward's too.

One after another they would take up to a minute. The op is run on one token with nothing launched,
so it needs no list of its own kernels.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from memlayers.ops.kernels.launch import compiling_ahead
from memlayers.ops.types import Filter, Inputs

_rehearsed: set[tuple[Any, ...]] = set()


def rehearse(rule: Callable[..., Any], backend: Any, inputs: Inputs, *rest: Any) -> None:
    """Prepare for `rule(backend, inputs, *rest)`. A kernel that this misses compiles when used."""
    k, v, training = inputs.k, inputs.v, torch.is_grad_enabled()
    given = [x.ndim if isinstance(x, Tensor) else x for x in inputs[3:]]
    form = rule, training, k.dtype, k.shape[2:], v.shape[2:], rest[-1], *given

    def on_one_token() -> Tensor:
        return rule(backend, *(_one_token(x, "", training) for x in (inputs, *rest)))[0]

    rehearse_once(form, k, on_one_token)


def rehearse_once(form: tuple[Any, ...], like: Tensor, call: Callable[[], Tensor]) -> None:
    """Compile what `call` and its backward launch, the first time that `form` comes."""
    if form in _rehearsed or not like.is_cuda or torch.cuda.is_current_stream_capturing():
        return
    # Anomaly detection would check the unfilled buffers; and no thread can start during shutdown.
    if torch.is_anomaly_enabled() or not threading.main_thread().is_alive():
        return
    _rehearsed.add(form)

    def run() -> None:
        with compiling_ahead(), torch.autograd.set_multithreading_enabled(False):
            y = call()
            if y.requires_grad:
                y.backward(torch.empty_like(y))

    # A new thread has none of the caller's hooks and modes, which must not see these operations.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


def _one_token(x: Any, name: str, training: bool) -> Any:
    if isinstance(x, Inputs | Filter):
        return type(x)(*(_one_token(part, name, training) for name, part in x._asdict().items()))
    if not isinstance(x, Tensor):
        return x
    sizes = {"cu_seqlens": (2,), "mean": (1,), "cov": (1,)}.get(name, (1, 1))
    first = x.detach()[tuple(map(slice, sizes))]
    return first.requires_grad_(training and x.requires_grad)
