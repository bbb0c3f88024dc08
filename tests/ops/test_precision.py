"""Long and ill-conditioned inputs, reduced-precision modes, and very large tensors."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memlayers import ops
from memlayers.ops.modes import full_precision
from support.cases import (
    DEVICE,
    RULES,
    Case,
    assert_matches_reference,
    call,
    evaluate,
    expected,
    in_float64,
    make_inputs,
    on_backends,
)
from support.tolerances import error

LONG = Case("bayesian", batch=1, length=2**15, key_heads=1, heads=2, dim=128, width=128)
# Log decay, ℓ², r², and the largest error of reads by random queries in float32 and in 16 bits.
# With no decay the variance of unwritten directions grows without bound, and rounding collects
# there, in the float32 token loop too.
REGIMES = {
    "slow-decay": (-1e-3, 0.05, 2.0, 1.4e-5, 1.6e-2),
    "no-decay": (0.0, 0.05, 0.05, 1e-2, 2e-1),
    "little-noise": (0.0, 1e-4, 1e-3, 8e-3, 1.8e-1),
}


def repeated_keys(case, log_decay, process_var, obs_var):
    """20 keys, over and over. Even tokens read one of them, and odd tokens a random direction."""
    inputs = make_inputs(case)
    picks = torch.randint(20, (2, case.length), generator=torch.Generator().manual_seed(0))
    inputs["q"][:, ::2] = inputs["k"][:, picks[0, ::2]]
    inputs["k"] = inputs["k"][:, picks[1]]
    inputs["cov"] = torch.eye(case.dim, device=DEVICE).expand_as(inputs["cov"])
    fills = {"log_decay": log_decay, "process_var": process_var, "obs_var": obs_var, "mean": 0}
    for name, value in fills.items():
        inputs[name].fill_(value)
    return inputs


def assert_positive_definite(cov):
    assert error(cov, cov.mT) < 1e-6
    assert torch.linalg.eigvalsh(cov.detach().cpu().double()).min() > 0


@pytest.mark.parametrize("regime", REGIMES)
@on_backends([], chunked=[replace(LONG, heads=1)], kernels=[replace(LONG, dtype=torch.bfloat16)])
def test_twenty_keys_repeated_over_32k_tokens(case, regime):
    *setting, in_float32, in_16_bits = REGIMES[regime]
    inputs = repeated_keys(case, *setting)
    got = evaluate(case, inputs)
    # The contract holds this within 1e-9 of the token loop, which would take minutes here.
    want = call(replace(case, backend="chunked"), in_float64(inputs))["y"]
    assert all(x.isfinite().all() for x in got.values())
    assert_positive_definite(got["cov"])
    case.assert_close({"y": got["y"][:, ::2]}, {"y": want[:, ::2]})
    bound = in_float32 if case.dtype == torch.float32 else in_16_bits
    assert error(got["y"][:, 1::2], want[:, 1::2]) <= bound


REPEATING = [Case("bayesian", batch=1, length=2048)]


@on_backends([], chunked=REPEATING, kernels=REPEATING)
def test_the_gain_pass_keeps_the_digits_of_float32(case):
    """Random keys would hide products in TF32, which is Triton's default."""
    inputs = repeated_keys(case, *REGIMES["no-decay"][:3])
    want = call(replace(case, backend="chunked"), in_float64(inputs))["y"]
    case.assert_close({"y": evaluate(case, inputs)["y"][:, ::2]}, {"y": want[:, ::2]})


