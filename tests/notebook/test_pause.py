"""Pausing a cell, in a shell of this process. The stop button is a SIGINT that a step sends itself."""

import gc
import signal
import sys
import time
import weakref

import pytest
import torch

import torchdebug
from torchdebug._torch_private import patches
from torchdebug.notebook.pause_magic import RunPaused

SETUP = """
import contextlib, io, random, signal, numpy as np, torch, torch.nn.functional as F, torchdebug
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0); random.seed(0); np.random.seed(0)
model = nn.Sequential(
    nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(16, 3)
)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
data = TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))
loader = DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1))
presses, rates, events, seen = {}, [], [], {}
after_step = lambda: None

def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()

def train():
    try:
        for epoch in range(2):
            for x, y in loader:
                loss = F.cross_entropy(model(x + random.random() + np.random.rand()), y)
                for _ in range(presses.pop(len(rates) + 1, 0)):
                    signal.raise_signal(signal.SIGINT)
                update(loss)
                rates.append(opt.param_groups[0]["lr"])
                after_step()
    finally:
        events.append("finally")
    return "done"
"""


@pytest.fixture
def nb(notebook):
    notebook.run(SETUP)
    return notebook


def state(notebook):
    return {name: value.tolist() for name, value in notebook["model"].state_dict().items()}


def plain_state(notebook):
    notebook.run("train()")
    expected = state(notebook)
    notebook.run(SETUP)
    return expected


def pause(notebook, source):
    cell = notebook.attempt(source)
    assert isinstance(cell.error, RunPaused), cell.text
    return cell


def test_an_interrupt_pauses_and_the_run_ends_bit_identical_after_any_looking(nb):
    expected = plain_state(nb)
    plain_torch = patches.state()
    cell = pause(nb, "%%train_step -o report\npresses[3] = 1\ntrain()")
    assert "Pausing before the next update" in cell.text
    assert "Paused in step 3, before the update. Loss " in cell.text and "learning rate 0.01." in cell.text
    assert (nb["report"].ending, nb["report"].steps) == ("paused", 2)
    assert patches.state() == plain_torch
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    nb.run("model(next(iter(loader))[0]); random.random(); np.random.rand(); model.eval();")
    nb.run("torchdebug.paused()['3'].output")
    assert isinstance(nb.attempt("1 / 0").error, ZeroDivisionError)
    cell = nb.run("%resume")
    assert "Put back: train or eval mode and the BatchNorm buffers" in cell.text
    assert "Changed" not in cell.text
    assert cell.value == "done" and state(nb) == expected
    assert (nb["report"].ending, nb["report"].steps, torchdebug.paused()) == ("finished", 8, None)


def test_a_second_interrupt_interrupts(nb):
    cell = nb.attempt("%%train_step -o report\npresses[3] = 2\ntrain()")
    assert type(cell.error) is KeyboardInterrupt
    assert (nb["report"].ending, nb["events"]) == ("interrupted", ["finally"])


def test_resume_takes_that_many_steps(nb):
    pause(nb, "%%train_step --break 2\ntrain()")
    first = torchdebug.paused()
    pause(nb, "%resume 3")
    assert (first.step, torchdebug.paused().step, len(nb["rates"])) == (2, 5, 4)
    with pytest.raises(RuntimeError, match="no longer paused in step 2"):
        first.stop()
    assert nb.run("%resume 100").value == "done"
    assert "no run is paused" in nb.attempt("%resume").text


def test_the_time_paused_is_not_counted(nb, monkeypatch):
    pause(nb, "%%train_step --break 4 -o report\ntrain()")
    clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 10_000)
    nb.run("%resume")
    report = nb["report"]
    assert (
        max(report.seconds, *dict(report.times).values(), *(each.seconds for each in report.history)) < 1000
    )


