"""An op's inputs, its call, its check, and the least work that it needs."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memlayers import ops
from memlayers.bench import peers
from memlayers.bench.cases import OURS, OpCase
from memlayers.bench.measure import Check, Work, all_finite, relative_error

LOOP_TOKENS = 4096  # the longest sequence that the token loop checks
CPU_CHECK_TOKENS = 32768
PEER_LOOP_TOKENS = 160


def recurrence_flops(rule: str, dim: int, value_dim: int) -> int:
    """For one token and head, in the token loop, which does the least arithmetic."""
    mean = (4 if rule == "additive" else 6) * dim * value_dim
    return mean + (4 * dim * dim if rule == "bayesian" else 0)


def op_work(
    case: OpCase, implementation: str, backward: bool, device: torch.device, dtype: torch.dtype
) -> Work:
    inputs = peers.op_inputs(implementation, _inputs(case, device, dtype))
    inputs = {name: x.requires_grad_(backward) for name, x in inputs.items()}
    d_y, packing = torch.randn_like(inputs["v"]), {}
    if case.pack:
        borders = list(accumulate(case.pack, initial=0))
        packing["cu_seqlens"] = torch.tensor(borders, dtype=torch.int32, device=device)
    ours = partial(_reads, case.rule)
    op = peers.Op(ours) if implementation == OURS else peers.op(implementation, case)

    def run(function: Callable[..., Tensor], inputs: dict[str, Tensor], d_y: Tensor) -> list:
        with torch.set_grad_enabled(backward):
            y = function(**inputs, **{name: x.to(d_y.device) for name, x in packing.items()})
        return [y, *torch.autograd.grad(y, list(inputs.values()), d_y)] if backward else [y]

    def check() -> Check:
        """Heads and rows are independent, so the last of each stands for all, in float64."""
        results = run(op.call, inputs, d_y)
        got = [x[-1:, :, -1:].detach().float() / op.scale for x in results]
        part = {name: x[-1:, :, -1:].detach().cpu() for name, x in inputs.items()}
        if op.own_loop:
            start = {name: x[:, :PEER_LOOP_TOKENS].float() for name, x in part.items()}
            error = relative_error(got[0][:, :PEER_LOOP_TOKENS], op.own_loop(**start))
            against = "its own loop (the first reads only)"
        else:
            loop = device.type == "cpu" and case.length <= LOOP_TOKENS
            against = "reference" if loop else "chunked"
            # While workers share a GPU its small launches queue up, so only long rows use it.
            where = device if case.length > CPU_CHECK_TOKENS else "cpu"
            part = {name: x.to(where).double().requires_grad_(backward) for name, x in part.items()}
            want = run(partial(ours, backend=against), part, d_y[-1:, :, -1:].to(where).double())
            error = max(map(relative_error, got, want))
        if dtype == torch.float32:
            tolerance = 1e-3 if case.rule == "bayesian" else 1e-4
        else:
            tolerance = 2e-2 if backward else 1e-2
        return Check(error if all_finite(*results) else math.inf, tolerance, against)

    # The backward reads the inputs again and d_y, and writes a gradient for each input.
    read, written = sum(x.nbytes for x in inputs.values()), d_y.nbytes
    flops = math.prod(case.shape[:3]) * recurrence_flops(case.rule, *case.shape[3:])
    return Work(
        partial(run, op.call, inputs, d_y),
        check,
        least_bytes=3 * read + 2 * written if backward else read + written,
        least_flops=3 * flops if backward else flops,
    )


def _reads(rule: str, **arguments: Any) -> Tensor:
    return getattr(ops, rule)(**arguments, return_state=False)[0]


def _inputs(case: OpCase, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    torch.manual_seed(0)
    dim, value_dim = case.shape[3:]

    def normal(*channels: int) -> Tensor:
        return torch.randn(*case.shape[:3], *channels, device=device)

    inputs = {name: F.normalize(normal(dim), dim=-1).to(dtype) for name in "qk"}
    inputs["v"] = normal(value_dim).to(dtype)
    if case.dynamics != "identity":
        inputs["log_decay"] = F.logsigmoid(normal(dim) if case.dynamics == "diagonal" else normal())
    if case.dynamics == "rotation":
        inputs["angle"] = normal(dim // 2)
    if case.rule == "delta":
        inputs["rate"] = normal().sigmoid()
    if case.rule == "bayesian":
        inputs["process_var"] = 0.05 * (0.3 * normal()).exp()
        inputs["obs_var"] = (0.5 * normal()).exp()
    return inputs
