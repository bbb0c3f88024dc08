"""Repeating a launcher's allocations and launches without the Python that chose them.

A launcher never reads a tensor's values, so what it does follows from the *form* of its arguments:
their shapes, strides, types, devices and alignment, and the plain values. When a form keeps coming,
one call is recorded, and later ones replay its steps on their own tensors. Unlike a CUDA graph,
this holds no memory and fixes no address.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# Recording costs what a dozen replays save. One pass through a model's layers should not start it,
# since the next pass may have another length.
CALLS_BEFORE_RECORDING = 32
MOST_FORMS = 256  # of each launcher

Action = Callable[[Sequence[Tensor]], Any]
Picker = Callable[[list[Any]], Any]

recording: ContextVar["Recorder | None"] = ContextVar("recording", default=None)
# Each launcher's forms, with a plan or else the count of their calls.
_forms: dict[Any, dict[tuple[Any, ...], "Plan | int"]] = defaultdict(dict)


def run_or_replay(launcher: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`launcher(*args)`, which may empty a list among its arguments to free the memory.

    Its calls of PyTorch must take their tensors by position, and each return one.
    """
    tensors: list[Any] = []
    forms, form = _forms[launcher], (torch.is_autocast_enabled(), _form_of(args, tensors))
    known = forms.get(form, 0)
    if isinstance(known, Plan):
        return known.replay(args, tensors)
    if known >= CALLS_BEFORE_RECORDING and _can_record(tensors):
        results, forms[form] = Recorder(tensors).record(launcher, args)
        return results
    if len(forms) >= MOST_FORMS:
        forms.clear()
    forms[form] = known + 1
    tensors.clear()
    return launcher(*args)


def _can_record(tensors: list[Tensor]) -> bool:
    """A plan could not tell apart the two places of a tensor that is given twice."""
    distinct = len(set(map(id, tensors))) == len(tensors)
    return distinct and not torch._C._is_torch_function_all_disabled()


def _form_of(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Also appends the tensors to `tensors`."""
    form = []
    for x in args:
        if isinstance(x, Tensor):
            tensors.append(x)
            x = x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15
        elif isinstance(x, (list, tuple)):
            x = _form_of(x, tensors)
        form.append(x)
    return tuple(form)


class Plan(NamedTuple):
    """Tensors have *places* in one list: the arguments' first, and then each step's result."""

    emptied: list[int]  # which arguments
    # An action, what picks its tensors, and the places that nothing needs afterwards. The last
    # action gives the launcher's results.
    steps: list[tuple[Action, Picker, list[int]]]

    def replay(self, args: tuple[Any, ...], tensors: list[Any]) -> Any:
        for index in self.emptied:
            args[index].clear()
        for action, pick, finished in self.steps:
            tensors.append(action(pick(tensors)))
            for place in finished:
                tensors[place] = None
        return tensors[-1]


class Recorder(TorchFunctionMode):
    """Sees a launcher's calls of PyTorch by itself, and is told of its launches."""

    def __init__(self, tensors: list[Tensor]) -> None:
        """Empties `tensors`. It keeps none alive, so recording needs no more memory."""
        self.places = WeakIdKeyDictionary()
        self.places.update(zip(tensors, range(len(tensors)), strict=True))
        self.given = len(tensors)
        self.steps: list[tuple[Action, list[int]]] = []
        tensors.clear()

    def record(self, launcher: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Plan]:
        token = recording.set(self)
        try:
            with self:
                results = launcher(*args)
        finally:
            recording.reset(token)
        self.add(lambda *outputs: outputs, results)
        last_use = dict.fromkeys(range(self.given), 0)
        for number, (_, places) in enumerate(self.steps):
            last_use |= dict.fromkeys(places, number)
        finished = defaultdict(list)
        for place, number in last_use.items():
            finished[number].append(place)
        steps = [(act, _picker(places), finished[n]) for n, (act, places) in enumerate(self.steps)]
        emptied = [index for index, x in enumerate(args) if isinstance(x, list) and not x]
        return results, Plan(emptied, steps)

    def add(self, function: Callable[..., Any], args: Sequence[Any], address: bool = False) -> None:
        """A step that calls `function(*args)`; with `address`, on the tensors' addresses."""
        places, fill = [self.places[x] for x in _tensors_in(args)], _Template(args).fill
        if address:
            self.steps.append((lambda given: function(*fill(map(Tensor.data_ptr, given))), places))
        else:
            self.steps.append((lambda given: function(*fill(given)), places))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if result is None or _holds_tensors(result):  # the rest are questions about the form
            assert isinstance(result, Tensor) and not _holds_tensors([*kwargs.values()]), func
            self.add(partial(func, **kwargs), args)
            self.places[result] = self.given + len(self.steps) - 1
        return result


def _holds_tensors(x: Any) -> bool:
    return next(_tensors_in(x), None) is not None


def _tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, tuple | list):
        for part in x:
            yield from _tensors_in(part)


def _picker(places: list[int]) -> Picker:
    """`itemgetter`, but it always gives a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return lambda values: tuple([values[place] for place in places])


class _Template:
    """Nested tuples, with gaps where their tensors were."""

    def __init__(self, nested: Sequence[Any]) -> None:
        # Places are in one list: of the tensors, and then of the constants and inner tuples.
        self.tensors = sum(1 for _ in _tensors_in(nested))
        self.constants: list[Any] = []
        self.tuples: list[tuple[int, Picker]] = []
        gaps = iter(range(self.tensors))
        self.pick = _picker([self._place(x, gaps) for x in nested])

    def fill(self, given: Iterable[Any]) -> Any:
        values = [*given, *self.constants]
        for place, pick in self.tuples:
            values[place] = pick(values)
        return self.pick(values)

    def _place(self, x: Any, gaps: Iterator[int]) -> int:
        if isinstance(x, Tensor):
            return next(gaps)
        if _holds_tensors(x):
            pick, x = _picker([self._place(part, gaps) for part in x]), None
            self.tuples.append((self.tensors + len(self.constants), pick))
        self.constants.append(x)
        return self.tensors + len(self.constants) - 1
