"""Uses the product once for each feature, in a fork where that feature's probes find nothing."""

import gc
import io
import json
import logging
import multiprocessing
import os
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchdebug
from torchdebug import _torch_private as fence
from torchdebug._util.exceptions import OptionError, UnavailableError

PROBES = ("private", "private_fields", "private_module")


def train(fails_at=(), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    os.environ["FAILURES"] = ""  # In the environment, which no rollback restores.

    def step(x):
        optimizer.zero_grad()
        loss = model(x).mean()
        if len(os.environ["FAILURES"]) in fails_at:
            os.environ["FAILURES"] += "."
            raise torch.OutOfMemoryError("CUDA out of memory")
        loss.backward()
        optimizer.step()

    if options:
        with torchdebug.TrainingRun(model, optimizer, reset="never", **options) as run:
            run.step(step, torch.randn(8, 4))
    else:
        step(torch.randn(8, 4))
    return model[0].weight


def overwrite():
    result = nn.Linear(2, 2)(torch.ones(2)).exp()
    result.add_(1).sum().backward()


def recompute_differently():
    sizes = iter([2, 3])
    x = torch.ones(4, requires_grad=True)
    checkpoint(lambda x: x[: next(sizes)].exp().exp(), x, use_reentrant=False).sum().backward()


class Full(torch.Tensor):
    def lerp_(self, *args):
        raise torch.OutOfMemoryError("CUDA out of memory")


def update_badly():
    weight = nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), torch.optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg"] = torch.ones(2).as_subclass(Full)
    optimizer.step()


def update_by_buckets():
    weight = nn.Parameter(torch.ones(2))
    with torchdebug.TrainingRun(reset="never"):
        weight.sum().backward()
        torch.optim.Adam([weight], foreach=True).step()


def meet_a_nan():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with suppress(FloatingPointError), torchdebug.TrainingRun(reset="never", check_finite=True):
        for x in DataLoader(torch.tensor([[1.0], [torch.nan]]), batch_size=2):
            model(x).sum().backward()
            optimizer.step()


def misfit(wrap=lambda model: model):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 2))
    model[1].register_forward_pre_hook(lambda *_: None)
    wrap(model)(torch.ones(2))


def use_everything():
    plain = train()
    assert torch.equal(train(retries=1), plain)
    with suppress(torch.OutOfMemoryError, UnavailableError):
        assert torch.equal(train(fails_at=[0], trace=True), plain)
    uses = (
        *(overwrite, recompute_differently, update_badly, misfit),
        partial(misfit, partial(torch.compile, backend="eager")),
        lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 2))(torch.ones(2)),
        lambda: list(DataLoader([torch.ones(1), torch.ones(2)], batch_size=2)),
        lambda: train(limit="1000B"),
        update_by_buckets,
        meet_a_nan,
        lambda: torchdebug.layers(nn.Linear(2, 2), torch.ones(2)),
        lambda: train(fails_at=range(9), retries=4, split=True),
    )
    for use in uses:
        try:
            use()
        except (RuntimeError, OptionError) as error:
            print(torchdebug.explain(error))
    print(torchdebug.memory_report())


def without(lacking):
    """Returns the features that were probed for, and all that the product said."""
    features, find = set(), fence.private

    def probe(original, subject, feature, *names):
        features.add(feature)
        return find("torch:_nothing", feature) if feature == lacking else original(subject, feature, *names)

    for name in PROBES:
        setattr(fence, name, partial(probe, getattr(fence, name)))
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        logging.basicConfig(level=logging.INFO)
        use_everything()
    return sorted(features), said.getvalue()


if __name__ == "__main__":
    torch.compile(torch.nn.Tanh(), backend="eager")(torch.ones(1))  # Spares each fork the imports.
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as forks:
        features, said = forks.apply(without, [None])
        print(json.dumps({"": said} | {each: forks.apply(without, [each])[1] for each in features}))
