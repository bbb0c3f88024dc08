"""Bad arguments get an error that names them; good ones reach the right back end."""

import math

import pytest
import torch

from memlayers import ops
from support.cases import RULES, Case, make_inputs


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def filter_with(**changes):
    arguments = {"q": zeros(1, 5, 2, 8), "k": zeros(1, 5, 2, 8), "v": zeros(1, 5, 4, 6)}
    return ops.bayesian(**arguments | {"process_var": 0.1, "obs_var": 1.0} | changes)


def packed(*borders):
    return {"cu_seqlens": torch.tensor(borders)}


MEAN = zeros(1, 4, 8, 6)
BAD = [
    ({"q": zeros(5, 2, 8)}, r"q has shape \[5, 2, 8\], but must be \[B, T, Hk, D\]"),
    ({"q": zeros(1, 5, 2, 4)}, r"q has shape \[1, 5, 2, 4\], but must match k, \[1, 5, 2, 8\]"),
    ({"v": zeros(1, 4, 4, 6)}, r"v has shape \[1, 4, 4, 6\].* \[1, 5\]"),
    ({"v": zeros(1, 5, 3, 6)}, "v has shape .* a multiple of the 2 heads of k"),
    ({"v": zeros(1, 5, 4, 2**14 + 1)}, "v has shape .* at most 16384 channels"),
    (dict.fromkeys("qk", zeros(1, 5, 2, 2**14 + 1)), "k has shape .* at most 16384 channels"),
    ({"v": [1.0]}, "v has type list, but must be a tensor"),
    ({"k": zeros(1, 5, 2, 8, dtype=torch.int64)}, "k is torch.int64, but must be a floating"),
    ({"k": zeros(1, 5, 2, 8, device="meta")}, "k is on meta, but must be on cpu"),
    ({"obs_var": zeros(4, device="meta")}, "obs_var is on meta, but must be on cpu"),
    ({"log_decay": zeros(1, 5, 2)}, r"log_decay has shape \[1, 5, 2\].* \[1, 5, 4\]"),
    ({"log_decay": zeros(1, 5, 4, 4)}, r"log_decay .* \[B, T, H, D\] = \[1, 5, 4, 8\]"),
    ({"log_decay": zeros(1, 5, 4, 8), "angle": zeros(1, 5, 4, 4)}, r"log_decay .* D/2\]"),
    ({"log_decay": 0.9}, "log_decay is 0.9, but must be at most 0"),
    ({"angle": zeros(1, 5, 4, 8)}, r"angle has shape .* \[1, 5, 4, 4\]"),
    ({"q": zeros(1, 5, 2, 7), "k": zeros(1, 5, 2, 7), "angle": zeros(1)}, "even, but D = 7"),
    ({"process_var": -0.1}, "process_var is -0.1, but must be finite and at least 0"),
    ({"process_var": math.nan}, "process_var is nan"),
    ({"process_var": None}, "process_var has type NoneType, but must be a number or a tensor"),
    ({"obs_var": 0}, "obs_var is 0, but must be finite and above 0"),
    ({"obs_var": zeros(1, 5, 4, 4)}, "obs_var has G = 4 groups, which must divide m = 6"),
    ({"prior_var": -1}, "prior_var is -1"),
    ({"prior_var": zeros(2)}, r"prior_var has shape \[2\].* \[H\] = \[4\]"),
    ({"log_carry": 0.5}, "log_carry is 0.5, but must be at most 0"),
    ({"state": MEAN}, "state has type Tensor, but must be an ops.State"),
    ({"state": ops.State(MEAN.mT)}, r"state.mean has shape \[1, 4, 6, 8\].* \[1, 4, 8, 6\]"),
    ({"state": ops.State(MEAN)}, "state.cov has type NoneType, but must be a tensor"),
    ({"state": ops.State(MEAN, zeros(1, 4, 8, 8))}, r"state.cov .* \[1, 4, 1, 8, 8\]"),
    ({"state": ops.State(MEAN), **packed(0, 2, 5)}, r"state.mean .* \[2, 4, 8, 6\]"),
    ({"cu_seqlens": [0, 5]}, "cu_seqlens has type list, but must be a tensor"),
    (packed(0.0, 5.0), "cu_seqlens is torch.float32, but must be int32 or int64"),
    (packed(0), r"cu_seqlens has shape \[1\]"),
    (packed(1, 5), "cu_seqlens .* must start at 0"),
    (packed(0, 3, 2), "cu_seqlens .* never fall"),
    (packed(0, 6), "cu_seqlens .* end at T = 5"),
    (dict.fromkeys("qkv", zeros(2, 5, 2, 8)) | packed(0, 5), "B must be 1, but B = 2"),
    ({"backend": "fast"}, "backend is 'fast', but must be one of auto, reference, chunked, triton"),
]


@pytest.mark.parametrize(("changes", "message"), BAD, ids=range(len(BAD)))
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        filter_with(**changes)


def test_triton_says_what_it_cannot_run(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for changes, message in [
        ({}, "needs CUDA tensors .* but they are on cpu"),
        ({"v": zeros(1, 5, 4, 6, dtype=torch.float64)}, "but got torch.float64"),
        (dict.fromkeys("qk", zeros(1, 5, 2, 257)), "at most 256 channels, but got D = 257"),
    ]:
        with pytest.raises(ValueError, match=message):
            filter_with(backend="triton", **changes)


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_auto_is_chunked_off_cuda(device):
    assert ops.resolve_backend("auto", device, torch.float32) == "chunked"


@pytest.mark.gpu
def test_auto_is_triton_where_it_can_run():
    assert ops.resolve_backend("auto", "cuda", torch.bfloat16, 256) == "triton"
    assert ops.resolve_backend("auto", "cuda", torch.bfloat16, 512) == "chunked"
    assert ops.resolve_backend("auto", "cuda", torch.float64) == "chunked"


def test_mixed_dtypes_are_promoted():
    y, state = filter_with(q=zeros(1, 5, 2, 8).bfloat16(), obs_var=torch.ones(4).double())
    assert y.dtype == state.mean.dtype == state.cov.dtype == torch.float32


@pytest.mark.parametrize("backend", ["reference", "chunked"])
@pytest.mark.parametrize("rule", RULES)
def test_the_state_can_be_left_out(rule, backend):
    inputs, op = make_inputs(Case(rule, state=False, length=9)), getattr(ops, rule)
    y, state = op(**inputs, return_state=False, backend=backend)
    assert state is None
    assert torch.equal(y, op(**inputs, backend=backend)[0])
