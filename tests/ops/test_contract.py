"""Every back end gives the float64 token loop's outputs, states and gradients."""

from dataclasses import replace

import pytest
import torch

from support.cases import (
    DYNAMICS,
    RULES,
    STATES,
    STRIDES,
    Case,
    assert_matches_reference,
    call,
    evaluate,
    expected,
    in_parts,
    make_inputs,
    on_backends,
    with_wide_keys,
)

SMALL = {"dim": 8, "width": 6}
ONE_HEAD = {"batch": 1, "key_heads": 1, "heads": 1}
EVERY_KIND = [Case(rule, dynamics, batch=1) for rule in RULES for dynamics in DYNAMICS]
EVERY_RULE = [Case(rule) for rule in RULES]
DECAYING = [Case(rule, dynamics, batch=1) for rule in RULES for dynamics in ("scalar", "diagonal")]


def exact(cases):
    return [replace(case, dtype=torch.float64, **SMALL) for case in cases]


@on_backends(
    EVERY_KIND,
    interpreted=EVERY_KIND,
    chunked=[
        *exact(EVERY_KIND),
        *(replace(case, dtype=torch.bfloat16) for case in EVERY_KIND[1::2]),
        *(replace(case, backend="reference", **SMALL) for case in EVERY_KIND[3::4]),
    ],
    kernels=[*EVERY_RULE, Case("bayesian", "diagonal"), Case("delta", dtype=torch.float16)],
)
def test_every_rule_and_dynamics(case):
    inputs = make_inputs(case)
    before = {name: x.clone() for name, x in inputs.items()}
    got = assert_matches_reference(case, inputs)
    assert got["y"].dtype == case.dtype
    assert all(got[name].dtype == inputs[name].dtype for name in STATES if name in got)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


@on_backends(
    [
        Case(rule, dynamics)
        for rule in RULES
        for dynamics in ("scalar_rotation", "undamped_rotation")
    ]
)
def test_rotation_with_less_than_a_decay_for_each_pair(case):
    assert_matches_reference(case, make_inputs(case))


@on_backends(
    [Case(rule, state=False) for rule in RULES],
    interpreted=[Case(rule, state=False, length=9) for rule in RULES],
    kernels=with_wide_keys(Case(rule, state=False, length=300) for rule in RULES),
)
def test_without_a_state(case):
    assert_matches_reference(case, make_inputs(case))


UNREAD_STATES = [Case("delta", state=state, length=300) for state in (False, True)]


@on_backends(UNREAD_STATES, kernels=with_wide_keys(UNREAD_STATES))
def test_a_final_state_that_has_no_gradient(case):
    def reads(case, inputs):
        return {"y": call(case, inputs)["y"]}

    inputs = make_inputs(case)
    case.assert_close(evaluate(case, inputs, reads), expected(case, inputs, function=reads))


FILTERS = [
    Case("bayesian", dynamics, batch=1, **options)
    for dynamics in ("identity", "scalar", "rotation")
    for options in (
        {"groups": 2, "width": 96},
        {"carry": True},
        {"diagnostics": True, "length": 40},
    )
]
EVERYTHING = Case("bayesian", groups=2, width=96, carry=True, diagnostics=True, length=20)


@on_backends(
    [*FILTERS, replace(EVERYTHING, dynamics="rotation", borders=(0, 3, 3, 17))],
    interpreted=[replace(EVERYTHING, batch=1, dim=16, width=32)],
    chunked=exact(FILTERS),
)
def test_noise_groups_carry_and_diagnostics(case):
    assert_matches_reference(case, make_inputs(case))


@on_backends(
    [
        replace(case, length=length, key_heads=1, heads=2)
        for case in DECAYING
        for length in (0, 1, 2, 7, 15, 17, 31, 33, 63, 64, 65)
    ],
    interpreted=[Case(rule, batch=1, length=length) for rule in RULES[1:] for length in (0, 1)],
    chunked=[replace(EVERYTHING, dynamics="rotation", length=length, batch=4) for length in (0, 1)],
    kernels=[  # around two chunks, which some kernels take at once
        replace(case, length=length)
        for case in with_wide_keys(EVERY_RULE)
        for length in (127, 128, 129)
    ],
)
def test_lengths(case):
    assert_matches_reference(case, make_inputs(case))


@on_backends([Case(rule, batch=0) for rule in RULES], interpreted=[Case("bayesian", batch=0)])
def test_an_empty_batch(case):
    assert_matches_reference(case, make_inputs(case))


SIZES = [(8, 8), (48, 96), (96, 8), (128, 128), (192, 256), (256, 192)]


@on_backends(
    [
        *(Case(rule, dim=d, width=m, **ONE_HEAD) for rule in RULES[1:] for d, m in SIZES),
        Case("additive", dim=256, width=256, **ONE_HEAD),
        Case("additive", "diagonal", dim=176, width=16, **ONE_HEAD),
        Case("delta", dim=16, width=16, **ONE_HEAD),
        Case("delta", "diagonal", dim=128, width=128, **ONE_HEAD),
        Case("bayesian", "diagonal", dim=256, width=256, **ONE_HEAD),
    ],
    interpreted=[
        Case(rule, dim=d, width=m, batch=1, length=5) for rule in RULES[1:] for d, m in SIZES[::2]
    ],
    chunked=[
        *(Case("additive", dim=d, width=m, **ONE_HEAD) for d, m in SIZES),
        *(Case(rule, "diagonal", dim=1, width=1) for rule in RULES),
        Case("bayesian", dim=300, width=8, length=9, **ONE_HEAD),  # past the kernels' limit
    ],
)
def test_head_sizes(case):
    assert_matches_reference(case, make_inputs(case))


