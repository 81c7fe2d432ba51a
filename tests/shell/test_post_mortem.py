"""The magics in a shell of this process, which has no one to answer a prompt."""

import gc
import sys
import traceback
import weakref

import pytest
import torch
from IPython.core.completer import provisionalcompleter

import torchdebug
from tests.shell.sample import MODEL
from torchdebug._util.oom import chain
from torchdebug.shell.session import remember_frames


def fail(notebook):
    """Not a fixture, since pytest clears `sys.last_value` after those have run."""
    notebook.run(MODEL)
    assert isinstance(notebook.attempt("model(images)").error, RuntimeError)


def listed_frames(text):
    """The module and function of each row of the frame list."""
    rows = [line.replace("->", "").split() for line in text.partition("\nFrame ")[0].splitlines()]
    return [" ".join(row[1:-3]) for row in rows if row and row[0].isdecimal()]


def watch_activation(notebook):
    return notebook.run("%%debug_shell root\nimport weakref\nkept = [hidden]\nweakref.ref(hidden)").value


def test_it_starts_in_the_innermost_module_call(notebook):
    fail(notebook)
    text = notebook.run("%debug_shell").text
    assert listed_frames(text) == [
        "<module>",
        "(root) Net.forward",
        "head Sequential.forward",
        "head.1 Linear.forward",
    ]
    assert "Frame 3: (Linear.forward) head.1" in text and "float32[4, 512] cpu" in text
    assert "In[1], line 12" in text


def test_a_librarys_decorator_on_forward_is_not_offered(notebook):
    notebook.attempt(
        MODEL.replace("    def forward", "    @torch.no_grad()\n    def forward") + "model(images)"
    )
    assert listed_frames(notebook.run("%debug_shell").text)[:2] == ["<module>", "(root) Net.forward"]


def test_it_starts_in_the_users_code_rather_than_a_librarys_function(notebook):
    notebook.attempt("import json\ndef load(text):\n    return json.loads(text)\nload('{')")
    text = notebook.run("%debug_shell").text
    assert "Frame 1: load" in text and "JSONDecoder.decode" in text


@pytest.mark.parametrize(
    "name", ["head.1", "3", "model.head.1", "head[1]", "Linear.forward", "'head.1' # why"]
)
def test_ways_to_name_a_frame(notebook, name):
    fail(notebook)
    assert notebook.run(f"%%debug_shell {name}\nself.in_features").value == 392


@pytest.mark.parametrize(("name", "kind"), [("net", "Sequential"), ("net.1", "Linear")])
def test_a_frame_goes_by_its_layers_name_in_the_report(notebook, name, kind):
    notebook.run("import torch\nnet = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(3, 2))")
    notebook.attempt("net(torch.ones(4))")
    assert notebook.run(f"%%debug_shell {name}\ntype(self).__name__").value == kind


def test_a_number_that_is_also_a_module_path_is_explained(notebook):
    notebook.attempt(
        "import torch\ntorch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(3, 1))(torch.ones(2))"
    )
    assert "For the module named 1, write .1" in notebook.run("%debug_shell 1").text
    assert notebook.run("%%debug_shell .1\nself.in_features").value == 3


def test_sentences(notebook):
    assert notebook.run("%debug_shell").text == "There is no error to look at yet.\n"
    assert notebook.run("%%debug_shell\n1").text == "There is no error to look at yet.\n"
    notebook.attempt(MODEL + "model(images)")
    assert notebook.run("%debug_shell tail").text == (
        "There is no frame 'tail'. Choose a number from 0 to 3, or a module path: (root), head and head.1.\n"
    )
    assert "There is no frame '4'" in notebook.run("%%debug_shell 4\n1").text
    assert "FRAME" in notebook.run("%debug_shell -h").text


def test_a_cell_is_an_ordinary_cell(notebook):
    fail(notebook)
    assert notebook.run("%%debug_shell\n[(lambda: input.size(d))() for d in range(input.dim())]").value == [
        4,
        512,
    ]
    assert notebook.run("%%debug_shell\ninput;  # quiet").text == ""
    assert "Wall time" in notebook.run("%%debug_shell\n%time total = input.sum()").text
    assert notebook.run("%%debug_shell\ntotal.dim(), images.size(0)").value == (0, 4)
    assert "input" in notebook.run("%%debug_shell\ndebug.variables()").text


