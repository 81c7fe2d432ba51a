"""Allocations fail inside torch's own sample operators: the result is exact, or the error gets out."""

import os
import random
import re
import warnings

import pytest
import torch

import torchdebug
from tests import failalloc
from tests.real_work.twice import digests

OPERATORS = int(os.environ.get("TORCHDEBUG_OPERATORS", 150))
MOST_FAILURES = 6


def outcome(function, sample):
    """Return a call that gives the bits of the result, of what was written, and of the generator."""
    clone = lambda value: value.detach().clone() if isinstance(value, torch.Tensor) else value  # noqa: E731
    first, args, kwargs = torch.utils._pytree.tree_map(clone, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)

    def call(fail_after=None):
        failalloc.fail_after(fail_after)
        before = failalloc.count()
        try:
            result = function(first, *args, **kwargs)
        finally:
            made = failalloc.count() - before
            failalloc.fail_after(None)
        leaves = torch.utils._pytree.tree_leaves((result, first, args, kwargs, torch.get_rng_state()))
        tensors = [each.to_dense().resolve_conj() for each in leaves if isinstance(each, torch.Tensor)]
        return made, digests(
            [each.resolve_neg().flatten().clone(memory_format=torch.contiguous_format) for each in tensors]
        )

    return call


@pytest.mark.long
def test_no_operator_gives_a_wrong_result(monkeypatch):
    pytest.importorskip("expecttest")
    failalloc.library()
    from torch.testing._internal.common_methods_invocations import op_db

    monkeypatch.setattr("gc.collect", lambda generation=2: 0)  # Thousands of resets would take minutes.
    usable = [each for each in op_db if torch.float32 in each.supported_dtypes("cpu")]
    usable = [
        each for each in usable if not re.search("empty|resize|jiterator|float_power|as_strided", each.name)
    ]
    chance, exact, refused, wrong = random.Random(0), 0, 0, []
    with warnings.catch_warnings(action="ignore"), torchdebug.TrainingRun(reset="never"), torch.no_grad():
        for info in chance.sample(usable, min(OPERATORS, len(usable))):
            samples = list(info.sample_inputs("cpu", torch.float32))
            for sample in chance.sample(samples, min(3, len(samples))):
                for function in filter(
                    None, (info.op, None if sample.broadcasts_input else info.inplace_variant)
                ):
                    made, expected = outcome(function, sample)()
                    if outcome(function, sample)()[1] != expected:
                        continue  # It is not deterministic by itself.
                    for number in chance.sample(range(made), min(made, MOST_FAILURES)):
                        with Caught() as caught:
                            if outcome(function, sample)(number)[1] != expected:
                                wrong.append((info.name, number))
                        exact, refused = exact + (not caught.error), refused + caught.error
    print(f"{exact} exact, {refused} refused")
    assert not wrong and exact > 5 * refused


class Caught:
    """An `except` here would be taken for a user's, which is to see the error first."""

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.error = isinstance(error, RuntimeError) and "out of memory" in str(error)
        return self.error
