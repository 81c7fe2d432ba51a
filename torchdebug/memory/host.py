"""The host's memory as the operating system and the C library see it."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

_process = lru_cache(maxsize=1)(psutil.Process)  # Making one takes several times as long as a reading.


def resident_size() -> int:
    return int(_process(os.getpid()).memory_info().rss)


def capacity() -> int:
    """The machine's memory, or less where a container or a batch scheduler sets a limit."""
    total = int(psutil.virtual_memory().total)
    group = tightest_cgroup()
    return min(total, group[0]) if group else total


def used_by_others() -> int:
    """The part of `capacity` that other processes hold."""
    machine = psutil.virtual_memory()
    used = machine.total - machine.available
    limit, folder = tightest_cgroup() or (machine.total, _CGROUPS)
    if limit < machine.total:
        with suppress(OSError, ValueError, KeyError):
            counts = dict(map(str.split, (folder / "memory.stat").read_text("ascii").splitlines()))
            used = int(counts.get("anon") or counts["total_rss"])
    return max(0, int(used) - resident_size())


def trim() -> None:
    """Return freed heap pages to the system. Only glibc keeps them and can be asked to."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def tightest_cgroup(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> tuple[int, Path] | None:
    """The least memory limit of this process's control group and those above it, and that group's folder."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return None
    limits = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 of cgroups names its controllers, and version 2 does not.
        base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append((int((base / folder / name).read_bytes()), base / folder))
    return min(limits, default=None)
