"""The ops trace as one graph, for any length, and never wait on the device."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from memlayers import ops
from support.cases import RULES, Case, call, evaluate, make_inputs, on_backends

PACKED = {"length": 40, "borders": (0, 9, 9, 33)}
RICH = Case("bayesian", "rotation", groups=2, width=96, carry=True, diagnostics=True, **PACKED)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@on_backends([Case("additive"), Case("delta", **PACKED), RICH])
def test_compiled_equals_eager(case):
    inputs = make_inputs(case)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    case.assert_close(evaluate(case, inputs, compiled), evaluate(case, inputs))


@on_backends([Case("bayesian", state=False)])
def test_new_lengths_do_not_compile_again(case):
    def read(q, k, v, log_decay):
        return ops.bayesian(q, k, v, 0.1, 2.0, 3.0, log_decay=log_decay, backend=case.backend)[0]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(read, fullgraph=True, dynamic=True, backend=counter)
    for length in (21, 70, 131):
        inputs = make_inputs(replace(case, length=length))
        tensors = [inputs[name] for name in ("q", "k", "v", "log_decay")]
        case.assert_close({"y": compiled(*tensors)}, {"y": read(*tensors)})
    assert counter.frame_count == 1


@on_backends([Case("bayesian", **PACKED)])
def test_activation_checkpointing(case):
    inputs = make_inputs(case)
    got = evaluate(case, inputs, lambda *args: checkpoint(call, *args, use_reentrant=False))
    torch.testing.assert_close(got, evaluate(case, inputs))


@pytest.mark.parametrize("case", [Case("delta"), RICH], ids=str)
def test_chunked_needs_no_values_on_the_host(case):
    inputs = make_inputs(case)
    on_meta = evaluate(case, {name: x.to("meta") for name, x in inputs.items()})
    for name, x in evaluate(case, inputs).items():
        assert (on_meta[name].shape, on_meta[name].dtype) == (x.shape, x.dtype), name


@pytest.mark.gpu
@on_backends([Case(rule, **PACKED) for rule in RULES] + [RICH])
def test_nothing_waits_on_the_device(case):
    inputs = make_inputs(case)
    leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]

    def gradients():
        total = sum(x.float().sum() for x in call(case, inputs).values())
        return torch.autograd.grad(total, leaves)

    want = gradients()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = gradients()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, want)