@pytest.mark.parametrize("precision", ["contextlib.nullcontext()", "torch.autocast('cpu')"])
@pytest.mark.parametrize("way", ["--break 3\n", "\npresses[3] = 1\n"])
def test_a_layers_values_are_those_of_the_step(nb, precision, way):
    nb.run("""
        def note(module, args):
            seen.setdefault((len(rates) + 1, module), args[0].detach().clone())
        for layer in model:
            layer.register_forward_pre_hook(note)
    """)
    pause(nb, f"%%train_step {way}with {precision}:\n    train()")
    assert not torch.is_autocast_enabled("cpu")
    model = nb["model"]
    inputs = [nb["seen"][3, layer] for layer in model]
    before = state(nb), torch.get_rng_state().tolist()
    model.eval()
    paused = torchdebug.paused()
    assert torch.equal(paused.batch, inputs[0])
    assert paused.model is model and paused.optimizer is nb["opt"]
    for index, name in enumerate(["0", "model.1", "model[2]", model[3]]):
        assert torch.equal(paused[name].input, inputs[index])
        assert torch.equal(paused[name].output, inputs[index + 1])
    assert (state(nb), torch.get_rng_state().tolist()) == before
    with pytest.raises(LookupError, match=r"nearest are model\.\d"):
        paused["modle.2"]


def test_looking_at_a_layer_leaves_nothing_to_put_back_and_holds_no_memory(nb):
    pause(nb, "%%train_step --break 2\ntrain()")
    nb.run("run = torchdebug.paused(); run['3'];")
    assert "_live" not in nb.run("%memory").text
    assert "Put back" not in nb.run("%resume").text


def test_memory_names_the_paused_functions_variables(nb):
    nb.run("def outer():\n    held = torch.ones(10**6); train()")
    pause(nb, "%%train_step --break 2\nouter()")
    assert "held in outer()" in nb.run("%memory").text


def test_a_layer_is_found_by_the_end_of_its_path(nb):
    nb.run("model = nn.Sequential(nn.Sequential(model, nn.Sequential(nn.Tanh())))")
    pause(nb, "%%train_step --break 2\ntrain()")
    paused = torchdebug.paused()
    assert "['0.0.0']" in str(paused) and paused["4"].output.shape == (8, 3)
    with pytest.raises(LookupError, match=r"nearest are 0\.4"):
        paused["0.44"]


def test_what_was_changed_is_said_and_stays(nb):
    pause(nb, "%%train_step --break 2\nfor step in range(1):\n    train()")
    nb.run("""
        model[0].weight.data.neg_(); model[4].bias.grad.zero_(); model[1].reset_running_stats()
        torchdebug.paused().lr = 0.001
        step = 7
        train = None
    """)
    text = pause(nb, "%resume 1").text
    assert "Changed while paused: weights (model.0.weight); gradients (model.4.bias); " in text
    assert "buffers (model.1.running_mean" in text
    assert "the learning rate (0.01 to 0.001); the cell's variables (step and train)." in text
    assert nb["model"][1].num_batches_tracked == 1


