"""Real processes under torchrun, on gloo over loopback. Three ranks, since two hide the order of sums."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_manual import samples_in
from tests.torchrun import LOOPBACK, launcher
from tests.training.ranks_job import FAULTY, SCENARIOS

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
RECOVERED = ["forward 1", "forward 3", "backward 1", "backward 2", "backward 4", "clipped 2", "snapshot"]


def torchrun(ranks, *arguments):
    return python(*launcher(ranks), *arguments)


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = torchrun(3, "tests/training/ranks_job.py", folder, *SCENARIOS)
    assert finished.returncode == 0, finished.stderr[-5000:]
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [each.get(name) for each in ranks] for name in SCENARIOS} | {"log": finished.stderr}


def digests(results):
    return [result.get("digest") or result["report"] for result in results]


@pytest.mark.parametrize("name", ["undisturbed", *RECOVERED, "backward 6 views"])
def test_all_ranks_end_bit_identical_to_plain_ddp(job, name):
    assert digests(job[name]) == digests(job["plain views" if "views" in name else "plain"])
    for result in job[name]:
        assert len(result["decisions"]) == (name != "undisturbed")
        assert all(f"on rank {FAULTY}" in each and "succeeded" in each for each in result["decisions"])


def test_one_rank_prints_the_report_with_every_peak(job):
    assert list(job["undisturbed"][0]["peaks"]) == ["rank 0", "rank 1", "rank 2"]
    reports = job["log"].count("Peaks: rank 0")
    assert reports == sum("peak" in (job[name][0] or ()) for name in SCENARIOS) + 1


def test_a_job_trains_on_when_one_rank_cannot_connect_for_votes(job):
    assert digests(job["no gloo"]) == digests(job["plain"])
    assert job["log"].count("Steps will not be retried: the ranks could not connect over gloo") == 1


def test_ranks_may_have_uneven_inputs_under_join(job):
    assert [result.get("steps", result) for result in job["uneven"]] == [2, 3, 4]


def test_checkpointing_saves_memory_under_ddp(job):
    assert job["memory all"][0]["peak"] < 0.6 * job["memory off"][0]["peak"]


def test_without_retries_no_collective_is_added(job):
    plain, ours = job["collectives"][0]["counts"]
    assert plain == ours > 0


@pytest.mark.parametrize(
    ("name", "own", "told", "decided"),
    [
        ("always", "OutOfMemoryError", "rank 1 failed in ", "every remedy has been tried"),
        ("updated", "OutOfMemoryError", "at step 2: OutOfMemoryError", "weights have been updated"),
        ("bug", "ValueError", "rank 1 failed in module.6 at step 2: ValueError", ""),
        (
            "sharded",
            "OutOfMemoryError",
            "rank 1 failed in 6 at step",
            "no   every rank can roll back (a sharded",
        ),
        ("extra call", "PeerFailedError", "rank 1 is out of step: it reached barrier", ""),
    ],
)
def test_every_rank_raises_and_names_the_one_at_fault(job, name, own, told, decided):
    assert [result["error"] for result in job[name]] == ["PeerFailedError", own, "PeerFailedError"]
    assert told in job[name][0]["message"] == job[name][2]["message"]
    assert decided in job[name][FAULTY]["report"]


def test_the_manuals_sample(job):
    (sample,) = samples_in(ROOT / "docs/distributed.md")
    assert "{error}: {message}".format(**job["bug"][0]).startswith(sample.partition(" ...")[0])


def test_a_dead_rank_is_named(job):
    assert [result and result["message"] for result in job["dead"]] == [
        "rank 1 died without a word",
        None,
        "rank 1 died without a word",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("retries", [0, 3])
def test_sigterm_ends_a_rank_and_the_other_raises(retries, tmp_path):
    finished = python("tests/training/ended_job.py", retries, tmp_path / "store")
    exit_codes = finished.stdout.split()[-2:]  # On torch 2.8, gloo prints a few lines first.
    assert exit_codes == ["1", str(-signal.SIGTERM)], finished.stderr
    # Without retries there are no votes, so the error is gloo's own.
    assert ("PeerFailedError: rank 1 died without a word" in finished.stderr) == (retries > 0)


def test_the_example_recovers_on_two_ranks():
    finished = torchrun(2, "examples/distributed.py")
    assert finished.returncode == 0, finished.stderr[-5000:]
    assert "out of memory on rank 1" in finished.stderr and "succeeded" in finished.stderr
    assert finished.stderr.count("Peaks: rank 0") == 1
