"""Spares the process time as it starts, and says so when its memory runs out. It needs no torch."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

# torch raises a plain RuntimeError on a CPU, and a subclass of it on a GPU.
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|DefaultCPUAllocator|out of memory|Cannot allocate")


@contextmanager
def quick_imports() -> Iterator[None]:
    """For a command. Garbage searches take 40% of the time to load transformers.

    What exists afterwards is also kept out of later searches, the one at exit included.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # once, or a caller of many commands would leak
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def explaining_lack_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_lack = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(repr(error))
        if not is_lack or str(error).startswith("ran out of memory"):  # inner advice is the better
            raise
        raise MemoryError(f"ran out of memory; {advice}") from error
