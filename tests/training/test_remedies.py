import re

import pytest
import torch

from tests.training.faults import LOOPS, SETUP, state_of
from torchdebug._util.sizes import MIB
from torchdebug.memory.meter import CpuMeter

DEEP = """
def block():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1))
model = nn.Sequential(nn.Linear(8, 64), *(block() for _ in range(24)), nn.Linear(64, 3))
opt = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(opt, 2)
data = [(torch.randn(rows, 8), torch.randint(3, (rows,))) for rows in (1024, 1024, 512, 1024)]
"""


def limit(megabytes):
    """Nothing may move to the host, so that it is the step that has to be run again."""
    return f"--host-limit 0 --limit {CpuMeter().read().allocated + int(megabytes * MIB)}"


def undisturbed(notebook, loop, setup=SETUP):
    notebook.run(setup)
    notebook.run(loop)
    state = state_of(notebook)
    notebook.run(setup + "\nloss = x = y = None\nimport gc; gc.collect()")
    return state


def with_drill(notebook, loop, options, *at):
    notebook.run(f"model[2].register_forward_hook(failing_at(*{at}))")
    return notebook.attempt(f"%%train_step --retries 3 -o report {options}\n{loop}")


def test_a_limit_that_cannot_be_met_raises_the_original_error_with_every_decision(notebook):
    notebook.run(SETUP + DEEP)
    cell = notebook.attempt(f"%%train_step --retries 3 --checkpoint off {limit(10)}\n{LOOPS['plain']}")
    assert type(cell.error) is torch.OutOfMemoryError and cell.error.__context__ is None
    report = cell.text.partition("OutOfMemoryError: ")[2]
    assert re.search(r"Step 1: out of memory in forward, in model\.\d+\.\d \(wanted 256 KiB; ", report)
    for line in (
        "yes  attempt 1 of 3",
        "no   more checkpointing is possible (--checkpoint is off)",
        "-> give up",
    ):
        assert line in report


def test_giving_up_raises_the_last_attempts_error(notebook):
    notebook.run(f"{SETUP}model.register_forward_hook(lambda *_: torch.empty(next_call() << 50))")
    cell = notebook.attempt(f"%%train_step --retries 3\n{LOOPS['function']}")
    assert f"allocate {8 << 50} bytes" in str(cell.error)


def test_retries_0_turns_recovery_off(notebook):
    notebook.run(SETUP)
    assert (
        "no   an attempt is left (--retries is 0)"
        in with_drill(notebook, LOOPS["plain"], "--retries 0", 2).text
    )


def test_fit_stays_under_any_limit_without_running_out_and_a_lower_one_never_peaks_higher(notebook):
    peaks = []
    expected = undisturbed(notebook, LOOPS["plain"], SETUP + DEEP)
    for megabytes in (100, 18, 10):
        notebook.run(SETUP + DEEP + "loss = x = y = None\nimport gc; gc.collect()")
        resting = CpuMeter().read().allocated
        notebook.run(
            f"%%train_step -o report --reset never --checkpoint fit {limit(megabytes)}\n{LOOPS['plain']}"
        )
        report = notebook["report"]
        assert state_of(notebook) == expected and not report.decisions
        assert (report.spared == 0) == (megabytes == 100)
        assert megabytes == 100 or report.peak - resting > 0.8 * megabytes * MIB
        peaks.append(report.peak - resting)
    assert peaks == sorted(peaks, reverse=True)


def test_no_attempt_is_made_when_the_weights_alone_do_not_fit(notebook):
    width = 200_000 + CpuMeter().read().allocated // 48  # Earlier tests' leftovers raise the limit.
    notebook.run(
        SETUP
        + f"model = nn.Sequential(nn.Linear(8, {width}), nn.Linear({width}, 3))\n"
        + "opt = torch.optim.Adam(model.parameters())"
    )
    cell = notebook.attempt(f"%%train_step -o report {limit(12)}\n{LOOPS['function']}")
    assert "no   the weights, gradients and optimizer state fit" in cell.text
    assert [decision.retried for decision in notebook["report"].decisions] == [False]


def test_an_update_that_would_not_fit_takes_one_parameter_at_a_time(notebook):
    wide = """
model = nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(16)), nn.Linear(256, 3))
opt = torch.optim.AdamW(model.parameters(), foreach=True)
"""
    expected = undisturbed(notebook, LOOPS["function"], SETUP + wide)
    cell = notebook.run(f"%%train_step {limit(14)}\n{LOOPS['function']}")
    assert "update one parameter at a time" in cell.text
    assert state_of(notebook) == expected


@pytest.mark.parametrize(
    "batches",
    [
        "[{'x': x, 'y': y, 'names': ['a'] * len(x)} for x, y in data]",
        "[__import__('transformers').BatchEncoding({'x': x, 'y': y}) for x, y in data]",
    ],
)
def test_split_weighs_the_parts_and_runs_the_rest_once(notebook, batches):
    setup = SETUP + DEEP.replace(", nn.Dropout(0.1)", "").replace("AdamW", "SGD").replace("512", "1023")
    loop = f"""
for batch in {batches}:
    x, y = batch if isinstance(batch, tuple) else (batch["x"], batch["y"])
    opt.zero_grad()
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    loss.backward()
    opt.step()
    log.append((loss.item(), len(logits), (logits.argmax(1) == y).sum().item()))
"""
    notebook.run(setup + loop)
    expected, log = [parameter.grad.clone() for parameter in notebook["model"].parameters()], notebook["log"]
    notebook.run(setup + "loss = logits = None")
    cell = notebook.run(f"%%train_step --checkpoint off --split {limit(8)}\n{loop}")
    assert "split into 3 parts: succeeded" in cell.text and "assumes that the loss is a mean" in cell.text
    torch.testing.assert_close([parameter.grad for parameter in notebook["model"].parameters()], expected)
    assert notebook["log"] == [pytest.approx(entry) for entry in log]


