"""Sequences in one call do not touch each other."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from memlayers.ops.chunked import driver, layout
from support.cases import (
    RULES,
    STATES,
    Case,
    assert_matches_reference,
    call,
    evaluate,
    expected,
    make_inputs,
    on_backends,
    with_wide_keys,
)

pytestmark = pytest.mark.usefixtures("stale_memory_is_nan")

RAGGED = {"length": 110, "borders": (0, 0, 1, 8, 8, 73, 75, 110, 110)}
PACKS = [Case(rule, dynamics, **RAGGED) for rule in RULES for dynamics in ("scalar", "rotation")]
SHORT = {"length": 12, "borders": (0, 1, 1, 5, 9)}
WITH_A_TAIL = [
    *(replace(case, **SHORT) for case in PACKS),
    Case("delta", length=200, borders=(0, 3, 70)),
    Case("bayesian", length=5, borders=(0, 0, 0)),
    Case("bayesian", diagnostics=True, **SHORT),
]


def one_at_a_time(case, inputs):
    inputs = {name: x for name, x in inputs.items() if name != "cu_seqlens"}
    alone = [
        call(case, {name: x[[n]] if name in STATES else x[:, a:b] for name, x in inputs.items()})
        for n, (a, b) in enumerate(pairwise(case.borders))
    ]
    return {name: torch.cat([r[name] for r in alone], int(name not in STATES)) for name in alone[0]}


@on_backends(
    [
        *PACKS,
        *(Case(rule, length=4, borders=(0, 1, 1, 2, 2, 2, 3, 4)) for rule in RULES),
        Case("bayesian", length=0, borders=(0, 0)),
        Case("bayesian", length=150, borders=(0, 64, 150), state=True, carry=True),
    ],
    interpreted=[replace(case, length=70, borders=(0, 0, 1, 70)) for case in PACKS[2::3]],
    chunked=[
        replace(case, dtype=torch.float64, dim=8, width=6, backend=backend)
        for case in PACKS[1::2]
        for backend in ("chunked", "reference")
    ],
    kernels=with_wide_keys(PACKS),
)
def test_each_packed_sequence_is_the_same_as_alone(case):
    inputs = make_inputs(case)
    case.assert_close(evaluate(case, inputs), expected(case, inputs, function=one_at_a_time))


@on_backends(
    WITH_A_TAIL,
    interpreted=[Case(rule, length=12, borders=(0, 9)) for rule in RULES[1:]],
    kernels=with_wide_keys(WITH_A_TAIL),
)
def test_the_tail_is_never_read_and_gives_zeros(case):
    inputs, end = make_inputs(case), case.borders[-1]
    want = expected(case, inputs)
    for name in inputs.keys() - {*STATES, "cu_seqlens"}:
        inputs[name][:, end:] = torch.nan
    got = evaluate(case, inputs)
    case.assert_close(got, want)
    for name, x in got.items():
        if name.removeprefix("d_") not in STATES:
            assert x[:, end:].abs().sum() == 0, name


def without_sequence_1(case, results):
    a, b = (case.borders or (0, 0, 0))[1:3]
    for name, x in results.items():
        by_row = case.borders is None or name.removeprefix("d_") in STATES
        yield name, torch.cat([x[:1], x[2:]]) if by_row else torch.cat([x[:, :a], x[:, b:]], 1)


SPOILED = [
    Case(rule, dynamics, length=40, **options)
    for rule in RULES
    for dynamics in ("scalar", "rotation")
    for options in ({"batch": 3}, {"borders": (0, 5, 25, 40)})
]


@on_backends(
    SPOILED,
    interpreted=[replace(case, length=9, borders=(0, 2, 5, 9)) for case in PACKS[2::3]],
    kernels=with_wide_keys(SPOILED),
)
def test_nan_stays_in_its_sequence(case):
    inputs = make_inputs(case)
    clean = dict(without_sequence_1(case, evaluate(case, inputs)))
    tokens = (1,) if case.borders is None else (0, slice(*case.borders[1:3]))
    for name in inputs.keys() - {"cu_seqlens"}:
        inputs[name][(1,) if name in STATES else tokens] = torch.nan
    got = evaluate(case, inputs)
    assert got["y"][tokens].isnan().all()
    case.assert_close(dict(without_sequence_1(case, got)), clean)


@pytest.mark.parametrize("case", [*PACKS[3:], *WITH_A_TAIL[-4:]], ids=str)
def test_packs_whose_borders_the_host_cannot_read(case, monkeypatch):
    monkeypatch.setattr(layout, "SortedPack", layout.BlindPack)
    assert_matches_reference(case, make_inputs(case))
    test_the_tail_is_never_read_and_gives_zeros(case)


@pytest.mark.parametrize("case", [*PACKS[2::3], Case("bayesian"), Case("delta")], ids=str)
def test_chunks_prepared_in_many_slabs(case, monkeypatch):
    for budget in ("CPU_SLAB_ELEMENTS", "DEVICE_SLAB_ELEMENTS"):
        monkeypatch.setattr(driver, budget, 2**13)
    assert_matches_reference(case, make_inputs(case))


@pytest.mark.parametrize("case", PACKS[2::3], ids=str)
def test_sequences_too_many_for_one_step(case, monkeypatch):
    monkeypatch.setattr(layout, "MOST_ROWS", 2 * case.heads)
    assert_matches_reference(case, make_inputs(case))
