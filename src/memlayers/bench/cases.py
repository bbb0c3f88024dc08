"""What is timed: a case is one row of the table, and a suite is a list of cases."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from memlayers.layers.config import RULES
from memlayers.names import check_choice

OURS = "memlayers"
FORWARD, TRAINING, DECODING = "forward", "forward+backward", "token"
DYNAMICS = ("identity", "scalar", "diagonal", "rotation")


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    dim: int
    value_dim: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        sizes = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
        if len(sizes) not in (4, 5) or not all(sizes):
            raise ValueError(f"a shape is B,T,H,D or B,T,H,D,m, each at least 1, but got {text!r}")
        return _shape(*sizes)

    def __str__(self) -> str:
        return "x".join(map(str, self[:4] if self.dim == self.value_dim else self))


def _shape(batch: int, length: int, heads: int, dim: int, value_dim: int = 0) -> Shape:
    return Shape(batch, length, heads, dim, value_dim or dim)


@dataclass(frozen=True)
class OpCase:
    rule: str
    dynamics: str
    shape: Shape
    pack: tuple[int, ...] = ()  # the lengths of the sequences in its one row
    peers: tuple[str, ...] = ("fla", "flashqla", "transformers")  # those that apply are run
    passes = (FORWARD, TRAINING)

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, RULES)
        check_choice("dynamics", self.dynamics, DYNAMICS)
        if self.dynamics == "rotation" and self.shape.dim % 2:
            raise ValueError(f"rotation needs an even D, but got {self.shape.dim}")

    @property
    def series(self) -> str:
        return f"{self.rule} {self.dynamics}"

    @property
    def name(self) -> str:
        return f"{self.series} {self.shape}" + (f" pack of {len(self.pack)}" if self.pack else "")

    @property
    def length(self) -> int:
        return self.shape.length

    def compile_key(self, implementation: str) -> Hashable:
        """Cases with one key share kernels. FLA tunes for each H, D and m, but not each T."""
        if implementation == OURS:
            return self.rule, self.shape[3:]
        return self.series, self.shape[2:], bool(self.pack)


@dataclass(frozen=True)
class ModelCase:
    kind: str  # "layer", "model" or "decode"
    preset: str
    size: str
    batch: int
    length: int  # in decoding, of the history
    options: dict[str, Any] = field(default_factory=dict)
    skewed: bool = False  # every token goes to the same memories
    new_tokens: int = 128
    peers = ("fla",)

    @property
    def passes(self) -> tuple[str, ...]:
        return (DECODING,) if self.kind == "decode" else (FORWARD, TRAINING)

    @property
    def series(self) -> str:
        options = [f"{name}={value}" for name, value in self.options.items()]
        return " ".join([self.kind, self.preset, self.size, *options, *["skewed"] * self.skewed])

    @property
    def name(self) -> str:
        return f"{self.series} {self.batch}x{self.length}"

    def compile_key(self, implementation: str) -> Hashable:
        return self.preset, self.size, self.kind == "decode"


Case = OpCase | ModelCase

A, B = _shape(8, 2048, 16, 128), _shape(8, 2048, 4, 256)
C, D = _shape(16, 2048, 8, 64), _shape(1, 32768, 8, 128)
CPU_SHAPES = _shape(2, 2048, 4, 64), _shape(1, 4096, 4, 128), _shape(8, 512, 4, 32)
PROMPT = 16
_BAYESIAN_HEADS = {"num_heads": 8, "head_dim": 128}


def custom(rules: list[str], dynamics: list[str], shapes: list[Shape], gpu: bool) -> list[Case]:
    """Every combination, beside every peer."""
    peers = (*OpCase.peers, "gated_kalmanet", "mesanet")
    return [
        OpCase(rule, kind, shape, peers=peers)
        for rule in rules or RULES
        for kind in dynamics or ["scalar"]
        for shape in shapes or [A if gpu else CPU_SHAPES[0]]
    ]


def _ops(gpu: bool) -> Iterator[Case]:
    shapes = (A, B, C, D) if gpu else CPU_SHAPES
    dense_state_peers = {A: ("gated_kalmanet",), C: ("mesanet",)}
    for shape in shapes:
        yield OpCase("bayesian", "scalar", shape, peers=dense_state_peers.get(shape, ()))
    yield from (OpCase("bayesian", kind, shapes[0]) for kind in ("diagonal", "rotation"))
    yield from (OpCase("delta", "scalar", shape) for shape in shapes)
    yield OpCase("delta", "diagonal", shapes[0])
    yield from (OpCase("additive", kind, shapes[0]) for kind in ("diagonal", "scalar"))


def _untuned(gpu: bool) -> Iterator[Case]:
    """Shapes that no tile was chosen for. Most keep H and D, so that FLA need not tune again."""
    batch, length, heads, dim, _ = base = A if gpu else CPU_SHAPES[0]
    odd = base._replace(batch=5 if gpu else 3, length=1999)
    total = batch * length
    uneven = (total - 1501, 1, 7, 1000, 63, 2, 300, 128)
    many = (*[1, 3, 17, 107] * (total // 256), total // 2)
    documents = tuple(total // 5 // n for n in range(8 * batch, 0, -1))  # a few long, most short
    documents = (total - sum(documents), *documents)
    packed = base._replace(batch=1, length=total)
    gated_delta = partial(OpCase, "delta", "scalar", peers=("fla", "transformers"))
    for shape in (
        odd,
        base._replace(batch=1, length=4097),
        base._replace(batch=1, length=333),
        base._replace(batch=8 * batch, length=130),
        _shape(batch, length, heads, 32),
        _shape(batch, length, heads // 2, 96),
        _shape(batch, length, heads // 4, 192),
        _shape(batch, length, heads // 2, 64, 128),
    ):
        yield gated_delta(shape)
    yield from (gated_delta(packed, pack) for pack in (uneven, many, documents))
    yield OpCase("delta", "diagonal", odd)
    yield from (OpCase("additive", kind, odd) for kind in ("diagonal", "scalar"))
    yield OpCase("bayesian", "scalar", odd, peers=("gated_kalmanet",))
    yield OpCase("bayesian", "scalar", packed, uneven)
    yield OpCase("bayesian", "scalar", _shape(batch, length, heads // 2, dim * 3 // 4))


def _lengths(gpu: bool) -> Iterator[Case]:
    for rule in RULES:
        for power in (13, 15, 17, 19) if gpu else (10, 12, 14):
            yield OpCase(rule, "scalar", _shape(1, 2**power, 4, 128 if gpu else 64))


def _presets(kind: str, gpu: bool) -> Iterator[ModelCase]:
    """The published sizes on a GPU; on a CPU, a small size of every preset."""
    if gpu:
        yield from (ModelCase(kind, name, "380m", 8, 2048) for name in ("mom", "gated_deltanet"))
        yield ModelCase(kind, "bayesian", "380m", 8, 2048, _BAYESIAN_HEADS)
        return
    from memlayers import layers, model

    for name in layers.PRESETS if kind == "layer" else model.PRESETS:
        yield ModelCase(kind, name, "mini", 2, 512, new_tokens=32)


def _layers(gpu: bool) -> Iterator[Case]:
    for case in _presets("layer", gpu):
        yield case
        if case.preset == "mom":
            yield replace(case, options={"num_memories": 16})
            yield replace(case, skewed=True)


def _batches(gpu: bool) -> Iterator[Case]:
    """Layers, models and decoding on inputs that nothing was tuned to, from tiny to long."""
    inputs = [(1, 333), (64, 130), (5, 1999), (1, 12289)] if gpu else [(1, 33), (9, 65), (1, 1999)]
    for kind in ("layer", "model"):
        for case in _presets(kind, gpu):
            yield from (replace(case, batch=batch, length=length) for batch, length in inputs)
    yield from (replace(case, batch=5, length=PROMPT - 5) for case in _presets("decode", gpu))


def _decode(gpu: bool) -> Iterator[Case]:
    for case in _presets("decode", gpu):
        for batch in (1, 32) if gpu else (1,):
            yield replace(case, batch=batch, length=PROMPT)


def _history(gpu: bool) -> Iterator[Case]:
    size, new_tokens, powers = ("380m", 1024, (15, 17, 19)) if gpu else ("mini", 32, (9, 11, 13))
    for preset in ("mom", "bayesian", "transformer"):
        options = _BAYESIAN_HEADS if gpu and preset == "bayesian" else {}
        for power in powers:
            yield ModelCase("decode", preset, size, 1, 2**power, options, new_tokens=new_tokens)


SUITES: dict[str, Callable[[bool], Iterator[Case]]] = {
    "ops": _ops,
    "untuned": _untuned,
    "lengths": _lengths,
    "layers": _layers,
    "models": lambda gpu: _presets("model", gpu),
    "batches": _batches,
    "decode": _decode,
    "history": _history,
}


def suite(name: str, gpu: bool) -> list[Case]:
    check_choice("suite", name, SUITES)
    return list(SUITES[name](gpu))