def test_variables_persist_and_never_leak(notebook):
    fail(notebook)
    notebook.run("%%debug_shell head.1\nnarrow = input[:, :392]\ninput = None")
    notebook.run("%%debug_shell 0\nimages = 'changed'\nfresh = 1\ndel model")
    assert notebook.run("%%debug_shell head.1\nself(narrow).shape, input").value == ((4, 32), None)
    assert not {"narrow", "input", "fresh", "debug"} & set(notebook.shell.user_ns)
    assert notebook.run("images.shape, type(model).__name__").value == ((4, 1, 32, 32), "Net")


def test_a_cell_sees_what_the_notebook_defined_since(notebook):
    fail(notebook)
    notebook.run("%%debug_shell\n1")
    notebook.run("scale = 3")
    assert notebook.run("%%debug_shell\nscale").value == 3


def test_a_variable_deleted_from_the_notebook_is_not_pinned(notebook):
    fail(notebook)
    notebook.run("unrelated = torch.ones(3)")
    alive = weakref.ref(notebook["unrelated"])
    notebook.run("%%debug_shell\n1")
    notebook.run("del unrelated")
    assert alive() is None


def test_the_selected_frame_is_the_default(notebook):
    fail(notebook)
    notebook.run("%debug_shell root")
    assert notebook.run("%%debug_shell\nhidden.shape").value == (4, 8, 8, 8)


@pytest.mark.parametrize("mistake", ["%%debug_shell\ntypo", "%%debug_shell\n1 +", "%debug_shell --all"])
def test_a_mistake_does_not_replace_the_error(notebook, mistake):
    fail(notebook)
    notebook.run("%%debug_shell\nkept = 1")
    assert notebook.attempt(mistake).error is not None
    assert notebook.run("%%debug_shell head.1\nkept").value == 1


def test_errors_in_a_cell_have_its_line_numbers(notebook):
    fail(notebook)
    error = notebook.attempt("%%debug_shell\n\nx = 1\nx / 0").error
    assert traceback.extract_tb(error.__traceback__)[-1][1::2] == (4, "x / 0")


def test_completion_knows_the_frame(notebook):
    fail(notebook)

    def completions(text):
        with provisionalcompleter():
            found = list(notebook.shell.Completer.completions(text, len(text)))
        return {text[: each.start].rpartition("\n")[2] + each.text for each in found}

    notebook.shell.Completer.use_jedi = False
    assert "hidden" in completions("%%debug_shell root\nhid")
    assert "self.in_features" in completions("%%debug_shell head.1\nx = 1\nself.in_f")
    assert "hidden" not in completions("hid") | completions("%%debug_shell nowhere\nhid")


def test_chained_errors_are_reachable(notebook):
    fail(notebook)
    notebook.attempt("""
        class Wrapper(nn.Module):
            def forward(self, x):
                try:
                    return self.inner(x)
                except RuntimeError as error:
                    raise ValueError("bad batch") from error
        wrapper = Wrapper()
        wrapper.inner = model
        wrapper(images)
    """)
    text = notebook.run("%debug_shell").text
    assert "Caused by RuntimeError: " in text and "Frame 1: (Wrapper.forward)" in text
    assert notebook.run("%%debug_shell inner.head.1\ninput.shape").value == (4, 512)


def test_members_of_an_exception_group_are_reachable(capsys):
    def work(item):
        raise KeyError(item)

    try:
        work("first")
    except KeyError as error:
        group = ExceptionGroup("several", [error])
    torchdebug.post_mortem(group)
    assert "In the group: KeyError" in (out := capsys.readouterr().out) and "'first'" in out


def test_a_deep_recursion_is_folded(notebook):
    notebook.run("%xmode Minimal")  # IPython takes seconds to format so many frames.
    notebook.attempt("def down(n):\n    return down(n - 1) if n else 1 / 0\ndown(80)")
    assert len(notebook.run("%debug_shell").text.splitlines()) < 60
    assert notebook.run("%%debug_shell 41\nn").value == 40


def test_the_frames_around_a_training_cell_are_not_offered(notebook):
    fail(notebook)
    notebook.attempt("%%train_step\nmodel(images).sum().backward()")
    assert listed_frames(notebook.run("%debug_shell").text) == [
        "<module>",
        "(root) Net.forward",
        "head Sequential.forward",
        "head.1 Linear.forward",
    ]
    assert "_torchdebug" not in notebook.run("%debug_shell 0").text


