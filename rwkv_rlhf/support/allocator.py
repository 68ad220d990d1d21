"""Has glibc keep the memory that a step frees, so that the next step does not fault it in again.

That is for the process's owner to decide, so only our commands do it, and `train()` does not.
"""

import ctypes
import os
import platform
import threading
import time
from functools import cache
from pathlib import Path

# The heap may exceed the most that was in use within the last minute by this much.
MAX_SPARE_BYTES, WINDOW_SECONDS = 2**31, 60
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("used_bytes", ctypes.c_size_t),
        ("free_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t),
    )


@cache
def keep_freed_memory() -> None:
    """Does nothing without glibc 2.33, or if the user has tuned it through MALLOC_ variables."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return
    libc.mallinfo2.restype = _MallocInfo
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never; it would see only the end of the heap anyway

    def trim_past_the_bound() -> None:
        recently_used: list[int] = []
        while True:
            time.sleep(1)
            heap = libc.mallinfo2()
            recently_used = [*recently_used, heap.used_bytes][-WINDOW_SECONDS:]
            # The heap still counts what an earlier trim gave back, and the process more than it.
            held = min(heap.used_bytes + heap.free_bytes, _private_resident_bytes())
            if held > max(recently_used) + MAX_SPARE_BYTES:
                libc.malloc_trim(0)

    threading.Thread(target=trim_past_the_bound, daemon=True).start()


def _private_resident_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
