import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def nothing_compiled():
    """`.float()` is lazy only while nothing is compiled, and an earlier test may have compiled something."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