@pytest.mark.parametrize("ignored", ["y[4:] = -100", "y[:3] = -100", "y[1] = -100"])
def test_split_weighs_the_parts_by_the_targets_that_count(notebook, ignored):
    setup = f"""{SETUP}
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
for x, y in data: {ignored}
"""
    loop = "for x, y in data:\n    loss = F.cross_entropy(model(x), y)\n    loss.backward()\n"
    loop += "    log.append(loss.item())"
    notebook.run(setup + loop)
    expected, log = [each.grad for each in notebook["model"].parameters()], notebook["log"]
    notebook.run(setup)
    assert "split into 2 parts" in with_drill(notebook, loop, "--split", 2, 3).text
    torch.testing.assert_close([each.grad for each in notebook["model"].parameters()], expected)
    assert notebook["log"] == pytest.approx(log)


def test_split_names_the_batch_norm_layers(notebook):
    notebook.run(SETUP)
    cell = with_drill(notebook, LOOPS["plain"], "--split", 1, 2)
    assert "BatchNorm statistics now come from a part, in model.1.1 and model.2.1." in cell.text


@pytest.mark.parametrize("loop", ["epochs", "nested"])
def test_an_epoch_is_retried_from_its_snapshot(notebook, loop):
    expected = undisturbed(notebook, LOOPS[loop])
    at = (4,) if loop == "epochs" else (4, 5)
    # Scopes that had stepped aside would be one more remedy to try first.
    cell = with_drill(notebook, LOOPS[loop], "--snapshot epoch --modules '*'", *at)
    assert "yes  a snapshot of the epoch's start exists" in cell.text
    assert "yes  a retry could go differently (progress was made)" in cell.text
    assert state_of(notebook) == expected and notebook["report"].steps == 4


def test_a_refusal_for_want_of_a_snapshot_names_the_option(notebook):
    notebook.run(SETUP)
    refusal = (
        "`train(data[:2])` runs its own loop, and has updated the weights; --snapshot epoch keeps a copy"
    )
    assert refusal in with_drill(notebook, LOOPS["epochs"], "", 2).text


def test_a_failure_in_backward_late_in_a_run_keeps_the_accumulated_gradients(notebook):
    loop = LOOPS["accumulation"].replace("enumerate(data)", "enumerate(data * 2)")
    expected = undisturbed(notebook, loop)
    notebook.run("model[2].register_full_backward_hook(failing_at(6))")
    assert "succeeded" in notebook.run(f"%%train_step --retries 3\n{loop}").text
    assert state_of(notebook) == expected


def test_the_users_own_handler_comes_first(notebook):
    notebook.run(SETUP)
    loop = "for x, y in data:\n    try: train_step(x, y)\n    except RuntimeError: log.append('skipped')"
    assert with_drill(notebook, loop, "", 2).error is None
    assert notebook["log"][1] == "skipped" and not notebook["report"].decisions


def test_a_half_applied_update_is_reported_even_if_the_error_is_swallowed(notebook):
    notebook.run(
        SETUP
        + "class Failing(torch.optim.SGD):\n    def step(self): fail(); super().step()\nfail = failing_at(2)"
    )
    loop = (
        "opt = Failing(model.parameters())\n"
        "for x, y in data:\n    try: train_step(x, y)\n    except RuntimeError: pass"
    )
    assert "update of step 2 failed half-way" in notebook.run(f"%%train_step\n{loop}").text


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 1 GB). Tried to allocate 256.00 MB on private pool.",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1024 bytes.",
        "XPU out of memory. Tried to allocate 1.00 GiB.",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_every_spelling_is_retried(notebook, message):
    fail = f"if next_call() == 1: raise RuntimeError({message!r})"
    notebook.run(SETUP)
    step = f"for x, y in data[:1]:\n    {fail}\n    model(x).sum().backward()"
    cell = notebook.run(f"%%train_step --retries 3 --reset never --checkpoint off --no-checks\n{step}")
    assert "succeeded" in cell.text and ("possibly out of memory" in cell.text) == ("engine" in message)


def test_split_does_not_join_a_batch_that_nothing_reads_afterwards(notebook):
    notebook.run(SETUP)
    assert with_drill(notebook, LOOPS["plain"], "--split", 1, 2).error is None
    assert notebook["x"] is notebook["data"][-1][0]


def test_the_phases_are_those_of_the_step_with_the_highest_peak(notebook):
    notebook.run(SETUP + DEEP + "data[2:] = [(data[2][0][:8], data[2][1][:8])]")
    notebook.run(f"%%train_step -o report --log\n{LOOPS['function']}")
    report = notebook["report"]
    assert max(phase.peak or 0 for phase in report.phases) == max(step.peak for step in report.history)