@contextmanager
def reduced_matmul_precision():
    """TF32 on a GPU, and bfloat16 on a CPU that has it."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)


MATMUL = (torch.backends.cuda if DEVICE == "cuda" else torch.backends.mkldnn).matmul
MODES = {
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "tf32": reduced_matmul_precision,
}


@pytest.mark.parametrize("mode", MODES)
@on_backends(
    [Case("bayesian", dynamics, batch=1, length=300) for dynamics in ("scalar", "rotation")],
    chunked=[Case("bayesian", "rotation", backend="reference", batch=1, length=20)],
)
def test_reduced_precision_modes_change_nothing(case, mode):
    inputs = repeated_keys(case, 0.0, 1e-4, 1e-3)
    want = evaluate(case, inputs)
    with MODES[mode]():
        got = evaluate(case, inputs)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("mode", MODES)
@on_backends([Case("bayesian", length=1)])
def test_reduced_precision_modes_change_no_step(case, mode):
    def stepped(mean, cov, **inputs):
        state = ops.State(mean.clone(), cov.clone())
        return ops.step("bayesian", state=state, backend=case.backend, **inputs), state

    inputs = make_inputs(case)
    want = stepped(**inputs)
    with MODES[mode]():
        got = stepped(**inputs)
    torch.testing.assert_close(got, want)


def test_no_product_of_the_chunked_back_end_may_be_rounded():
    """Many CPUs ignore the setting, so results alone would not show it."""
    allowed = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "mm." in str(operator).replace("_.", "."):
                allowed.add(MATMUL.fp32_precision)
            return operator(*args, **kwargs or {})

    case = Case("bayesian", "rotation", length=3)
    inputs, token = make_inputs(case), make_inputs(replace(case, length=1))
    state = ops.State(token.pop("mean"), token.pop("cov"))
    with reduced_matmul_precision(), Products():
        evaluate(case, inputs)
        ops.step("bayesian", state=state, backend="chunked", **token)
    assert allowed == {"ieee"}


def test_tf32_stays_off_until_the_last_call_ends_and_then_follows_the_global_setting():
    """Calls on two threads overlap like this."""
    first, second = (full_precision(torch.device(DEVICE)) for _ in range(2))
    MATMUL.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    try:
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert MATMUL.fp32_precision == "ieee"
        assert MATMUL.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert MATMUL.fp32_precision == "none"


@on_backends([Case("bayesian", "identity", batch=1, key_heads=1, heads=1, dim=8, width=8)])
def test_a_state_survives_a_million_tokens_and_decodes_on(case):
    block = replace(case, length=2**16)
    inputs = make_inputs(block)
    state = {}
    for _ in range(16):
        state = call(block, inputs | state)
        del state["y"]
    token = make_inputs(replace(case, length=1))
    for _ in range(200):
        state = call(case, token | state)
        assert state.pop("y").isfinite().all()
    arguments = {name: x for name, x in token.items() if name not in state}
    for _ in range(1000):
        y = ops.step("bayesian", state=ops.State(**state), backend=case.backend, **arguments)
    assert y.isfinite().all()
    assert_positive_definite(state["cov"])


@on_backends(
    [Case("additive", "undamped_rotation", batch=1, length=2**15, key_heads=1, heads=1)],
    interpreted=[Case("additive", "undamped_rotation", batch=1, length=600, dim=8, width=8)],
)
def test_the_running_angle_does_not_drift(case):
    inputs = make_inputs(case)
    inputs["angle"].fill_(3.0)
    inputs["weight"].zero_()
    turned = 3.0 * torch.arange(1, case.length + 1, dtype=torch.float64, device=DEVICE)[:, None]
    pairs = torch.view_as_complex(inputs["q"][0, :, 0].double().unflatten(1, (-1, 2)))
    q = torch.view_as_real(pairs * torch.exp(-1j * turned)).flatten(1)
    want = q @ inputs["mean"][0, 0].double()
    case.assert_close({"y": call(case, inputs)["y"][0, :, 0]}, {"y": want})


def test_a_covariance_that_is_not_positive_gives_nan_not_numbers():
    case = Case("bayesian")
    inputs = make_inputs(case)
    inputs["cov"] *= -10
    assert call(case, inputs)["y"].isnan().all()


def test_noise_below_the_rounding_of_float32_stays_finite():
    case = Case("bayesian", batch=1, length=500, dim=16)
    got = evaluate(case, repeated_keys(case, 0.0, 1e-8, 1e-8))
    assert all(x.isfinite().all() for x in got.values())


@on_backends([Case(rule, batch=16400, length=3, dim=8, width=8) for rule in RULES[1:]])
def test_more_than_65535_heads_in_all(case):
    assert_matches_reference(case, make_inputs(case))


@pytest.mark.gpu
def test_tensors_of_more_than_2_to_the_31_elements():
    """One test for both passes, so that two workers never hold this much memory at once."""
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("needs a GPU with 80 GB")
    case = Case("delta", backend="triton", dtype=torch.bfloat16, length=1024, dim=8, width=128)
    case = replace(case, batch=1, key_heads=1, heads=1)

    def last_of_many(case, inputs):
        rows = 2**31 // (case.length * max(case.dim, case.width)) + 2
        many = {name: x.new_zeros(()).expand(rows - 1, *x.shape[1:]) for name, x in inputs.items()}
        many = {name: torch.cat([many[name], x]) for name, x in inputs.items()}
        return {name: x[-1:].clone() for name, x in call(case, many).items()}

    inputs = make_inputs(case)
    got = evaluate(case, inputs, last_of_many)
    torch.cuda.empty_cache()
    case.assert_close(got, expected(case, inputs))

    case = replace(case, rule="bayesian", dim=96, width=8)
    inputs = make_inputs(case)
    got = last_of_many(case, inputs)
    torch.cuda.empty_cache()
    case.assert_close(got, call(replace(case, backend="chunked"), in_float64(inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES[1:])
def test_the_gradient_of_the_angle_does_not_drift(rule):
    case = Case(rule, "scalar_rotation", "triton", torch.bfloat16, batch=1, length=8192)
    inputs = make_inputs(case)
    inputs["log_decay"] = torch.nn.functional.logsigmoid(inputs["v"][..., 0].float())
    want = evaluate(replace(case, backend="chunked"), in_float64(inputs))
    case.assert_close(evaluate(case, inputs), want)


@pytest.mark.gpu
@pytest.mark.parametrize("log_decay", [0.0, -1e-6, -1e-5])
def test_a_slow_decay_survives_many_pieces(log_decay):
    case = Case("additive", backend="triton", dtype=torch.bfloat16, batch=1, length=65536)
    inputs = make_inputs(case)
    inputs["log_decay"].fill_(log_decay)
    want = evaluate(replace(case, backend="chunked"), in_float64(inputs))
    case.assert_close(evaluate(case, inputs), want)
