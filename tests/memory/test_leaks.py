import dataclasses
import gc
import json
import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdebug._util.sizes import GIB, KIB, MIB
from torchdebug.memory import leaks
from torchdebug.memory.census import Deadline
from torchdebug.memory.holders import Attribution
from torchdebug.memory.leaks import LeakWatch
from torchdebug.memory.meter import meter_for
from torchdebug.memory.scopes import scopes_of
from torchdebug.memory.trend import StepEnd, Trend
from torchdebug.reports.finding import Leak

SETUP = """
import collections, copy, random, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256)).to(device)
optimizer = torch.optim.Adam(model.parameters())
dataset = torch.ones(4096, 256, device=device)
losses, history, total, model[0].seen, cache = [], {"train": [], "val": []}, 0, [], {}
predictions, recent = torch.empty(0, 256, device=device), collections.deque(maxlen=5)
"""
LOOP = """
for step in range(1, steps + 1):
    x = dataset[:{batch}].clone()
    logits = model(x)
    loss = logits.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {line}
    end_of(step)
"""


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(leaks, "_SURVEY_SECONDS", 60)


def watch(line, batch="64", steps=16, device="cpu", every=1, **options):
    namespace = {"device": device, "steps": steps}
    meter = meter_for(device)
    watcher = LeakWatch(namespace, meter)

    def end_of(step):
        if step % every == 0:
            # A census of the whole test process at each step would be slow.
            on_cpu = sum(map(len, Attribution(scopes_of(namespace), Deadline()).storages.values()))
            watcher.record(step, on_cpu if device == "cpu" else meter.read().allocated)

    namespace["_torchdebug_end_of"] = end_of
    exec(SETUP + LOOP.format(line=line, batch=batch).replace("end_of", "_torchdebug_end_of"), namespace)
    return watcher.verdict(**options)


@pytest.mark.parametrize(
    ("line", "variable", "kind", "rate"),
    [
        ("history['train'].append(logits)", "history['train']", "graphs", 64 * KIB),
        ("losses.append(model(x.clone()).sum())", "losses", "graphs", 128 * KIB),
        ("total += model(x.clone()).sum()", "total", "graphs", 128 * KIB),
        ("total += model(x.clone()).sum(); mean = total / step", "total", "graphs", 128 * KIB),
        ("model[0].seen.append(x)", "model.0.seen", "tensors", 64 * KIB),
        ("losses.append(logits.detach()[0, 0])", "losses", "tensors", 64 * KIB),
        ("cache[step] = x", "cache", "tensors", 64 * KIB),
        ("cache[f'step {step}'] = x", "cache", "tensors", 64 * KIB),
        ("predictions = torch.cat([predictions, logits.detach()])", "predictions", "tensors", 64 * KIB),
        ("k = 'all'; cache[k] = torch.cat([cache.get(k, x[:0]), x])", "cache['all']", "tensors", 64 * KIB),
        (
            "losses.append(x); best = step > 3 and [dataset + n for n in range(3)]",
            "losses",
            "tensors",
            64 * KIB,
        ),
    ],
)
def test_the_variable_that_grew_is_named_with_its_rate(line, variable, kind, rate):
    leak = watch(line)
    assert (leak.variable, leak.kind) == (variable, kind)
    assert leak.rate == pytest.approx(rate, rel=0.01)
    assert f"`{variable}`" in str(leak) and ".item()" in str(leak)


@pytest.mark.parametrize(
    ("line", "variable"), [("losses.append(loss)", "losses"), ("total += loss", "total")]
)
def test_graphs_kept_after_backward_leak_host_memory(line, variable):
    leak = watch(line)
    assert (leak.variable, leak.kind, leak.device) == (variable, "nodes", "cpu")
    assert ".item()" in str(leak) and ".detach()" in str(leak)


@pytest.mark.parametrize(
    ("line", "batch"),
    [
        ("pass", "64"),
        ("losses.append(loss.item())", "64"),
        ("losses.append(loss.detach()); total += loss.detach()", "64"),
        ("losses += [p.grad.norm() for p in model.parameters() for _ in range(100)]", "64"),
        ("step < 8 and losses.append(x)", "64"),
        ("recent.append(logits)", "64"),
        ("losses.append(logits); step % 8 == 0 and step < steps and losses.clear()", "64"),
        ("best = copy.deepcopy(model.state_dict()) if step > 12 else None", "64"),
        ("first = logits if step == 1 else first", "64"),
        ("pass", "random.Random(step).randrange(8, 512)"),
        ("pass", "64 * step"),
        ("both = torch.cat([x, x])", "64 * step"),
    ],
)
def test_no_false_alarm(line, batch):
    assert watch(line, batch) is None


