"""A report names the true source of a layer's input, or no source."""

import pytest
import torch
from torch import nn

from tests.errors.test_explain import error_of
from torchdebug import explain


class Towers(nn.Module):
    """`head` takes the 8 features of `wide`, and fails on the 7 of `narrow`."""

    def __init__(self, forward):
        super().__init__()
        self.wide = nn.Linear(4, 8)
        self.narrow = nn.Linear(4, 7)
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 2))
        self.run = forward

    def forward(self, x):
        return self.run(self, x)


def nested(self, x):
    return self.head(self.narrow(x))


def assigned(self, x):
    h = self.wide(x)
    h = self.narrow(x)
    return self.head(h)


def past_a_branch(self, x):
    h = self.narrow(x)
    if x is None:
        h = self.wide(x)
    return self.head(h)


def in_a_loop(self, x):
    h = self.wide(x)
    for _ in range(2):
        self.head(h)
        h = self.narrow(x)


def in_a_comprehension(self, x):
    h = self.wide(x)
    return h, [self.head(h) for h in [self.narrow(x)]]


@pytest.mark.parametrize("forward", [nested, assigned, past_a_branch, in_a_loop, in_a_comprehension])
def test_the_layer_that_made_the_input_is_named(forward):
    [cause] = explain(error_of(Towers(forward), torch.ones(2, 4))).causes
    assert "narrow (Linear)" in cause
    assert "wide" not in cause
