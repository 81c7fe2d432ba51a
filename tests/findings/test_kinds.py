import textwrap

import pytest

from tests.findings import language_models, programs
from tests.findings.programs import SETUP
from torchdebug.training.observers.findings.runner import KINDS

FAULTY = programs.FAULTY | language_models.FAULTY
HEALTHY = programs.HEALTHY | language_models.HEALTHY
MAGIC = "%%train_step -o report --reset never"
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def places(anywhere, in_a_cell):
    in_cells = [(name, "cell") for name in (*anywhere, *in_a_cell)]
    in_functions = [pytest.param(name, "function", marks=pytest.mark.long) for name in anywhere]
    return in_cells + in_functions


def run(notebook, setup, loop, place):
    notebook.run(f"{SETUP}{setup}")
    if place == "function":
        notebook.run(f"def train(model, opt):\n{textwrap.indent(loop, '    ')}")
    cell = notebook.run(f"{MAGIC}\n{loop if place == 'cell' else 'train(model, opt)'}")
    assert "was dropped" not in cell.text
    return notebook["report"].findings, cell.text


@pytest.mark.parametrize(("name", "place"), places(programs.FAULTY, language_models.FAULTY))
def test_a_fault_is_found_and_shown_once(notebook, name, place):
    setup, loop, words = FAULTY[name]
    findings, text = run(notebook, setup, loop, place)
    assert [finding.kind for finding in findings] == name.split()[:1]
    assert words in str(findings[0])
    assert text.count("Finding, step") == 1


@pytest.mark.parametrize(("name", "place"), places(programs.HEALTHY, language_models.HEALTHY))
def test_a_healthy_twin_draws_no_finding(notebook, name, place):
    assert run(notebook, *HEALTHY[name], place)[0] == ()


def test_every_kind_has_a_faulty_program():
    assert {name.split()[0] for name in FAULTY} == {check.kind for check in KINDS}
