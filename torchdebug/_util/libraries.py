"""Telling a library's files from the user's own."""

import os
import sysconfig
from functools import lru_cache

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_ROOTS = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = frozenset({"site-packages", "dist-packages"})


@lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    return path.startswith(_ROOTS) or not _INSTALLED.isdisjoint(path.split(os.sep))
