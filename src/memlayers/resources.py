"""Spares the process time as it starts, and says so when its memory runs out. It needs no torch."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

# torch raises a plain RuntimeError on a CPU, and a subclass of it on a GPU.
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|DefaultCPUAllocator|out of memory|Cannot allocate")


@contextmanager
def quick_imports(freeze: bool = True) -> Iterator[None]:
    """Half of the time to import transformers goes to searching its objects for garbage.

    `freeze` also keeps later searches off all that exists now, which only a program may decide.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze and not gc.get_freeze_count():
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
