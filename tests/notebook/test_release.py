import gc
import re
import sys

import pytest
import torch

from torchdebug._util.sizes import MIB
from torchdebug.notebook.cell_effects import only_looks

SETUP = """
import torch, weakref
def block(mebibytes):
    return torch.empty(mebibytes * 2**20, dtype=torch.uint8)
def fail(how):
    global alive
    activations = block(64)
    alive = weakref.ref(activations.untyped_storage())
    def inner():
        how(), activations
    inner()
def out_of_memory():
    torch.empty(1 << 50, dtype=torch.uint8)
def chained():
    try:
        out_of_memory()
    except RuntimeError as error:
        raise ValueError("the trainer gave up") from None
def interrupt(*_):
    raise KeyboardInterrupt
def interrupted_training():
    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(interrupt)
    model(torch.ones(2))
"""


@pytest.fixture
def notebook(notebook):
    gc.collect()
    notebook.run(SETUP)
    return notebook


def is_held(notebook):
    return notebook["alive"]() is not None


@pytest.mark.parametrize("how", ["out_of_memory", "chained", "interrupted_training"])
def test_frames_stay_for_debugging_commands_and_go_before_the_next_cell(notebook, how):
    notebook.attempt(f"fail({how})")
    notebook.run("%tb")
    assert re.search(r"the last traceback +64\.\d MiB", notebook.run("# who?\n%memory").text)
    assert is_held(notebook)
    cell = notebook.run("freed = alive() is None")
    assert notebook["freed"]
    (line,) = cell.text.splitlines()
    assert "64.0 MiB came back on cpu" in line
    assert notebook.run("pass").text == ""


@pytest.mark.parametrize("how", ["lambda: 1 / 0", "interrupt"])
def test_other_errors_keep_their_frames(notebook, how):
    notebook.attempt(f"fail({how})")
    assert notebook.run("pass").text == ""
    assert is_held(notebook) and sys.last_traceback is not None
    assert "64.0 MiB came back" in notebook.run("%memory --release").text
    assert not is_held(notebook)


@pytest.mark.parametrize("cell", ["%debug_shel", "x = (", "activations.shape", "print(torch.float32)"])
def test_a_cell_that_looks_or_cannot_run_leaves_the_post_mortem_whole(notebook, cell):
    notebook.attempt("fail(out_of_memory)")
    assert "Released" not in notebook.attempt(cell).text
    assert notebook.run("%%debug_shell 1\nactivations.numel()").value == 64 * MIB
    notebook.run("%%train_step\nfreed = alive() is None")
    assert notebook["freed"]


SMALL_FAILURE = """
model = torch.nn.Linear(2048, 2048)
alive = weakref.ref(model.weight)
def step(model, x):
    out_of_memory()
step(model, torch.ones(3))
"""


def test_frames_that_hold_little_of_their_own_stay(notebook):
    notebook.attempt(SMALL_FAILURE)
    assert notebook.run("other = block(32)").text == ""
    assert notebook.run("%%debug_shell step\nx.shape").value == (3,)
    notebook.attempt("block('a newer error')")
    assert "TypeError" in notebook.run("%debug_shell").text


def test_frames_that_hold_a_loaders_workers_go(notebook):
    notebook.attempt("""
        import multiprocessing
        def train():
            batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
            out_of_memory()
        train()
    """)
    assert notebook.run("multiprocessing.active_children()").value == []


@pytest.mark.parametrize("cell", ["del model", "model = None", "%%time\nmodel = torch.nn.ReLU()"])
def test_a_model_is_freed_in_the_cell_that_drops_it(notebook, cell):
    notebook.attempt(SMALL_FAILURE)
    assert "Released the failed" in notebook.run(f"{cell}\nfreed = alive() is None").text
    assert notebook["freed"]


def test_a_model_that_is_dropped_indirectly_is_freed_after_that_cell(notebook):
    notebook.attempt(SMALL_FAILURE)
    assert "16.0 MiB came back" in notebook.run("globals().pop('model');").text
    assert not is_held(notebook)


def test_descriptions_outlive_the_tensors(notebook):
    notebook.attempt("fail(out_of_memory)")
    notebook.attempt("%%debug_shell 1\nactivations.no_such_thing")
    assert is_held(notebook)
    notebook.run("pass")
    assert not is_held(notebook)
    assert "uint8[67108864] cpu" in notebook.run("%debug_shell 1").text


