"""The order of events, and suspending a run."""

import sys
from contextlib import nullcontext
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchdebug._torch_private import patches
from torchdebug._util.sizes import MIB
from torchdebug.training import run as run_module
from torchdebug.training.events import Actor, Observer, Subscribers
from torchdebug.training.observers.findings import runner
from torchdebug.training.observers.findings.check import Check
from torchdebug.training.options import Options
from torchdebug.training.output.listener import Listener
from torchdebug.training.recovery.optimizer import memory
from torchdebug.training.recovery.optimizer.guard import UpdateGuard
from torchdebug.training.run import Run


def parts():
    torch.manual_seed(0)
    layers = [each for _ in range(6) for each in (nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1))]
    model = nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters(), foreach=True)


def train(model, optimizer, steps=4, after_forward=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(2048, 64)).square().mean()
        after_forward()
        loss.backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def new_run(listener=None, **options):
    return Run(Options(reset="never", **options), {}, listener or Listener())


def test_the_order_in_which_subscribers_are_added_changes_no_figure(monkeypatch):
    def figures():
        model, optimizer = parts()
        with new_run() as run:
            train(model, optimizer)
        report = run.report()
        held = report.history[0].allocated
        records = [(each.loss, each.grad_norm, each.peak - held) for each in report.history]
        return report.spared, report.plain_peak - report.peak, records

    def add_in_front(self, *subscribers):
        earlier = list(self)
        self.__init__()
        add(self, *reversed(subscribers), *earlier)

    usual = figures()
    add = Subscribers.add
    monkeypatch.setattr(Subscribers, "add", add_in_front)
    assert figures() == usual
    assert usual[1] > 0


def test_an_observer_sees_the_optimizers_own_groups(monkeypatch):
    seen = []
    during = []

    class Groups(Observer):
        def before_update(self, optimizer):
            seen.append(len(optimizer.param_groups))

        after_update = before_update

    def in_buckets(optimizer, size):
        during.append(regroup(optimizer, size))
        return during[-1]

    regroup = memory.in_buckets
    monkeypatch.setattr(memory, "in_buckets", in_buckets)
    monkeypatch.setattr(run_module, "observers_for", lambda *_: [Groups()])
    model, optimizer = parts()
    with new_run() as run:
        guard = next(each for each in run._subscribers if isinstance(each, UpdateGuard))
        guard._bucket_sizes[optimizer] = 0
        train(model, optimizer, steps=2)
    assert seen == [1, 1, 1, 1]
    assert [len(groups) for groups in during] == [12, 12]


def events_of(base):
    return {name for name in dir(base) if name[0] != "_" and callable(getattr(base, name))}


def test_a_check_receives_every_event_that_it_can_override(monkeypatch):
    heard = set()
    events = events_of(Check) - {"report", "has_found"}
    methods = {name: lambda self, *args, name=name: heard.add(name) for name in events}
    monkeypatch.setattr(runner, "KINDS", (type("Everything", (Check,), {"kind": "all", **methods}),))
    model, optimizer = parts()
    scaler = torch.amp.GradScaler("cpu")
    with new_run() as run:
        run.state.steps.rewind(run.state.steps.mark())
        optimizer.zero_grad()
        model.load_state_dict(model.state_dict())
        [batch] = torch.utils.data.DataLoader(torch.ones(1, 64))
        scaler.scale(nn.functional.mse_loss(model(batch), batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    assert heard == events


def test_only_actors_have_the_events_that_can_stop_a_step():
    assert {"check_backward", "check_update", "update_started"} <= events_of(Actor) - events_of(Observer)


def attributes_of_torch():
    """Every function and property of torch's modules and of their classes."""
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] == "torch"]
    namespaces = [each for each in modules if isinstance(each, ModuleType)]
    namespaces += [each for module in namespaces for each in vars(module).values() if type(each) in KINDS]
    return {
        (id(owner), name): value
        for owner in namespaces
        for name, value in vars(owner).items()
        if callable(value) or type(value) is property
    }


KINDS = {type, type(torch.Tensor), type(torch._C.ScriptModule)}


@pytest.mark.parametrize("where", ["forward", "after forward", "backward", "update"])
def test_a_suspended_run_leaves_torch_as_it_is_without_us_and_goes_on_exactly(where):
    expected = train(*parts())
    with new_run(trace=True):
        train(*parts(), steps=1)  # What torch imports lazily is there from now on.
    plain_state = patches.state()
    plain_attributes = attributes_of_torch()
    looks = []

    def look(*_):
        assert patches.state() != plain_state
        with run.suspended():
            changed = attributes_of_torch()
            changed = [key[1] for key, value in plain_attributes.items() if changed.get(key) is not value]
            looks.append((patches.state(), changed))
            with torch.enable_grad():
                nn.Sequential(nn.Tanh())(torch.ones(2, requires_grad=True)).sum().backward()

    class Looking(Listener):
        def before_update(self, optimizer):
            if where == "update":
                look()

    model, optimizer = parts()
    if where == "forward":
        model[4].register_forward_hook(look)
    if where == "backward":
        model[3].weight.register_hook(look)
    with new_run(Looking(), trace=True, limit="1GiB") as run:
        weights = train(model, optimizer, after_forward=look if where == "after forward" else lambda: None)
    assert looks == [(plain_state, [])] * 4
    assert torch.equal(weights, expected)
    assert run.report().steps == 4 and run.report().spared > 0


def test_a_run_can_be_suspended_in_its_update_beside_another_global_hook():
    class Suspending(Listener):
        def before_update(self, optimizer):
            with run.suspended():
                train(*parts(), steps=1)

    with new_run(Suspending()) as run, register_optimizer_step_pre_hook(lambda *_: None):
        train(*parts(), steps=2)
    assert run.report().steps == 2


@pytest.mark.parametrize("where", ["forward", "after forward"])
def test_a_weight_written_during_a_suspension_gives_the_gradients_of_plain_torch(where):
    def train_with_edits(around):
        def edit(*_):
            with around():
                model[0].bias.data.add_(1)

        model, optimizer = parts()
        if where == "forward":
            model[7].register_forward_hook(edit)
        return train(model, optimizer, after_forward=edit if where == "after forward" else lambda: None)

    expected = train_with_edits(nullcontext)
    with new_run() as run:
        assert torch.equal(train_with_edits(run.suspended), expected)


@pytest.mark.cuda
def test_what_a_suspension_allocates_is_beyond_the_limit_and_no_part_of_the_peak():
    def allocate():
        with run.suspended():
            torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")

    model = nn.Linear(64, 64).cuda()
    with new_run(limit="200MiB") as run:
        for _ in range(3):
            model(torch.empty(8, 64, device="cuda")).sum().backward()
            allocate()
    assert 0 < run.report().peak < 100 * MIB
