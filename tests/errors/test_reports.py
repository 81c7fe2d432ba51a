"""Whole reports, as a failed cell shows them."""

import re
import sys

import pytest
import torch

from tests.errors.failing import PRELUDE, programs, steady
from torchdebug import explain
from torchdebug.errors.trace import Tracer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def fail(notebook):
    def run(program):
        if '"fork"' in program.source and sys.platform == "win32":
            pytest.skip("a worker can see a cell's classes only after a fork")
        if "jit.script" in program.source and not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        notebook.run(PRELUDE)
        cell = notebook.attempt(program.source)
        assert type(cell.error).__name__ == program.raises, cell.text
        return cell

    return run


@pytest.mark.parametrize(
    "program", programs("shapes", "types", "stacks", "backward", "nans", "memory", "data")
)
def test_report(fail, program, snapshot):
    cell = fail(program)
    report = explain(cell.error)
    assert str(report) in cell.text
    assert steady(report) == snapshot
    assert report.module == program.module


@pytest.mark.parametrize("program", programs("backward", "nans"))
def test_traced_report(notebook, program, snapshot):
    notebook.run(PRELUDE)
    with pytest.raises(Exception) as caught, Tracer():
        notebook.attempt(program.source)
        raise notebook.shell.last_execution_result.error_in_exec
    report = explain(caught.value)
    text = "\n".join([f"module: {report.module}", *report.causes])
    assert re.sub(r"\w+Backward\d(?=, which forward made in (lstm|recall))", "ABackward", text) == snapshot


@pytest.mark.parametrize("program", programs("transformers"))
def test_a_librarys_model_is_explained_with_its_failing_line(fail, program, snapshot):
    pytest.importorskip("transformers")
    cell = fail(program)
    report = explain(cell.error)
    assert report.module == program.module
    assert report.causes[-1] == snapshot
    assert "frames in torch and transformers" in cell.text
    assert len(cell.text.splitlines()) < 35


@pytest.mark.parametrize("program", programs("mistakes"))
def test_the_cause_of_a_common_mistake(fail, program, snapshot):
    cell = fail(program)
    report = explain(cell.error)
    assert report.causes and report.causes[-1] in cell.text
    assert "\n".join(report.causes) == snapshot
    assert report.module == program.module
    assert len(cell.text) < 2000


TINY_BERT = """
from transformers import BertConfig, BertForSequenceClassification
sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
bert = BertForSequenceClassification(BertConfig(vocab_size=20, max_position_embeddings=8, **sizes))
ids = torch.ones(2, 4).long()
"""


@pytest.mark.parametrize("program", programs("libraries"))
def test_the_cause_of_a_mistake_with_another_library(notebook, fail, program, snapshot):
    pytest.importorskip("pandas" if "pandas" in program.source else "peft")
    if "bert" in program.source:
        notebook.run(PRELUDE + TINY_BERT)
    cell = fail(program)
    causes = explain(cell.error).causes
    assert causes and causes[-1] in cell.text
    assert "\n".join(causes) == snapshot
