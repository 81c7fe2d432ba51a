import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import torchdebug
from tests.errors.test_explain import error_of


@pytest.fixture
def hooks(monkeypatch):
    """What reached the hooks that were there before."""
    seen = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, traceback: seen.append(error))
    monkeypatch.setattr(threading, "excepthook", lambda uncaught: seen.append(uncaught.exc_value))
    yield seen
    torchdebug.uninstall()


def run_thread(function, *args):
    thread = threading.Thread(target=function, args=args, name="trainer")
    thread.start()
    thread.join()


def test_a_script_shows_the_report_and_fails_as_usual(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torchdebug\n"
        "torchdebug.install()\n"
        "assert 'torch' not in sys.modules\n"
        "import torch\n"
        "torch.nn.Sequential(torch.nn.Linear(3, 2))(torch.ones(4))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "train.py:5" in result.stderr
    assert result.stderr.endswith("is Linear(in_features=3, out_features=2) but got 4 features.\n")


def test_threads_get_the_report_and_other_errors_go_to_the_earlier_hooks(hooks, capsys):
    torchdebug.install()
    run_thread(nn.Sequential(nn.Linear(3, 2)), torch.ones(4))
    text = capsys.readouterr().err
    assert text.startswith("Exception in thread trainer:\n")
    assert "(Linear.forward) 0" in text
    run_thread(int, "x")
    sys.excepthook(KeyError, error_of({}.pop, 1), None)
    assert [type(error) for error in hooks] == [ValueError, KeyError]
    assert capsys.readouterr().err == ""


def test_installing_twice_is_undone_at_once(hooks):
    before = sys.excepthook, threading.excepthook
    torchdebug.install()
    torchdebug.install()
    torchdebug.uninstall()
    assert (sys.excepthook, threading.excepthook) == before


def test_a_hook_put_on_top_is_left_and_passes_through(hooks):
    torchdebug.install()
    ours = sys.excepthook
    theirs = sys.excepthook = lambda *arguments: ours(*arguments)
    torchdebug.uninstall()
    error = error_of(nn.Linear(3, 2), torch.ones(4))
    sys.excepthook(RuntimeError, error, error.__traceback__)
    assert sys.excepthook is theirs
    assert hooks == [error]
