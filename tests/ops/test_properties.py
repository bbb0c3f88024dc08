"""Random mixtures of what the other tests vary one at a time."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.cases import (
    DEVICE,
    DYNAMICS,
    RULES,
    STRIDES,
    Case,
    call,
    evaluate,
    expected,
    in_parts,
    make_inputs,
    on_backends,
    with_wide_keys,
)

pytestmark = pytest.mark.usefixtures("stale_memory_is_nan")

LOG_GATES = [0.0, -1e-6, -30.0, -1e4, -torch.inf]
EXTREMES = {
    "log_decay": LOG_GATES,
    "log_carry": LOG_GATES,
    "weight": [0.0, -1.0],
    "rate": [0.0, 1.0, 2.0],
    "process_var": [0.0, 10.0],
    "obs_var": [1e-2, 1e6],
    "k": [0.0],
}


def places(length, **sizes):
    return st.lists(st.integers(0, length), **sizes).map(sorted)


def packings(length):
    return places(length, min_size=1, max_size=6).map(lambda ends: (0, *ends))


@st.composite
def cases(draw, rule):
    """In float64, where the smallest slip shows."""
    dynamics = draw(st.sampled_from([*DYNAMICS, "scalar_rotation", "undamped_rotation"]))
    key_heads, options = draw(st.integers(1, 2)), {"groups": 1}
    if rule == "bayesian":
        flags = {"carry": st.booleans(), "diagnostics": st.booleans()}
        options = draw(st.fixed_dictionaries({"groups": st.integers(1, 3), **flags}))
    return Case(
        rule,
        dynamics,
        dtype=torch.float64,
        batch=draw(st.integers(1, 3)),
        length=draw(st.integers(0, 70)),
        key_heads=key_heads,
        heads=key_heads * draw(st.integers(1, 3)),
        dim=draw(st.integers(1, 7)) * (2 if dynamics.endswith("rotation") else 1),
        width=draw(st.integers(1, 5)) * options["groups"],
        state=draw(st.booleans()),
        **options,
    )


def check(data, case, extremes, function=call):
    """Put extremes at some tokens, give each tensor its own strides, and compare."""
    inputs = make_inputs(case)
    for name in filter(inputs.__contains__, extremes):
        spans = st.tuples(
            places(case.length, min_size=2, max_size=2), st.sampled_from(extremes[name])
        )
        for (start, end), value in data.draw(st.lists(spans, max_size=2), label=name):
            inputs[name][:, start : end + 1] = value
    strides = st.sampled_from([torch.clone, *STRIDES])
    for name, x in inputs.items():
        if x.is_floating_point():
            inputs[name] = data.draw(strides, label=f"strides of {name}")(x)
    rearrange = data.draw(strides, label="strides of the gradients")
    got = evaluate(case, inputs, function, rearrange)
    case.assert_close(got, expected(case, inputs, rearrange=rearrange))


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_cut_anywhere(rule, data):
    case = data.draw(cases(rule))
    check(data, case, EXTREMES, in_parts(data.draw(places(case.length, max_size=3), label="cuts")))


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_packed_in_any_way(rule, data):
    case = data.draw(cases(rule))
    check(data, replace(case, borders=data.draw(packings(case.length), label="borders")), EXTREMES)


# Head sizes stay as they are, since each would compile its own kernels.
USUAL = [Case(rule) for rule in RULES]
LONGEST, EXAMPLES = (200, 8) if DEVICE == "cuda" else (70, 2)
few = settings(max_examples=EXAMPLES, phases=[Phase.generate])  # shrinking would take minutes


@on_backends([], chunked=USUAL, kernels=USUAL)
@few
@given(data=st.data())
def test_usual_heads_cut_anywhere_in_float32(case, data):
    case = replace(case, length=LONGEST - data.draw(st.integers(0, LONGEST), label="shorter by"))
    check(data, case, EXTREMES, in_parts(data.draw(places(case.length, max_size=1), label="cuts")))


@on_backends(USUAL, interpreted=USUAL[1:2], kernels=with_wide_keys(USUAL))
@few
@given(data=st.data())
def test_usual_heads_packed_in_any_way(case, data):
    borders = data.draw(packings(LONGEST), label="borders")
    check(data, replace(case, length=LONGEST, borders=borders), {"log_decay": LOG_GATES})
