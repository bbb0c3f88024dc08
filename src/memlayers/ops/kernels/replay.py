"""Repeating a launcher's allocations and launches without the Python that chose them.

A launcher never reads a tensor's values, so what it does follows from the *form* of its arguments:
their shapes, strides, types, devices and alignment, and the plain values. When a form keeps coming,
one call is recorded, and later ones replay its steps on their own tensors. Unlike a CUDA graph,
this holds no memory and fixes no address.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# Recording costs what a dozen replays save. One pass through a model's layers should not start it,
# since the next pass may have another length.
CALLS_BEFORE_RECORDING = 32
MOST_FORMS = 256  # of each launcher

# These are replayed as compiled graphs allocate: past the dispatcher, and on the current device.
_ALLOCATIONS = Tensor.new_empty, torch.empty_like

recording: ContextVar["Recorder | None"] = ContextVar("recording", default=None)
# Each launcher's forms, with a plan or else the count of their calls.
_forms: dict[Any, dict[tuple[Any, ...], "Plan | int"]] = defaultdict(dict)


def run_or_replay(launcher: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`launcher(*args)`, which may empty a list among its arguments to free the memory.

    The first argument is a tensor. Its calls of PyTorch must take their tensors by position, and
    each return one.
    """
    # A dispatch mode must see every allocation, and a recording those of an inner launcher.
    if torch._C._len_torch_dispatch_stack() or recording.get():
        return launcher(*args)
    tensors: list[Any] = []
    forms = _forms[launcher]
    form = torch.is_autocast_enabled(), _current_device(args[0]), _form_of(args, tensors)
    known = forms.get(form, 0)
    if isinstance(known, Plan):
        for index in known.emptied:
            args[index].clear()
        return known.steps(tensors)
    if known >= CALLS_BEFORE_RECORDING and _can_record(tensors):
        results, forms[form] = Recorder(tensors).record(launcher, args)
        return results
    if len(forms) >= MOST_FORMS:
        forms.clear()
    forms[form] = known + 1
    tensors.clear()
    return launcher(*args)


def _current_device(x: Tensor) -> int:
    """Among those of `x`'s kind, numbered as by `get_device`."""
    return torch._C._cuda_getDevice() if x.is_cuda else -1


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
    emptied: list[int]  # which arguments
    steps: Callable[[list[Tensor]], Any]  # takes the arguments' tensors, and empties that list


class Recorder(TorchFunctionMode):
    """Sees a launcher's calls of PyTorch by itself, and is told of its launches.

    It writes them as a Python function, in which step n leaves its result in `step{n}`.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        """Empties `tensors`. It keeps none alive, so recording needs no more memory."""
        given = [f"given{index}" for index in range(len(tensors))]
        self.names = WeakIdKeyDictionary()
        self.names.update(zip(tensors, given, strict=True))
        self.constants: dict[str, Any] = {}
        self.lines = [f"[{', '.join(given)}] = tensors; tensors.clear()"]
        self.last_use = dict.fromkeys(given, 0)
        tensors.clear()

    def record(self, launcher: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Plan]:
        token = recording.set(self)
        try:
            with self:
                results = launcher(*args)
        finally:
            recording.reset(token)
        self.lines.append(f"return {self._source(results)}")
        for name, line in self.last_use.items():
            if line < len(self.lines) - 1:
                self.lines[line] += f"; del {name}"
        exec("\n    ".join(["def steps(tensors):", *self.lines]), self.constants)
        emptied = [index for index, x in enumerate(args) if isinstance(x, list) and not x]
        return results, Plan(emptied, self.constants["steps"])

    def add(self, function: Callable[..., Any], args: Sequence[Any], address: bool = False) -> str:
        """A step that calls `function(*args)`; with `address`, on the tensors' addresses."""
        name, given = f"step{len(self.lines)}", ", ".join(self._source(x, address) for x in args)
        self.last_use[name] = len(self.lines)
        self.lines.append(f"{name} = {self._source(function)}({given})")
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if result is None or _holds_tensors(result):  # the rest are questions about the form
            assert isinstance(result, Tensor) and not _holds_tensors([*kwargs.values()]), func
            if func in _ALLOCATIONS and result.get_device() == _current_device(result):
                allocate = getattr(guards, f"_empty_strided_{result.device.type}")
                name = self.add(allocate, (tuple(result.shape), result.stride(), result.dtype))
            else:
                name = self.add(partial(func, **kwargs), args)
            self.names[result] = name
        return result

    def _source(self, x: Any, address: bool = False) -> str:
        """An expression for `x` in the next line. Only names go into the source, never values."""
        if isinstance(x, Tensor):
            self.last_use[name := self.names[x]] = len(self.lines)
            return f"{name}.data_ptr()" if address else name
        if _holds_tensors(x):
            return f"({', '.join(self._source(part, address) for part in x)},)"
        self.constants[name := f"constant{len(self.constants)}"] = x
        return name


def _holds_tensors(x: Any) -> bool:
    return next(tensors_in(x), None) is not None


def tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, tuple | list):
        for part in x:
            yield from tensors_in(part)