def test_released_frames_are_still_described_and_pin_nothing(notebook):
    fail(notebook)
    activation = watch_activation(notebook)
    notebook.run("%%debug_shell root\nhidden")
    error = sys.last_value
    remember_frames(error)
    for link in chain(error):
        traceback.clear_frames(link.__traceback__)
        for frame, _ in traceback.walk_tb(link.__traceback__):
            frame.f_locals  # noqa: B018 (Before Python 3.13, this empties the frame's copy too.)
    del sys.last_value
    notebook.run("pass")
    gc.collect()
    assert activation() is None
    text = notebook.run("%debug_shell root").text
    assert "were released" in text and "float32[4, 8, 8, 8] cpu" in text
    assert "were released" in notebook.run("%%debug_shell head.1\n1 / 0").text
    notebook.attempt("1 / 0")
    assert "ZeroDivisionError" in notebook.run("%debug_shell").text


def test_running_out_of_memory_then_moving_on_leaves_descriptions(notebook):
    notebook.attempt("""
        import torch
        def step():
            activation = torch.ones(7000, 900)
            torch.empty(1 << 50, dtype=torch.uint8)
        step()
    """)
    activation = notebook.run("%%debug_shell\nimport weakref\nweakref.ref(activation)").value
    notebook.attempt("%%debug_shell\nactivation.typo")
    assert notebook.run("%%debug_shell\nactivation").value is activation()
    notebook.run("pass")
    gc.collect()
    assert activation() is None
    assert "float32[7000, 900] cpu" in notebook.run("%debug_shell").text


def test_a_newer_error_frees_the_old_one(notebook):
    fail(notebook)
    activation = watch_activation(notebook)
    notebook.attempt("1 / 0")
    gc.collect()
    assert activation() is None
    assert isinstance(notebook.attempt("%%debug_shell\nkept").error, NameError)


def test_frames_that_someone_else_cleared_get_a_sentence(notebook):
    fail(notebook)
    traceback.clear_frames(sys.last_value.__traceback__)
    assert "were released" in notebook.run("%debug_shell").text


def test_unloading_undoes_everything(notebook):
    fail(notebook)
    notebook.run("%unload_ext torchdebug")
    assert (
        notebook.shell.find_line_magic("debug_shell") is notebook.shell.find_cell_magic("debug_shell") is None
    )
    assert "completions" not in vars(notebook.shell.Completer)
    notebook.run("%load_ext torchdebug")


def test_post_mortem_takes_the_error_being_handled(capsys):
    def refuse(count):
        raise ValueError("too many")

    try:
        refuse(41)
    except ValueError:
        torchdebug.post_mortem()
    assert "count  41" in capsys.readouterr().out
    torchdebug.post_mortem(ValueError("never raised"))
    assert "no frames" in capsys.readouterr().out
    with pytest.raises(TypeError, match="takes an exception"):
        torchdebug.post_mortem("error")


def test_with_no_one_to_answer_debug_shell_prints_goes_on_and_pins_nothing(capsys):
    logits = torch.ones(2, 3)
    alive = weakref.ref(logits)
    torchdebug.debug_shell()
    del logits
    gc.collect()
    assert alive() is None
    assert "float32[2, 3] cpu" in capsys.readouterr().out
    with pytest.raises(SystemExit) as caught:
        torchdebug.debug_shell({}, {}, True)
    assert caught.value.code == 1


def test_a_forward_may_call_self_anything(notebook):
    notebook.attempt(
        """
        import torch
        class Net(torch.nn.Module):
            def forward(net, x):
                doubled = 2 * x
                return doubled @ torch.ones(5)
        Net()(torch.ones(1))
        """
    )
    assert "tensor([2.])" in notebook.run("%%debug_shell root\ndoubled").text


@pytest.mark.parametrize("mistake", ["typo", "x = (", "return 1"])
def test_a_mistake_in_a_frame_of_torchs_shows_the_cell_alone(notebook, mistake):
    notebook.attempt(f"{MODEL}\nmodel(images)")
    text = notebook.attempt(f"%%debug_shell head.1\n{mistake}").text
    assert mistake in text and "run_cell_magic" not in text and "torch" not in text
