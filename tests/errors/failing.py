"""The failing programs in `programs/`.

Each starts with `# %% NAME EXCEPTION MODULE`, where MODULE is the path of the module at fault, or `-`.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

PRELUDE = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
"""


@dataclass(frozen=True)
class Program:
    raises: str
    module: str | None
    source: str


def programs(*groups):
    """Parameters for a test."""
    found = []
    for group in groups:
        text = (Path(__file__).parent / "programs" / f"{group}.ipy").read_text()
        for block in re.split(r"^# %% ", text, flags=re.MULTILINE)[1:]:
            header, _, source = block.partition("\n")
            name, raises, module = header.split()
            found.append(
                pytest.param(Program(raises, None if module == "-" else module, source.strip()), id=name)
            )
    return found


def steady(report):
    """The report's text without what depends on the version of torch or Python: messages and depths."""
    is_brief = re.compile(r"[\w' ]{0,26}").fullmatch
    exceptions = [
        each if is_brief(each.message) else replace(each, message="...") for each in report.exceptions
    ]
    text = re.sub(r"\d+ frames? in", "N frames in", str(replace(report, exceptions=exceptions)))
    # Whether a recursion overflows in the user's frame or in torch's depends on how deep the test began.
    text = text.replace("more times ...\n    ... N frames in torch ...", "more times ...")
    return re.sub(r"(repeats?) \d+ more", r"\1 N more", text)
