"""The threads that shards of a batch run on. BLAS and its threads are never touched.

Waking a sleeping thread takes as long as a small layer does. So a worker that has just had a job
watches its mailbox in native code for a moment, and the caller takes back any job that no worker
has started. A job gives the same result on any thread. `mailbox` holds the native half.
"""

from __future__ import annotations

import array
import ctypes
import functools
import math
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from ..layout import CANCELLED
from .cache import address_of
from .memory import Block

_PATIENCE = 10_000  # times that an idle worker yields its processor before it sleeps: a few ms
# A kernel takes three 64-bit integers, which ctypes converts fastest as pointers. A fourth argument
# only tells Numba the dtype. It travels in a register and is never read, so it is left out.
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_count: int | None = None
_workers: list[_Worker] = []
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_workers.clear)


def set_threads(count: int | None) -> None:
    """Set how many threads compiled loops may use.

    Results repeat bit for bit for one seed and one count.

    Args:
        count: With None, it is the environment's `NNRNN_THREADS`, or else the number of processors
            that this process may run on, within its container's quota.
    """
    global _count
    if count is not None and (type(count) is not int or count < 1):
        raise ValueError(f"the thread count must be a whole number from 1, but got {count!r}")
    _count = count


def get_threads() -> int:
    """How many threads compiled layers may use."""
    if _count is not None:
        return _count
    if setting := os.environ.get("NNRNN_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"NNRNN_THREADS must be a whole number from 1, but is {setting!r}")
        return int(setting)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(usable or 1, _quota()))


@functools.cache
def _quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The processors' worth of time that Linux's control groups allow, rounded up."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    quota = math.inf
    for folder in {parent for group in (Path(), *groups) for parent in (group, *group.parents)}:
        version_1 = [root / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([root / folder / "cpu.max"], version_1):
            if files[0].exists():
                allowed, period = " ".join(path.read_text() for path in files).split()
                if allowed.isdecimal():  # it is "max" or -1 where there is no limit
                    quota = min(quota, math.ceil(int(allowed) / int(period)))
    return quota


@functools.cache
def shared_kernel(name: str) -> int:
    """The address of a kernel that serves every dtype."""
    return address_of(name, np.dtype(float))


function_at = functools.cache(_KERNEL)


@functools.cache
def give_way() -> Any:
    """The address of the system's call for giving up the processor."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value


class _Worker:
    def __init__(self) -> None:
        self._memory = np.zeros(32, np.int64)
        self.mailbox = self._memory[16:].ctypes.data  # with a cache line to itself
        self.alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._serve = function_at(shared_kernel("serve"))
        threading.Thread(target=self._work, name="nnrnn", daemon=True).start()

    def _work(self) -> None:
        while True:
            self.alarm.get()
            self._serve(self.mailbox, give_way(), _PATIENCE)


def wake(number: int) -> int:
    """Have a worker watch its mailbox, and return the mailbox's address."""
    while len(_workers) <= number:
        _workers.append(_Worker())
    if _workers[number].alarm.empty():
        _workers[number].alarm.put(None)
    return _workers[number].mailbox


def run_parts(kernel: int, call: int, parts: int) -> None:
    """Run `kernel(call, part)` for each part, side by side. Both arguments are addresses."""
    if parts == 1:
        function_at(kernel)(call, 0, 0)
        return
    jobs = array.array("q", [0, kernel, call, 0, 0])
    for part in range(1, parts):
        jobs.extend([wake(part - 1), kernel, call, part, 0])
    function_at(shared_kernel("launch"))(jobs.buffer_info()[0], give_way(), parts)


def run_interruptibly(kernel: int, call: Block, parts: int) -> None:
    """`run_parts`, in a way that Ctrl-C can stop.

    Python handles Ctrl-C only in its main thread, outside native code. So another thread runs the
    kernels, while the main one waits.
    """
    if threading.current_thread() is not threading.main_thread():
        run_parts(kernel, call.address, parts)
        return
    with ThreadPoolExecutor(1, "nnrnn") as pool:  # which waits until the kernels leave our arrays
        try:
            done = pool.submit(run_parts, kernel, call.address, parts)
            while wait([done], timeout=0.1).not_done:
                pass
            done.result()
        finally:
            call.words[CANCELLED] = call.words[CANCELLED] or 1
