"""Real processes under torchrun, on gloo over loopback."""

import os
import subprocess
import sys
import time

import pytest
import torch

from tests.shell.terminal import Terminal
from tests.torchrun import LOOPBACK, launcher

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed"),
]

TIMEOUT = 2
START = f"""
import datetime, sys, time
import torch, torch.distributed as dist
from torchdebug import debug_shell, post_mortem
from torchdebug._util.exceptions import PeerFailedError

dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(2)
impatient = dist.new_group(timeout=datetime.timedelta(seconds={TIMEOUT}))
dist.barrier()
"""
STOPS = """
debug_shell({"x": x, "rank": rank})
dist.all_reduce(x, group=impatient)
print(f"sum {x.tolist()} on {rank}.", flush=True)
if rank == 1:
    debug_shell({"alone": rank})
dist.barrier()
if rank == 0:
    raise PeerFailedError("rank 1 failed", 1)
time.sleep(3)
raise ValueError("at fault")
"""
FAILS_ALONE = """
try:
    if rank == 1:
        raise ValueError("at fault")
    dist.all_reduce(x, group=impatient)
finally:
    dist.destroy_process_group()
"""


def torchrun(tmp_path, body):
    (tmp_path / "train.py").write_text(START + body)
    return [*launcher(2), "-m", "torchdebug", "--post-mortem", "train.py"]


def test_one_rank_gets_the_prompt_while_the_other_waits(tmp_path):
    with Terminal(*torchrun(tmp_path, STOPS), home=tmp_path, **LOOPBACK) as terminal:
        opening = terminal.wait_for_prompt()
        assert opening.count("On rank") == 1 and "On rank 0 of 2" in opening
        time.sleep(TIMEOUT + 1)
        terminal.type("x += 1")
        alone = terminal.type("exit")
        assert "sum [3.0, 3.0] on 1." in alone and alone.count("On rank") == 1 and "On rank 1 of 2" in alone
        failed = terminal.type("exit")
        assert failed.count("On rank") == 1 and "On rank 1 of 2" in failed
        assert "Out[1]: 101" in terminal.type("rank + 100")
        rest, status = terminal.finish("exit\r")
    assert status == 1 and "On rank" not in rest


def test_a_rank_that_only_lost_its_peer_waits_for_it(tmp_path):
    with Terminal(*torchrun(tmp_path, FAILS_ALONE), home=tmp_path, **LOOPBACK) as terminal:
        assert "On rank 1 of 2" in terminal.wait_for_prompt()
        time.sleep(TIMEOUT + 1)
        assert "Out[1]: 101" in terminal.type("rank + 100")
        rest, status = terminal.finish("exit\r")
    assert status == 1 and "On rank" not in rest


def test_with_no_terminal_every_rank_prints_its_table_and_goes_on(tmp_path):
    done = subprocess.run(
        [sys.executable, *torchrun(tmp_path, STOPS)],
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 1 and "sum [2.0, 2.0] on 0." in done.stdout
    assert (done.stdout.count("On rank 0"), done.stdout.count("On rank 1")) == (2, 3)
    assert "ValueError: at fault" in done.stdout
