import json

import pytest

from tests import failalloc
from tests.training.test_distributed import torchrun


@pytest.mark.long
def test_one_rank_resumes_by_itself_under_ddp_and_fsdp(tmp_path):
    failalloc.library()
    faults = ["forward", "backward", "update", "limit"]
    finished = torchrun(2, "-m", "tests.resume.ranks_job", tmp_path, *faults)
    assert finished.returncode == 0, finished.stderr[-5000:]
    healthy, faulty = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert list(healthy.values()) == [[True, []]] * 2 * len(faults)
    for name, (is_exact, phases) in faulty.items():
        assert is_exact and phases, name
        assert name.endswith("limit") or phases == [name.split()[1]]