SCHEDULES = {
    "none": "",
    "lambda": "after_step = S.LambdaLR(opt, lambda step: 1 - step / 10).step",
    "exponential": "after_step = S.ExponentialLR(opt, 0.9).step",
    "cosine": "after_step = S.CosineAnnealingLR(opt, 10, eta_min=0.001).step",
    "one cycle": "after_step = S.OneCycleLR(opt, 0.1, total_steps=10).step",
    "cyclic": "after_step = S.CyclicLR(opt, 0.01, 0.1, step_size_up=3).step",
    "sequential": "after_step = S.SequentialLR(opt, [S.LinearLR(opt), S.StepLR(opt, 2)], [4]).step",
    "by hand": "after_step = lambda: opt.param_groups[0].update(lr=0.01 / (1 + len(rates)))",
    "decay by hand": "after_step = lambda: opt.param_groups[0].update(lr=opt.param_groups[0]['lr'] * 0.9)",
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_new_rate_scales_the_rest_of_the_schedule(nb, schedule):
    scheduling = f"S = torch.optim.lr_scheduler\n{SCHEDULES[schedule]}"
    nb.run(f"{scheduling}\ntrain()")
    planned = nb["rates"]
    nb.run(f"{SETUP}\n{scheduling}")
    pause(nb, "%%train_step --break 3 -o report\ntrain()")
    torchdebug.paused().lr /= 10
    nb.run("%resume")
    assert nb["rates"] == pytest.approx(planned[:2] + [rate / 10 for rate in planned[2:]])
    assert [record.lr for record in nb["report"].history] == nb["rates"]


def test_a_rate_set_at_the_start_of_a_warm_up_becomes_its_peak(nb):
    nb.run("scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(step / 2, 1))")
    pause(nb, "%%train_step --break 1\nafter_step = scheduler.step\ntrain()")
    torchdebug.paused().lr = 0.002
    assert nb["scheduler"].get_last_lr() == [0.002]  # What Trainer logs.
    nb.run("%resume")
    assert nb["rates"][:4] == [0.002, 0.001, 0.002, 0.002]


def test_odd_models_elsewhere_in_the_notebook_do_not_break_a_pause(nb):
    nb.run("""
        lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        empty = nn.BatchNorm1d(2, device="meta")
        with torch.inference_mode():
            frozen = nn.BatchNorm1d(2)
        sparse = nn.Embedding(3, 2, sparse=True)
        sparse(torch.tensor([1])).sum().backward()
    """)
    pause(nb, "%%train_step --break 2\ntrain()")
    assert nb.run("%resume").value == "done"


@pytest.mark.parametrize(
    "ending",
    [
        "torchdebug.paused().stop()",
        "%memory --release",
        "%%train_step\nupdate(model(data[:][0]).sum())",
        "with torchdebug.TrainingRun(): pass",
        "%reload_ext torchdebug",
    ],
)
def test_ending_a_paused_run_runs_its_finally_blocks_and_frees_its_frames(nb, ending):
    nb.run("def outer():\n    held = torch.ones(9); seen['held'] = __import__('weakref').ref(held); train()")
    pause(nb, "%%train_step --break 3 -o report\nouter()")
    nb.run("%%debug_shell outer\nheld")
    assert nb["seen"]["held"]() is not None
    assert "The run that was paused in step 3 has ended." in nb.run(ending).text
    assert (nb["events"], nb["report"].ending, torchdebug.paused()) == (["finally"], "interrupted", None)
    assert nb["seen"]["held"]() is None


@pytest.mark.parametrize("cell", ["--limt 1GB\ntrain()", "\ntrain(", "--break 'hed > 1'\ntrain()"])
def test_a_training_cell_that_is_refused_leaves_the_paused_run(nb, cell):
    pause(nb, "%%train_step --break 3\ntrain()")
    assert nb.attempt(f"%%train_step {cell}").error is not None
    assert nb.run("%resume").value == "done"


@pytest.mark.parametrize(
    "cell",
    [
        "%%train_step\ntry:\n    train()\nexcept KeyboardInterrupt:\n    events.append('caught')",
        "%%time\n%%train_step\ntrain()",
        "%%train_step\n%%capture\ntrain()",
        "%%train_step\nawait __import__('asyncio').sleep(0)\ntrain()",
        "%%train_step\ntrain()  # Turned off.",
    ],
)
def test_where_pausing_is_not_safe_the_first_interrupt_interrupts(nb, cell):
    nb.run("presses[3] = 1")
    nb.run(f"%config TorchDebug.pause_on_interrupt = {'Turned off' not in cell}")
    if "await" in cell:
        nb.shell.loop_runner = run_to_end
    assert "Pausing" not in nb.attempt(cell).text
    assert (len(nb["rates"]), nb["events"][0], torchdebug.paused()) == (2, "finally", None)


def run_to_end(coroutine):
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        return end.value


def test_older_workers_count_as_lost_even_if_they_exit_before_the_signal_is_handled(nb):
    nb.run("""
        import os
        loader = DataLoader(data, batch_size=8, num_workers=1, persistent_workers=True)
        next(iter(loader))
        def after_step():
            for worker in loader._iterator._workers:
                os.kill(worker.pid, signal.SIGINT)
                worker.join()
            signal.raise_signal(signal.SIGINT)
    """)
    assert "Not pausing" in nb.attempt("%%train_step\ntrain()").text


def test_an_interrupt_before_any_training_interrupts(nb):
    cell = nb.attempt("%%train_step\nsignal.raise_signal(signal.SIGINT)\ntrain()")
    assert type(cell.error) is KeyboardInterrupt and not nb["rates"]


def test_an_interrupt_after_the_last_update_still_stops_run_all(nb):
    cell = nb.attempt("%%train_step\ntrain()\nsignal.raise_signal(signal.SIGINT)")
    assert cell.error is not None and "nothing left to pause" in cell.text


def test_the_paused_frames_open_on_the_batch_even_after_a_cell_has_failed(nb):
    nb.run("def loop():\n    for x, y in loader:\n        update(F.cross_entropy(model(x), y))")
    pause(nb, "%%train_step --break 2\nloop()")
    nb.attempt("undefined")
    assert nb.run("%%debug_shell\nprint(x is torchdebug.paused().batch)").text == "True\n"
    nb.run("%resume")
    assert "x" not in nb.shell.user_ns


@pytest.mark.parametrize("typed", ["'model.[04] > 1e4'", "model.[04] > 10000", "model.[04]>1e4"])
def test_a_bound_on_outputs_names_the_first_module_and_pauses_once_while_it_is_passed(nb, typed):
    nb.run("after_step = lambda: len(rates) == 3 and model[0].bias.data.fill_(-5e4)")
    text = pause(nb, f"%%train_step --break {typed}\ntrain()").text
    assert "Paused in step 4" in text and "The output of model.0 reached 5e+04, over 10000." in text
    assert not nb["model"][0]._forward_hooks
    assert nb.run("%resume").value == "done"


def test_a_nan_pauses_even_if_the_scaler_skips_the_update(nb):
    text = pause(
        nb,
        """
        %%train_step --break '*4 > inf'
        scaler = torch.amp.GradScaler("cpu")
        for step, (x, y) in enumerate(loader, 1):
            scaler.scale(model(x / (step - 2)).sum()).backward()
            scaler.step(opt)
            scaler.update()
        """,
    ).text
    assert "step 2" in text and "The output of model.4 has a NaN. The GradScaler skips this update" in text


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("'modle.1 > 5'", "matches no module; paths look like"),
        ("0", "--break takes a step from 1 up"),
        ("'model.1 < 5'", "such as 'encoder.*.mlp > 1e4'"),
    ],
)
def test_a_breakpoint_that_cannot_work_is_refused_before_training(nb, typed, message):
    assert message in nb.attempt(f"%%train_step --break {typed}\ntrain()").text
    assert not nb["rates"]