@pytest.mark.parametrize("rearrange", STRIDES)
@on_backends(
    [Case(rule, length=35) for rule in RULES] + [Case("bayesian", "rotation", length=35)],
    interpreted=[Case("delta", length=5), Case("bayesian", "rotation", length=5)],
)
def test_strides_of_inputs_and_gradients(case, rearrange):
    inputs = {name: rearrange(x) for name, x in make_inputs(case).items()}
    got = evaluate(case, inputs, rearrange=rearrange)
    plain = {name: x.contiguous() for name, x in inputs.items()}
    want = evaluate(case, plain, rearrange=lambda gradient: rearrange(gradient).contiguous())
    torch.testing.assert_close(got, want)


@on_backends([*EVERY_RULE[1:]], interpreted=[Case("delta", length=5)])
def test_numbers_and_tensors_that_broadcast(case):
    inputs = make_inputs(case)
    inputs["log_decay"] = inputs["log_decay"][0, 0]
    numbers = {"rate": 0.3} if "rate" in inputs else {"process_var": 0.1, "obs_var": 2}
    inputs = {name: x for name, x in inputs.items() if name not in numbers}
    shape, device = inputs["v"].shape[:3], inputs["v"].device
    in_full = {name: torch.full(shape, float(x), device=device) for name, x in numbers.items()}
    got = evaluate(case, inputs, lambda case, x: call(case, x | numbers))
    want = expected(case, inputs, function=lambda case, x: call(case, x | in_full))
    case.assert_close(got, want)


def fill(value):
    return lambda x: x.fill_(value)


def spike(value):
    def change(x):
        x[:, [0, 5, 6, 31, 32, 40, 63, -1]] = value

    return change


EXTREMES = {"0": fill(0), "-30": fill(-30), "-1e4": spike(-1e4), "-inf": spike(-torch.inf)}


@pytest.mark.parametrize("extreme", EXTREMES)
@on_backends(DECAYING, interpreted=[DECAYING[2], *(replace(c, length=64) for c in DECAYING[4:])])
def test_extreme_decay(case, extreme):
    inputs = make_inputs(case)
    EXTREMES[extreme](inputs["log_decay"])
    assert_matches_reference(case, inputs)


@pytest.mark.parametrize("log_decay", [-3, -8, -30, -torch.inf])
@pytest.mark.parametrize("case", EVERY_KIND[3::4], ids=str)
def test_rotation_under_strong_decay(case, log_decay):
    inputs = make_inputs(case)
    inputs["log_decay"][:, 20:] = log_decay
    assert_matches_reference(case, inputs)


@pytest.mark.parametrize("extreme", EXTREMES)
@on_backends([Case("bayesian", dynamics, batch=1, carry=True) for dynamics in DYNAMICS[:3]])
def test_extreme_carry(case, extreme):
    inputs = make_inputs(case)
    EXTREMES[extreme](inputs["log_carry"])
    assert_matches_reference(case, inputs)


@on_backends(EVERY_RULE, interpreted=[Case("bayesian", batch=1, length=9)])
def test_zero_keys(case):
    inputs = make_inputs(case)
    inputs["k"][:, 2:40] = 0
    assert_matches_reference(case, inputs)


@on_backends([Case(rule, "identity", length=201, **ONE_HEAD) for rule in RULES])
def test_one_key_written_200_times_then_read(case):
    inputs = make_inputs(case)
    inputs["k"][:, :200] = inputs["q"][:, 200:]
    assert_matches_reference(case, inputs)


LONG_KEYS = [Case("bayesian", dtype=torch.float16, batch=1, length=130)]


@on_backends([], chunked=LONG_KEYS, kernels=LONG_KEYS)
def test_keys_of_norm_30_in_float16(case):
    inputs = make_inputs(case)
    inputs["k"] *= 30
    assert_matches_reference(case, inputs)


@pytest.mark.parametrize("cut", [0, 1, 37, 64, 70])
@on_backends([*EVERY_KIND[1::4], EVERY_KIND[-1]])
def test_cutting_and_continuing(case, cut):
    inputs = make_inputs(case)
    case.assert_close(evaluate(case, inputs, in_parts([cut])), expected(case, inputs))


@on_backends(EVERY_KIND[1::2], interpreted=[Case("delta", batch=1, length=45)])
def test_later_tokens_do_not_change_earlier_reads(case):
    inputs, others = make_inputs(case), make_inputs(case, seed=1)
    y = call(case, inputs)["y"]
    for name in inputs.keys() - STATES:
        inputs[name][:, 41:] = others[name][:, 41:]
    changed = call(case, inputs)["y"]
    assert torch.equal(changed[:, :41], y[:, :41])
    assert not torch.equal(changed[:, 41], y[:, 41])
