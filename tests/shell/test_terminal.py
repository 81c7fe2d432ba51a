from tests.shell.sample import MODEL
from tests.shell.terminal import Terminal

SCRIPT = """
import builtins, gc, sys, types, weakref
import torch, torchdebug
from IPython import get_ipython

RATE = 0.1

def state():
    return sys.modules["__main__"], sys.excepthook, sys.displayhook, set(vars(builtins)), get_ipython(), [
        getattr(sys, name, None) for name in ("ps1", "last_value", "stdout")
    ]

def step(x, scale, debug=False):
    seen = torch.ones(3)
    alive = weakref.ref(seen)
    torchdebug.debug_shell()
    del seen
    gc.collect()
    print("after:", scale, RATE, alive())

before = state()
step(torch.zeros(4, 512), 2)
names = {"n": 1, "gone": 2}
torchdebug.debug_shell(names, {"g": 10})
print("mapping:", sorted(names), names["n"], names["later"]())
torchdebug.debug_shell(types.MappingProxyType({"n": 1}), {})
print("restored:", state() == before)
torchdebug.debug_shell({}, {}, exit_afterwards=True)
print("not reached")
"""


def test_a_script_gets_a_full_ipython_that_leaves_no_trace(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with Terminal("train.py", home=tmp_path) as terminal:
        opening = terminal.wait_for_prompt()
        assert "Debug shell in step" in opening and "float32[4, 512] cpu" in opening
        assert "debug_.grad_norms(model)" in opening
        assert "[0, 2, 4]" in terminal.type("[(lambda: scale * i)() for i in range(3)]")
        assert "tensor([1., 1., 1.])" in terminal.type("seen")
        assert "Wall time" in terminal.type("%time _ + 1")
        assert "a matrix product needs them equal" in terminal.type("seen @ x")
        assert "###" in terminal.type("debug_.plot(x)")
        terminal.type("scale, RATE = 5, 0.5")

        assert "inner" in terminal.type("torchdebug.debug_shell({'inner': scale})")
        assert "Out[1]: 6" in terminal.type("inner + 1")
        terminal.type("exit")
        assert ": 5" in terminal.type("get_ipython().user_ns['scale']")
        assert "after: 5 0.5 None" in terminal.type("exit()")

        terminal.type("n += g; del gone; later = lambda: n + g")
        assert "mapping: ['later', 'n'] 11 21" in terminal.type("quit")
        assert "changed in this shell alone" in terminal.type("n = 2")
        assert "restored: True" in terminal.type("exit")
        rest, status = terminal.finish("\x04")
    assert status == 1 and "not reached" not in rest and "Traceback" not in rest


def test_inside_terminal_ipython(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    with Terminal("-m", "IPython", "--no-banner", "--ext", "torchdebug", home=tmp_path) as terminal:
        terminal.wait_for_prompt()
        terminal.type("from model import *; import torchdebug; outer = get_ipython(); up = 'mine'")
        terminal.type("model(images)")
        assert "Frame 3: (Linear.forward) head.1" in terminal.type("%debug_shell")
        assert "torch.Size([4, 512])" in terminal.type("kept = input.shape; kept")
        assert "already the innermost" in terminal.type("down")
        assert "'mine'" in terminal.type("up")
        assert "Frame 2: (Sequential.forward) head" in terminal.type("%up")
        assert "Frame 1: (Net.forward)" in terminal.type("frame root")
        terminal.child.send("hidd\t")
        terminal.wait_for("en")
        assert "torch.Size([4, 8, 8, 8])" in terminal.type(".shape")
        assert "module path: (root), head and head.1" in terminal.type("frame tail")
        assert "NameError" in terminal.type("typo")
        assert "Linear.forward" in terminal.type("where")
        terminal.type("frame head.1")
        assert "512" in terminal.type("kept")
        terminal.type("exit")
        check = "get_ipython() is outer, 'kept' in dir(), __import__('sys').last_type.__name__"
        assert "(True, False, 'RuntimeError')" in terminal.type(check)

        terminal.type("torchdebug.debug_shell(exit_afterwards=True); print('not', 'reached')")
        terminal.type("made = 21")
        stopped = terminal.type("exit")
        assert "stopped the cell" in stopped and "not reached" not in stopped
        assert ": 42" in terminal.type("made * 2")
        assert terminal.finish("exit\r")[1] == 0


def test_post_mortem_of_a_script_whose_output_is_redirected(tmp_path):
    (tmp_path / "train.py").write_text(f"import sys\nsys.stdout = open('log', 'w')\n{MODEL}\nmodel(images)")
    with Terminal("-m", "torchdebug", "--post-mortem", "train.py", home=tmp_path) as terminal:
        opening = terminal.wait_for("In [1]: ")
        assert "Module call stack:" in opening and "train.py, line" in opening and "runpy" not in opening
        terminal.child.send("input.shape\r")
        assert "torch.Size([4, 512])" in terminal.wait_for("In [2]: ")
        terminal.child.send("typo\r")
        mistake = terminal.wait_for("In [3]: ")
        assert "NameError" in mistake and "RuntimeError" not in mistake
        assert terminal.finish("exit\r")[1] == 1


def test_the_shell_of_a_training_run_changes_the_callers_locals(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torchdebug\n"
        "def main(rate):\n"
        "    with torchdebug.TrainingRun(shell=True):\n"
        "        print('rate:', rate)\n"
        "main(1)"
    )
    with Terminal("train.py", home=tmp_path) as terminal:
        terminal.wait_for_prompt()
        terminal.type("rate = 2")
        rest, status = terminal.finish("\x04")
    assert status == 0 and "rate: 2" in rest
