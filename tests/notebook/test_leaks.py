"""Leaks and release under %%train_step, from the cell to the report."""

import gc
import re

import pytest
import torch

from torchdebug._util.sizes import MIB

SETUP = """
import random, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256)).to(device)
optimizer = torch.optim.Adam(model.parameters())
dataset = torch.ones(16384, 256, device=device)
losses, history, total, model[0].seen = [], {"train": []}, 0, []
def train_on(x):
    logits = model(x)
    loss = logits.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return logits, loss
"""


def train(notebook, line, options="", batch="256", steps=16, device="cpu"):
    gc.collect()
    notebook.run(f"device = {device!r}" + SETUP)
    body = f"    logits, loss = train_on(dataset[:{batch}].clone())\n    {line}"
    return notebook.attempt(f"%%train_step {options}\nfor step in range({steps}):\n{body}")


@pytest.mark.parametrize(
    ("line", "variable"),
    [
        ("losses.append(loss)", "losses"),
        ("total += loss", "total"),
        ("total += model(dataset[:256]).sum()", "total"),
        ("history['train'].append(logits)", "history['train']"),
        ("model[0].seen.append(logits.detach())", "model.0.seen"),
    ],
)
def test_the_report_names_the_variable_and_the_fix(notebook, line, variable):
    cell = train(notebook, line)
    assert cell.error is None
    assert re.search(rf"Leak: .* per step.* full at step .*`{re.escape(variable)}`.*\.item\(\)", cell.text)


@pytest.mark.parametrize(
    ("line", "batch"),
    [
        ("losses.append(loss.detach())", "256"),
        ("step < 8 and losses.append(logits.detach())", "256"),
        ("losses.append(loss.item())", "random.Random(step).randrange(16, 512)"),
        ("pass", "16 * (step + 1)"),
    ],
)
def test_no_false_alarm(notebook, line, batch):
    cell = train(notebook, line, batch=batch)
    assert cell.error is None and "Leak" not in cell.text


@pytest.mark.parametrize("steps", [6, 12])
def test_a_leak_in_a_function_is_reported_after_it_has_returned(notebook, steps):
    notebook.run("device = 'cpu'" + SETUP)
    notebook.run("""
        def fit(steps):
            outputs = []
            for _ in range(steps):
                outputs.append(train_on(dataset[:256])[0])
    """)
    assert re.search(
        r"256 KiB per step.*`outputs` in fit\(\)", notebook.run(f"%%train_step\nfit({steps})").text
    )
    assert "Leak" not in notebook.run(f"%%train_step\nfor epoch in range(3):\n    fit({steps})").text


def test_a_leak_is_found_under_varying_batch_sizes(notebook):
    cell = train(notebook, "losses.append(logits)", batch="random.Random(step).randrange(16, 512)", steps=60)
    assert "`losses`" in cell.text


@pytest.mark.cuda(simulated=True)
def test_the_forecast_comes_true_on_a_gpu(notebook):
    line = "history['train'].append(logits)"
    options = {"batch": "16384", "device": "cuda", "options": "--host-limit 0"}
    text = train(notebook, line, **options).text
    assert "16.0 MiB per step" in text
    forecast = int(re.search(r"full at step (\d+)", text)[1])
    cell = train(notebook, line, steps=1000, **options)
    assert isinstance(cell.error, torch.OutOfMemoryError)
    assert "`history['train']`" in cell.text
    assert notebook["step"] + 1 == pytest.approx(forecast, abs=4)

    assert "Still held by history['train']" in notebook.run("history = logits = loss = None").text
    variables = notebook["dataset"].nbytes + 4 * sum(p.nbytes for p in notebook["model"].parameters())
    gc.collect()
    assert torch.cuda.memory_allocated() == pytest.approx(variables, abs=MIB)


def test_an_interrupted_run_is_released(notebook):
    notebook.run("""
        import torch
        def work():
            scratch = torch.empty(2**24)
            raise KeyboardInterrupt
    """)
    assert isinstance(train(notebook, "step == 3 and work()").error, KeyboardInterrupt)
    assert re.search(r"6\d\.\d MiB came back", notebook.run("pass").text)


@pytest.mark.parametrize(
    "line",
    [
        "buffer.append(logits.detach().clone())",
        "losses.append(logits.detach().clone())\n    if len(losses) > 500: losses.pop(0)",
    ],
)
def test_a_bounded_buffer_that_is_still_filling_is_no_leak(notebook, line):
    notebook.run("import collections; buffer = collections.deque(maxlen=500)")
    cell = train(notebook, line)
    assert cell.error is None and "Leak" not in cell.text


def test_an_interrupt_among_growing_batches_is_no_leak(notebook):
    cell = train(notebook, "if step == 4: raise KeyboardInterrupt", batch="1024 * (step + 1)")
    assert "interrupted" in cell.text and "Leak" not in cell.text
