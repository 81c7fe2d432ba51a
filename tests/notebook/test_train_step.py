import subprocess
import sys
import time

import pytest
import torch

from tests.support import run_in_kernel, text_of
from tests.training.faults import LOOPS, SETUP, state_of
from torchdebug._torch_private import patches

STEP = "opt.zero_grad()\nloss = F.cross_entropy(model(data[0][0]), data[0][1])\nloss.backward()\nopt.step()\n"


def both_ways(notebook, cell, options="", times=1):
    notebook.run(SETUP)
    for _ in range(times):
        plain = notebook.run(cell)
    expected = state_of(notebook)
    notebook.run(SETUP)
    ours = notebook.run(f"%%train_step -o report {options}\n{cell}")
    assert state_of(notebook) == expected
    assert ours.value == plain.value
    return notebook["report"]


def test_loading_imports_neither_torch_nor_matplotlib_and_unloading_undoes_it():
    script = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
def state():
    magics = {kind: set(table) for kind, table in shell.magics_manager.magics.items()}
    callbacks = {name: list(each) for name, each in shell.events.callbacks.items()}
    return magics, callbacks, set(vars(shell.InteractiveTB))
shell.run_line_magic("load_ext", "torchdebug")
shell.run_line_magic("unload_ext", "torchdebug")
before = state()
shell.run_line_magic("load_ext", "torchdebug")
shell.run_line_magic("reload_ext", "torchdebug")
assert state() != before
assert not {"torch", "matplotlib"} & set(sys.modules)
shell.run_line_magic("unload_ext", "torchdebug")
assert state() == before
shell.run_line_magic("load_ext", "torchdebug")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_loopless_cell_repeats_and_keeps_its_last_expression(notebook):
    assert both_ways(notebook, STEP + "loss.item()", "-n 3", times=3).steps == 3


@pytest.mark.parametrize(
    ("last", "value"), [("1;  # quiet", None), ("1;\n# done", None), ("1  # one;", 1), ("'a; # b'", "a; # b")]
)
def test_only_a_semicolon_silences_the_last_expression(notebook, last, value):
    notebook.run(SETUP)
    assert notebook.run(f"%%train_step\n{STEP}{last}").value == value


@pytest.mark.parametrize(
    ("loop", "steps", "epochs"),
    [("accumulation", 2, 1), ("by hand", 4, 1), ("epochs", 4, 2), ("nested", 4, 2)],
)
def test_steps_and_epochs_are_counted(notebook, loop, steps, epochs):
    report = both_ways(notebook, LOOPS[loop])
    assert (report.steps, report.epochs) == (steps, epochs)


@pytest.mark.parametrize(
    ("option", "at"), [("", [0, 2, 4]), ("--reset never", []), ("--reset 3", [0, 2, 3, 4])]
)
def test_resets(notebook, option, at):
    assert [reset.step for reset in both_ways(notebook, LOOPS["nested"], option).reset_history] == at


def test_break_continue_and_else_keep_their_meaning(notebook):
    cell = """
for epoch in range(3):
    for i, (x, y) in enumerate(data):
        if i == 1:
            continue
        F.cross_entropy(model(x), y).backward()
        opt.step()
        if (epoch, i) == (1, 2):
            break
    else:
        log.append(epoch)
        continue
    break
else:
    log.append("never")
epoch, i
"""
    assert both_ways(notebook, cell).steps == 5
    assert not [name for name in notebook.shell.user_ns if "torchdebug" in name]


def test_max_steps_leaves_a_loop_as_break_would(notebook):
    notebook.run(SETUP)
    cell = notebook.run(f"%%train_step --max-steps 3\n{LOOPS['plain']}\nscheduler.last_epoch")
    assert (cell.value, len(notebook["log"])) == (3, 3)
    assert "3 steps" in cell.text and "stopped by --max-steps" in cell.text


def test_max_steps_stops_a_function(notebook):
    notebook.run(SETUP)
    notebook.run("%%train_step --max-steps 3\ntrain(data)")
    assert notebook["opt"].state[notebook["model"][0].weight]["step"] == 3


def test_log_prints_a_line_per_step(notebook):
    notebook.run(SETUP)
    lines = notebook.run(f"%%train_step --log\n{LOOPS['plain']}").text.splitlines()
    assert [line.split(": allocated ")[0] for line in lines[:4]] == ["step 1", "step 2", "step 3", "step 4"]


def test_modules_narrows_the_scopes(notebook):
    whole, part = (both_ways(notebook, LOOPS["plain"], option).spared for option in ("", "--modules '1'"))
    assert 0 < part < whole


def test_a_cell_that_trains_nothing_runs_with_a_notice(notebook):
    cell = notebook.run("%%train_step\ntotal = 0\nfor i in range(1000):\n    total += abs(i)\ntotal")
    assert cell.value == 499500
    assert "trained nothing" in cell.text


def test_an_interrupt_leaves_the_report_so_far_and_no_hook(notebook):
    notebook.run(SETUP)
    notebook.run(
        "def interrupt(*_):\n    if len(log) == 2: raise KeyboardInterrupt\n"
        "model[2].register_forward_hook(interrupt)"
    )
    before = patches.state()
    cell = notebook.attempt(f"%%train_step -o report\n{LOOPS['plain']}")
    assert isinstance(cell.error, KeyboardInterrupt)
    assert (notebook["report"].steps, notebook["report"].ending) == (2, "interrupted")
    assert patches.state() == before


