"""`python -m torchdebug SCRIPT` against `python SCRIPT`."""

import subprocess
import sys

import pytest

from tests.shell.sample import MODEL

LOOKS_AROUND = """
import atexit, multiprocessing, pickle, sys
import sibling

class Point:
    pass

def double(number):
    return 2 * number

if __name__ == "__main__":
    print(sys.argv, sys.path, __file__, __spec__, __package__, type(__builtins__), type(__loader__))
    atexit.register(lambda: print(pickle.loads(pickle.dumps(Point())).__class__))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [1, 2]))
"""


def run(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    "source",
    [
        LOOKS_AROUND,
        "raise SystemExit(7)",
        "import sys; sys.exit('no data')",
        "raise KeyboardInterrupt",
        "def broken(:",
        "def f():\n    1 / 0\nf()",
        "import sys; sys.excepthook = lambda *error: print('mine'); 1 / 0",
        "# coding: latin-1\nprint(ascii('\xe9'))",
    ],
    ids=lambda source: source.split()[-1],
)
def test_a_script_runs_as_under_python(tmp_path, source):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/train.py").write_bytes(source.encode("latin-1"))
    (tmp_path / "my code/sibling.py").touch()
    command = ["my code/train.py", "--post-mortem", "--", "-h", "a b"]
    assert run("-m", "torchdebug", *command, cwd=tmp_path) == run(*command, cwd=tmp_path)


def test_a_directory_runs_as_under_python(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text("import sys; print(__name__, sys.argv, sys.path[0])")
    assert run("-m", "torchdebug", "app", cwd=tmp_path) == run("app", cwd=tmp_path)


def test_a_missing_script_or_a_wrong_option(tmp_path):
    status, _, message = run("-m", "torchdebug", "nothing.py", cwd=tmp_path)
    assert status == 2 and "can't open file" in message and message.count("\n") == 1
    for arguments in ([], ["--postmortem", "train.py"]):
        status, _, message = run("-m", "torchdebug", *arguments, cwd=tmp_path)
        assert status == 2 and "[--post-mortem] SCRIPT" in message


def test_a_batch_job_gets_the_report_and_the_table(tmp_path):
    (tmp_path / "train.py").write_text(MODEL + "model(images)")
    status, table, report = run("-m", "torchdebug", "--post-mortem", "train.py", cwd=tmp_path)
    assert status == 1 and report.count("Module call stack:") == 1 and "__main__.py" not in report
    assert "Frame 3: (Linear.forward) head.1" in table and "float32[4, 512] cpu" in table
