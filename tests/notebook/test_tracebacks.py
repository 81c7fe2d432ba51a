"""The error report's manners towards IPython and other extensions."""

import ast
import re
import sys

import pytest

from tests.support import run_in_kernel, text_of
from torchdebug.notebook import tracebacks

MODEL = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(3, 2))
    def forward(self, x):
        secret = 41
        return self.head(x)
model = Net()
"""
FAIL = "model(torch.ones(2, 4))"
LINE = "(Linear.forward) head.1"
UNRELATED = [
    "x = torch.ones(2)\nprint(x, undefined)",
    "def f(d):\n    return d['k']\nf({'j': torch.ones(2)})",
    "import json\njson.loads('{')",
    "[torch.ones(2)][0].sum().item() / 0",
    "rows = [torch.ones(2)]\nrows[3]",
    "try:\n    int('x')\nexcept ValueError as error:\n    raise RuntimeError('no') from error",
    "@torch.no_grad()\ndef f():\n    open('/no/such/file')\nf()",
    "raise KeyboardInterrupt",
    "x = (",
]


@pytest.fixture
def model(notebook):
    notebook.run(MODEL)


def without_cell_numbers(text):
    return re.sub(r"In\[\d+\]|input-\d+-\w+", "", text)


@pytest.mark.parametrize("source", UNRELATED)
def test_other_errors_look_as_they_did(notebook, model, source):
    loaded = notebook.attempt(source).text
    notebook.run("%unload_ext torchdebug")
    assert without_cell_numbers(notebook.attempt(source).text) == without_cell_numbers(loaded)


@pytest.mark.parametrize("source", UNRELATED[:3])
def test_other_errors_look_the_same_under_the_training_magic(notebook, model, source):
    plain = without_cell_numbers(notebook.attempt(f"pass\n{source}").text)
    under = without_cell_numbers(notebook.attempt(f"%%train_step\n{source}").text)
    assert "torchdebug" not in under
    assert "run_cell_magic" not in under
    assert re.findall(r"-+> \d.*", under) == re.findall(r"-+> \d.*", plain)


def test_an_interrupt_in_training_is_folded_and_offers_the_post_mortem(notebook, model):
    notebook.run("def stop(*_):\n    raise KeyboardInterrupt\nmodel.head[1].register_forward_hook(stop)")
    text = notebook.attempt("model(torch.ones(2, 3))").text
    assert "frames in torch" in text and "_call_impl" not in text
    assert text.strip().endswith("%debug_shell shows its frames and their tensors.")


def test_rewriting_a_cell_leaves_the_nodes_that_all_syntax_trees_share(notebook):
    notebook.run("%%train_step\nfor i in range(2):\n    try: x = next(iter([i + 1]))\n    except: pass")
    shared = [node for node in ast.walk(ast.parse("x = y + 1")) if not node._fields]
    assert len(shared) == 3 and not any(hasattr(node, "lineno") for node in shared)


def test_a_traced_and_checked_run_names_the_operation(notebook, model):
    cell = notebook.attempt(
        """
        %%train_step --trace --check-finite
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for scale in (1, 0):
            loss = (model(torch.ones(2, 3)) * scale).square().sum().sqrt()
            loss.backward()
            optimizer.step()
        """
    )
    assert "FloatingPointError: the gradients of head.1.weight and head.1.bias are NaN" in cell.text
    assert "The run stopped in step 2" in cell.text
    assert "The first infinite gradient came from SqrtBackward0" in cell.text
    assert "line 4).\n" in cell.text
    assert "torchdebug" not in cell.text.partition("Traceback")[2]


def test_unloading_and_the_setting_bring_the_old_traceback_back(notebook, model):
    notebook.run("%config TorchDebug.explain_errors = False")
    assert LINE not in notebook.attempt(FAIL).text
    notebook.run("%config TorchDebug.explain_errors = True")
    assert LINE in notebook.attempt(FAIL).text
    notebook.run("%unload_ext torchdebug")
    assert LINE not in notebook.attempt(FAIL).text
    assert "structured_traceback" not in vars(notebook.shell.InteractiveTB)
    assert "cache" not in vars(notebook.shell.compile)


def test_tb_repeats_the_report_and_can_unfold_it(notebook, model):
    folded = notebook.attempt(FAIL).text
    assert "_call_impl" not in folded
    assert notebook.run("%tb").text == folded
    notebook.run(re.search(r"%config \S+False", folded)[0])
    unfolded = notebook.run("%tb").text
    assert "_call_impl" in unfolded
    assert LINE in unfolded


@pytest.mark.parametrize("mode", ["Plain", "Verbose", "Minimal"])
def test_each_xmode_keeps_its_own_traceback(notebook, model, mode):
    notebook.run(f"%xmode {mode}")
    cell = notebook.attempt(f"try:\n    {FAIL}\nexcept RuntimeError as error:\n    raise KeyError from error")
    assert LINE in cell.text
    assert "_call_impl" not in cell.text
    assert ("self.head(x)" in cell.text) == (mode != "Minimal")
    assert ("tensor([[1., 1." in cell.text) == (mode == "Verbose")
    assert cell.error.__cause__.__traceback__.tb_next.tb_frame.f_code.co_name == "_wrapped_call_impl"


def test_colours_follow_the_shell(notebook, model, capsys):
    notebook.shell.run_cell(FAIL)
    assert "\x1b[31mRuntimeError" in capsys.readouterr().out
    notebook.shell.run_cell(f"%colors nocolor\n{FAIL}")
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("cells", [[FAIL, "%debug"], ["%pdb on", FAIL]])
def test_the_debugger_sees_the_whole_stack(notebook, model, monkeypatch, cells):
    commands = iter(["up", "up", "up", "up", "up", "up", "p secret + 1", "continue"])
    monkeypatch.setattr("builtins.input", lambda prompt="": next(commands))
    monkeypatch.setattr(sys, "settrace", lambda function: None)
    text = "".join(notebook.attempt(cell).text for cell in cells)
    assert "\n42\n" in text


def test_another_extensions_handler_and_wrapper_keep_working(notebook, model):
    shell, handled = notebook.shell, []

    def handler(shell, kind, error, traceback, tb_offset=None):
        handled.append(error)
        shell.showtraceback((kind, error, traceback), tb_offset=tb_offset)

    shell.set_custom_exc((RuntimeError,), handler)
    ours = shell.InteractiveTB.structured_traceback
    shell.InteractiveTB.structured_traceback = lambda *args, **kwargs: [*ours(*args, **kwargs), "theirs"]
    cell = notebook.attempt(FAIL)
    assert handled == [cell.error]
    assert LINE in cell.text
    notebook.run("%unload_ext torchdebug")
    text = notebook.attempt(FAIL).text
    assert "theirs" in text
    assert LINE not in text


def test_our_own_failure_adds_one_line_to_the_users_error(notebook, model, monkeypatch):
    monkeypatch.setattr(tracebacks, "report_if_relevant", lambda error: {}["oops"])
    text = notebook.attempt(FAIL).text
    assert "mat1 and mat2" in text
    assert text.strip().endswith("torchdebug could not explain this error fully (KeyError: oops).")


def test_a_kernel_sends_one_error_with_the_report_in_it():
    cells = run_in_kernel("%load_ext torchdebug", "1 / 0", "import sys; 'torch' in sys.modules", MODEL, FAIL)
    assert text_of(cells[2]) == "False"
    [output] = cells[4].outputs
    assert (output.output_type, output.ename) == ("error", "RuntimeError")
    assert "mat1 and mat2" in output.evalue
    assert "Cell In[4], line 9, in Net.forward(self, x)" in text_of(cells[4])
    assert LINE in text_of(cells[4])