def test_a_loop_with_no_optimizer_pauses_after_backward(nb):
    pause(nb, "%%train_step --break 2\nfor x, y in loader:\n    model(x).sum().backward()")
    assert (torchdebug.paused().step, torchdebug.paused().lr) == (2, None)


def test_the_runs_redirection_and_context_variables_stay_its_own(nb):
    nb.run("log = io.StringIO()")
    cell = "with contextlib.redirect_stdout(log), np.errstate(all='ignore'):\n    train()\n    print('late')"
    pause(nb, f"%%train_step --break 2\n{cell}")
    assert nb.run("print('mine')").text == "mine\n"
    nb.run("model.eval();")
    assert "Put back" in nb.run("%resume").text
    assert nb["log"].getvalue() == "late\n"


def test_a_finished_run_keeps_nothing_of_a_pause_alive(nb):
    pause(nb, "%%train_step --break 2\ntrain()")
    nb.run("torchdebug.paused()")
    batch = weakref.ref(torchdebug.paused().batch)
    model = weakref.ref(nb["model"])
    nb.run("%resume")
    nb.run("del model, opt")
    gc.collect()
    assert batch() is None and model() is None and not hasattr(sys, "last_value")


@pytest.mark.cuda(simulated=True)
def test_native_backtraces_and_running_out_of_memory_are_survived_after_a_pause(nb):
    nb.run("torch.cuda.memory._record_memory_history(); model.cuda();")
    pause(
        nb,
        """
        %%train_step --break 2 --break 3
        for x, y in loader:
            update(model(x.cuda()).sum())
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(2**40, device="cuda")
        """,
    )
    assert nb.run("torchdebug.paused()['3'].output.shape").value == (8, 16)
    pause(nb, "list(map(get_ipython().find_line_magic('resume'), ['']))")
    nb.run("(lambda: get_ipython().run_line_magic('resume', ''))()")
    assert torchdebug.paused() is None


def test_a_bound_pauses_each_time_that_it_is_newly_passed_until_it_is_cleared(nb):
    nb.run("after_step = lambda: model[0].bias.data.fill_(5e4 * (len(rates) % 2))")
    assert "clear_breakpoints" not in pause(nb, "%%train_step --break '0 > 1e4'\ntrain()").text
    assert "clear_breakpoints" in pause(nb, "%resume").text
    assert torchdebug.paused().step == 4
    torchdebug.paused().clear_breakpoints()
    assert nb.run("%resume").value == "done"
