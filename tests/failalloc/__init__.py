"""Makes one real allocation of the CPU fail, inside whatever kernel asks for it. It needs g++."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

SOURCE = Path(__file__).with_name("failalloc.cpp")


@functools.cache
def library():
    """Build it once for each torch. Until it is told to fail, it allocates as torch's own allocator does."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("failing allocations need Linux and g++")
    key = zlib.crc32(SOURCE.read_bytes() + f"{torch.__file__}{torch.__version__}".encode())
    built = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / f"failalloc-{key:x}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        folders = [f"-I{each}" for each in (*cpp_extension.include_paths(), f"{sys.prefix}/include")]
        folders += [f"-L{each}" for each in (*cpp_extension.library_paths(), f"{sys.prefix}/lib")]
        partial = built.with_suffix(f".{os.getpid()}")
        subprocess.check_call(
            ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", partial, *folders, "-lc10"]
        )
        partial.replace(built)
    loaded = ctypes.CDLL(str(built))
    loaded.install()
    return loaded


def count():
    return ctypes.c_long.in_dll(library(), "allocations").value


def fail_after(allocations):
    """Let this many allocations succeed, and fail the next. None takes that back."""
    ctypes.c_long.in_dll(library(), "fail_at").value = -1 if allocations is None else count() + allocations