def test_changes_between_forward_and_backward_that_plain_autograd_allows(notebook):
    cell = """
wide = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 3))
first = torch.optim.SGD(wide[0].parameters(), lr=0.1)
for x, y in data:
    loss = F.cross_entropy(wide(x), y)
    first.step()
    wide[2].weight.data.clamp_(-0.01, 0.01)
    wide[0].weight.data.clamp_(-0.2, 0.2)
    loss.backward()
log += [p.grad.sum().item() for p in wide.parameters()]
"""
    assert both_ways(notebook, cell).spared


def test_an_error_after_the_loop_is_placed_after_the_last_step(notebook):
    notebook.run(SETUP)
    assert "The run stopped after step 4." in notebook.attempt(f"%%train_step\n{LOOPS['plain']}model(y)").text


def test_the_tracking_of_cpu_memory_changes_no_derivative(notebook):
    cell = (
        "w = torch.randn(37, 5, requires_grad=True)\n(w.prod(0).sum() * 1.3 + (w * 0 + 1).min()).backward()"
    )
    both_ways(notebook, cell + "\nw.grad.tolist()")


def test_compare_restores_the_state(notebook):
    report = both_ways(notebook, LOOPS["accumulation"], "--compare")
    assert [trial.checkpoint for trial in report.comparison if trial.peak] == ["off", "fit", "all"]


def test_in_a_real_kernel():
    drill = "failing_at(3)()"
    clearing = f"{LOOPS['plain']}    clear_output(wait=True)\n    print('seen', seen)"
    *_, trained, _, failed, _, paused, _, cleared = run_in_kernel(
        "%load_ext torchdebug",
        SETUP,
        f"%%time\n%%train_step --retries 3\n{LOOPS['plain']}    {drill}".replace(
            "    opt.step()\n    scheduler.step()\n", ""
        )
        + "\n    opt.step()",
        "log = []",
        "%%train_step\n\nfor x, y in data:\n    train_step(x, y)\n    model(x[:, :5])",
        "log = []",
        f"%%train_step --shell\n{LOOPS['plain']}",
        f"{SETUP}from IPython.display import clear_output",
        f"%%train_step\n{clearing}",
    )
    assert [output.output_type for output in trained.outputs].count("error") == 0
    assert sum("image/png" in output.get("data", {}) for output in trained.outputs) == 1
    assert "retry after a cache reset: succeeded" in text_of(trained) and "Wall time" in text_of(trained)
    assert [output.ename for output in failed.outputs if output.output_type == "error"] == ["RuntimeError"]
    assert "Cell In[5], line 5" in text_of(failed) and "(Linear.forward) 0" in text_of(failed)
    assert any("image/png" in output.get("data", {}) for output in failed.outputs)
    assert "AdamW" in text_of(paused) and "4 steps" in text_of(paused)
    # The plot and the summary outlast clear_output.
    assert sum("image/png" in output.get("data", {}) for output in cleared.outputs) == 1
    assert text_of(cleared).startswith("seen 24") and text_of(cleared).count("4 steps on cpu") == 1


def test_time_at_the_prompt_is_not_the_runs(notebook, monkeypatch):
    now, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 3600 * len(hours))
    monkeypatch.setattr("torchdebug.notebook.training.debug_shell", lambda *_: hours.append(1))
    assert both_ways(notebook, LOOPS["plain"], "--shell").seconds < 3600 and hours


def test_a_retry_says_that_it_undid_what_was_typed_at_a_prompt(notebook, monkeypatch):
    monkeypatch.setattr("torchdebug.shell.opening.can_prompt", lambda: True)
    monkeypatch.setattr("torchdebug.shell.terminal_prompt.run", lambda *_: None)
    notebook.run(SETUP + "import torchdebug")
    cell = notebook.run("""
        %%train_step --retries 3
        for x, y in data:
            torchdebug.debug_shell({})
            failing_at(1)()
            model(x).sum().backward()
    """)
    assert "Step 1 was run again, which undid any change made at its debug_shell prompt." in cell.text


def test_line_numbers_count_the_magics_above(notebook):
    notebook.run(SETUP)
    for magics in ("%%time\n%%train_step", "%%train_step\n%%time"):
        assert "], line 5" in notebook.attempt(f"{magics}\n\nx = data[0][0]\nmodel(x[:, :5])").text


def test_results_are_tensors_of_the_ordinary_class(notebook):
    notebook.run(SETUP)
    assert notebook.run("%%train_step\ntype(model(data[0][0]))").value is torch.Tensor


def test_max_steps_leaves_only_the_loop_and_a_later_evaluation_runs(notebook):
    notebook.run(SETUP)
    cell = notebook.run("""
        %%train_step --max-steps 2
        with torch.enable_grad():
            for x, y in data:
                try: train_step(x, y)
                except: log.append("swallowed")
            log.append("after")
        for x, y in data:
            log.append(len(model(x)))
        log[2:]
    """)
    assert cell.value == ["after", 6, 6, 6, 6]


def test_a_generator_made_in_the_cell_works_after_it(notebook):
    notebook.run(SETUP)
    notebook.run(f"%%train_step\nit = iter('ab')\nletters = (next(it) for _ in range(2))\n{STEP}")
    assert notebook.run("list(letters)").value == ["a", "b"]
