"""Calls a function on many items, in several processes and up to a deadline.

A small model's run is mostly compiling and launching. Processes overlap those with each other's
work on the GPU.
"""

import importlib
import math
import multiprocessing
import signal
import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple


class Failure(NamedTuple):
    message: str


class Workers:
    """The processes start at once, and import `preload` while the caller makes its plans.

    One worker with no time limit is the calling process itself.
    """

    def __init__(self, count: int, time_limit: float = math.inf, preload: str = __name__) -> None:
        self.count, self.preload = count, preload
        self.deadline = time.monotonic() + time_limit
        self.in_process = count == 1 and math.isinf(time_limit)
        self.processes: dict[Any, Any] = {}  # by their connections
        self.recent_seconds: deque[float] = deque(maxlen=5)
        for _ in range(0 if self.in_process or not time_limit else count):
            self._start()

    def map(
        self, function: Callable[[Any], Any], items: Iterator[Any], alone: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """Each item with its result or `Failure`, as they finish. The deadline drops the rest."""
        if self.in_process:
            yield from ((item, _attempt(function, item)) for item in items)
            return
        busy: dict[Any, tuple[Any, float]] = {}
        while True:
            while len(busy) < (1 if alone else self.count) and self._has_time():
                if (item := next(items, None)) is None:
                    break
                idle = next((each for each in self.processes if each not in busy), None)
                connection = idle or self._start()
                busy[connection] = item, time.monotonic()
                with suppress(OSError):  # a dead worker shows below
                    connection.send((function, item))
            left = self.deadline - time.monotonic()
            finished: list[Any] = (
                busy and wait(list(busy), None if math.isinf(left) else left)
            ) or []
            if not finished:
                for connection in busy:
                    self._stop(connection)
                return
            for connection in finished:
                item, started = busy.pop(connection)
                try:
                    outcome = connection.recv()
                except (EOFError, OSError):
                    outcome = Failure("its process died, perhaps for lack of memory")
                if isinstance(outcome, Failure):
                    self._stop(connection)  # a CUDA error spoils all that a process does after it
                else:
                    self.recent_seconds.append(time.monotonic() - started)
                yield item, outcome

    def close(self) -> None:
        for connection in list(self.processes):
            self._stop(connection)

    def _has_time(self) -> bool:
        """An item that the deadline would cut short would only slow the others."""
        return time.monotonic() + statistics.median(self.recent_seconds or [0]) < self.deadline

    def _start(self) -> Any:
        context = multiprocessing.get_context("spawn")
        connection, other_end = context.Pipe()
        process = context.Process(target=_serve, args=(other_end, self.preload, self.count))
        process.start()
        other_end.close()
        self.processes[connection] = process
        return connection

    def _stop(self, connection: Any) -> None:
        process = self.processes.pop(connection)
        process.kill()
        process.join()
        connection.close()


def _serve(connection: Any, preload: str, workers: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    import torch

    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    importlib.import_module(preload)
    with suppress(EOFError, OSError):  # the parent has gone
        while True:
            connection.send(_attempt(*connection.recv()))


def _attempt(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        return function(item)
    except Exception:
        return Failure(traceback.format_exc())
