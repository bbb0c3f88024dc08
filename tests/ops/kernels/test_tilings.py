"""The tilings that small calls on this GPU would not choose."""

import pytest
import torch

from support.cases import Case, assert_matches_reference, evaluate, make_inputs

tiling = pytest.importorskip("memlayers.ops.kernels.tiling")

SHAPE = {"backend": "triton", "dtype": torch.bfloat16, "key_heads": 1, "heads": 1, "length": 200}


@pytest.mark.gpu
@pytest.mark.parametrize("shared_memory", [227 * 1024, 99 * 1024])
@pytest.mark.parametrize(
    "case",
    [
        Case("additive", dim=128, width=128, **SHAPE),
        Case("delta", dim=256, width=192, **SHAPE),
        Case("delta", "diagonal", dim=128, width=128, **SHAPE),
        Case("bayesian", dim=128, width=128, **SHAPE),
    ],
    ids=str,
)
def test_each_portable_tiling_matches_the_token_loop(case, shared_memory, monkeypatch):
    """On Hopper, Gluon takes the common calls. Other GPUs and Triton releases run these."""
    monkeypatch.setattr(tiling, "gpu_of", lambda _: tiling.Gpu(132, shared_memory, hopper=False))
    assert_matches_reference(case, make_inputs(case))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case("additive", dim=128, width=128, **SHAPE | {"batch": 70}),
        Case("delta", dim=128, width=128, **SHAPE | {"batch": 70}),
        Case(
            "delta",
            dim=96,
            width=80,
            borders=(0, 1, 1, 129, *range(300, 600, 4), 899),
            **SHAPE | {"length": 900},
        ),
        # Each set of buffers is used several times, by two preparers and with three tiles of keys.
        Case("delta", dim=32, width=32, **SHAPE | {"batch": 70, "heads": 2, "length": 650}),
        Case("delta", dim=128, width=128, **SHAPE | {"batch": 9, "length": 650}),
        Case("delta", dim=160, width=192, **SHAPE | {"batch": 9, "length": 650}),
    ],
    ids=str,
)
def test_a_call_that_fills_the_gpu_matches_the_token_loop_every_time(case):
    inputs = make_inputs(case)
    first = assert_matches_reference(case, inputs)
    for _ in range(5):  # a race between warps would move the result
        torch.testing.assert_close(evaluate(case, inputs), first, rtol=0, atol=0)