def test_a_leak_is_found_under_varying_batches_and_with_skipped_steps():
    leak = watch("losses.append(x)", "random.Random(step).randrange(32, 96)", steps=40, every=5)
    assert leak.variable == "losses"
    assert leak.rate == pytest.approx(64 * KIB, rel=0.3)


def test_the_rate_of_kept_graphs_is_right_when_the_last_steps_are_not_recorded():
    every_fifth, every = (watch("losses.append(loss)", steps=24, every=every) for every in (5, 1))
    assert every_fifth.rate == pytest.approx(every.rate, rel=0.05)


def test_a_leak_once_an_epoch_is_found():
    assert watch("step % 4 == 1 and losses.append(x)", steps=40).variable == "losses"


def test_watching_keeps_nothing_alive():
    namespace = {"model": torch.nn.Linear(4, 4)}
    namespace["losses"] = [namespace["model"](torch.ones(4)).sum()]
    alive = weakref.ref(namespace["model"].weight.untyped_storage())
    watcher = LeakWatch(namespace, meter_for("cpu"))
    gc.disable()
    try:
        for step in range(1, 10):
            watcher.record(step, step * MIB)
        watcher.verdict()
        namespace.clear()
        assert alive() is None
    finally:
        gc.enable()


def test_the_step_at_which_a_limit_is_reached():
    roomy, tight = (watch("losses.append(x)", limit=64 * MIB, transient=size) for size in (0, MIB))
    assert roomy.full_at_step == pytest.approx((64 - 6) * MIB / (64 * KIB), rel=0.02)
    assert roomy.full_at_step - tight.full_at_step == 16
    assert f"64.0 MiB would be full at step {roomy.full_at_step:,}" in str(roomy)
    assert Leak(**json.loads(json.dumps(dataclasses.asdict(roomy)))) == roomy


@pytest.mark.parametrize("fails", [False, True])
def test_a_local_of_the_training_function_is_named(fails):
    watcher = LeakWatch({}, meter_for("cpu"))

    def train():
        outputs = []
        for step in range(1, 4 if fails else 10):
            outputs.append(torch.empty(MIB, dtype=torch.uint8))
            watcher.record(step, step * MIB)
        if fails:
            raise torch.OutOfMemoryError

    try:
        train()
        leak = watcher.verdict()
    except torch.OutOfMemoryError as error:
        leak = watcher.verdict(error=error)
    assert "`outputs` in train()" in str(leak)


def test_steady_growth_that_no_variable_explains_is_still_reported():
    watcher = LeakWatch({"dataset": torch.empty(64 * MIB, dtype=torch.uint8)}, meter_for("cpu"))
    for step in range(1, 100_001):
        watcher.record(step, GIB + step * 100 * KIB)
    leak = watcher.verdict()
    assert (leak.kind, leak.variable, leak.rate) == ("unknown", "", 100 * KIB)


@settings(max_examples=40)
@given(st.integers(16, 3000), st.integers(0, 2**32))
def test_noise_alone_is_never_a_leak(steps, seed):
    watcher, noise = LeakWatch({}, meter_for("cpu")), random.Random(seed)
    for step in range(1, steps + 1):
        watcher.record(step, GIB + noise.randrange(500) * MIB)
    assert watcher.verdict() is None


def test_the_history_is_bounded():
    trend = Trend()
    for step in range(100_000):
        trend.add(StepEnd(step, 7 * step, 0))
    assert len(trend.samples) <= 256
    assert trend.rise().rate == 7


@pytest.mark.cuda(simulated=True)
def test_on_a_gpu():
    assert watch("losses += [loss.detach() + n for n in range(200)]", device="cuda:1") is None
    leak = watch("history['train'].append(logits)", "4096", device="cuda:1")
    assert (leak.device, leak.variable, leak.rate) == ("cuda:1", "history['train']", 4 * MIB)
    assert leak.full_at_step == pytest.approx(2 * GIB / (4 * MIB), rel=0.05)