def test_a_script_under_run_is_released_too(notebook, tmp_path):
    (tmp_path / "train.py").write_text("fail(out_of_memory)")
    notebook.attempt(f"%run -i {tmp_path}/train.py")
    assert is_held(notebook)
    notebook.run("pass")
    assert not is_held(notebook)


def test_the_setting_turns_it_off_even_after_the_failure(notebook):
    notebook.attempt("fail(out_of_memory)")
    notebook.run("%config TorchDebug.release_frames = False")
    notebook.run("pass")
    notebook.attempt("fail(out_of_memory)")
    notebook.run("pass")
    assert is_held(notebook)
    notebook.run("%memory --release")  # Later tests set limits from what is allocated.
    assert not is_held(notebook)


def test_a_variable_is_named_not_deleted(notebook):
    notebook.attempt("h = block(200); fail(out_of_memory)")
    assert "Still held by h (200 MiB)" in notebook.run("pass").text
    assert notebook["h"].nbytes == 200 * MIB


def test_frames_that_the_debugger_has_seen_are_released(notebook, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt="": "quit")
    notebook.attempt("fail(out_of_memory)")
    assert "out_of_memory" in notebook.run("%debug").text
    assert is_held(notebook)
    notebook.run("pass")
    assert not is_held(notebook)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("%debug", True),
        ("\n  %debug_shell head.1\n", True),
        ("%%debug_shell 2\nx.shape", True),
        ("%tb\n%memory --reset", True),
        ("%replay", True),
        ("debug", True),
        ("# only a note", True),
        ("torchdebug.post_mortem()", True),
        ("%debug_shel", True),
        ("%%trainstep\nblock(1)", True),
        ("block(1", True),
        ("blokc(1)", True),
        ("block?", True),
        ("!nvidia-smi", True),
        ("shape = batch['x'].size(0)\nprint(f'{shape}')", True),
        ("for name, p in torch.nn.named_parameters():\n    print(name, p.grad.norm().item())", True),
        ("%memory\nblock(1)", False),
        ("block(1)\n%debug_shel", False),
        ("print(block(1))", False),
        ("from os import getcwd\ngetcwd()", False),
        ("!python train.py", False),
        ("%time block(1)", False),
        ("%run train.py", False),
        ("del block", False),
        ("torch.cuda.empty_cache()", False),
        ("debug = True", False),
        ("%%train_step\nloss.backward()", False),
    ],
)
def test_which_cells_only_look(notebook, cell, expected):
    assert only_looks(cell, notebook.shell) is expected


def test_release_drops_only_what_the_output_cache_alone_holds(notebook):
    notebook.run("mine = block(8)")
    for source in ("mine", "'text'", "[block(32)]", "_"):
        notebook.run(source)
    assert "Out[5] 32.0 MiB 1 tensor; shared with Out[6]" in " ".join(notebook.run("%memory").text.split())
    assert "Released Out[5] and Out[6]: 32.0 MiB came back" in notebook.run("%memory --release").text
    assert list(notebook["Out"]) == [3, 4]
    notebook.run("42")
    assert notebook["_"] == 42


def test_release_leaves_an_underscore_that_the_user_assigned(notebook):
    notebook.run("block(1)")
    notebook.run("_ = block(2)")
    notebook.run("%memory --release")
    assert notebook["_"].nbytes == 2 * MIB


@pytest.mark.cuda
def test_a_gpu_returns_to_what_the_variables_hold(notebook):
    notebook.run("""
        layers = [torch.nn.Linear(2048, 2048), torch.nn.ReLU()]
        model = torch.nn.Sequential(*layers * 40).cuda()
        def train():
            model(torch.ones(16384, 2048, device="cuda")).sum().backward()
    """)
    before = torch.cuda.memory_allocated()
    assert isinstance(notebook.attempt("train()").error, torch.OutOfMemoryError)
    assert torch.cuda.memory_allocated() > before + 1500 * MIB
    assert "GiB came back on cuda:0" in notebook.run("size = 8\nnow = torch.cuda.memory_allocated()").text
    assert notebook["now"] == before
