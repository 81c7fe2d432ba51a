import os
import subprocess
import sys

import pytest
import torch

import torchdebug
from torchdebug._util.sizes import MIB

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
BEFORE_IMPORT = """
import os, sys, torchdebug
try:
    print(torchdebug.configure_allocator(sys.argv[1]))
except ValueError as error:
    print("refused:", error)
assert "torch" not in sys.modules
print(os.environ.get("PYTORCH_CUDA_ALLOC_CONF"))
"""


def in_a_new_process(script, *arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=inherited | environment, text=True).splitlines()


@pytest.mark.parametrize("variable", [VARIABLE, "PYTORCH_ALLOC_CONF"])
def test_before_import_the_environment_is_set_and_other_settings_are_kept(variable):
    others = "max_split_size_mb:128,roundup_power2_divisions:[256:1,>:4]"
    said, value = in_a_new_process(BEFORE_IMPORT, "expandable_segments:True", **{variable: others})
    assert value == f"{others},expandable_segments:True"
    assert "environment" in said and f"Kept {others}" in said


@pytest.mark.parametrize(
    "typed",
    [
        "expandable_segments = true, max_split_size_mb: 64",
        "expandable_segments:True max_split_size_mb:64",
        f"{VARIABLE}='expandable_segments:True,max_split_size_mb:64'",
    ],
)
def test_settings_are_read_as_people_type_them(typed):
    assert in_a_new_process(BEFORE_IMPORT, typed)[1] == "expandable_segments:True,max_split_size_mb:64"


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("", "write it like"),
        ("expandable_segments", "write it like"),
        ("expandible_segments:True", "did you mean expandable_segments?"),
        ("expandable_segments:yes", "True or False"),
        ("expandable_segments:True,max_split_size_mb:8", "at least 20"),
        ("garbage_collection_threshold:1.5", "between 0 and 1"),
        ("roundup_power2_divisions:[3:3]", "power of two"),
        ("backend:cudaMallocAsync,expandable_segments:True", "no effect"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(typed, reason):
    said, value = in_a_new_process(BEFORE_IMPORT, typed)
    assert said.startswith("refused:") and reason in said
    assert value == "None"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_that_nothing_would_change():
    with pytest.raises(ValueError, match="no CUDA device"):
        torchdebug.configure_allocator("expandable_segments:True")


def is_expandable():
    tensor = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    return max(torch.cuda.memory_snapshot(), key=lambda each: each["total_size"] >= tensor.nbytes)[
        "is_expandable"
    ]


@pytest.mark.cuda
def test_after_import_the_setter_is_used_and_other_settings_are_kept():
    torchdebug.configure_allocator("max_split_size_mb:128")
    assert not torch.cuda.is_initialized()
    assert not is_expandable()
    torch.cuda.empty_cache()
    change = torchdebug.configure_allocator("expandable_segments:True")
    assert "run-time setter" in str(change)
    assert is_expandable()
    assert torch.cuda.memory_stats()["max_split_size"] == 128 * MIB


@pytest.mark.cuda
def test_a_refusal_after_import_leaves_a_working_allocator_as_it_was():
    torchdebug.configure_allocator("max_split_size_mb:128")
    with pytest.raises(ValueError, match="backend cannot change after torch is imported"):
        torchdebug.configure_allocator("backend:cudaMallocAsync")
    with pytest.raises(ValueError, match="unknown allocator setting 'speed'"):
        torchdebug.configure_allocator("expandable_segments:True,speed:11")
    assert os.environ[VARIABLE] == "max_split_size_mb:128"
    assert not is_expandable()
    assert torch.cuda.memory_stats()["max_split_size"] == 128 * MIB


@pytest.mark.cuda
def test_the_backend_can_be_chosen_before_import():
    script = """
import torchdebug
torchdebug.configure_allocator("backend:cudaMallocAsync")
import torch
x = torch.ones(1024, device="cuda")
print(torch.cuda.get_allocator_backend(), torchdebug.memory_report().devices[0].holders[0].name)
"""
    assert in_a_new_process(script) == ["cudaMallocAsync x"]


@pytest.mark.cuda
def test_a_split_size_below_a_block_that_is_split_is_refused():
    torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    part = torch.empty(8 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match="has been split already"):
        torchdebug.configure_allocator("max_split_size_mb:128")
    del part
    torchdebug.configure_allocator("max_split_size_mb:128")
