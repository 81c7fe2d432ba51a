import pytest

from tests.notebook.test_train_step import STEP
from tests.training.faults import LOOPS, SETUP


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--limt 2GB", "did you mean --limit?"),
        ("--max_steps 3", "did you mean --max-steps?"),
        ("--limit lots", "'lots' is not a size: write it like 2GB"),
        ("--modules 'encoder.*'", "'encoder.*' matches no module; paths look like"),
        ("--checkpoint some", "takes all, fit or off"),
        ("--reset 0", "takes never, epoch or a number"),
        ("-n 0", "from 1 up"),
        ("-n many", "not a whole number"),
        ("-o 2x", "not a variable name"),
        ("--limit", "expected one argument"),
        ("--modules 'a", "quote is not closed"),
        ("--snapshot-dir {undefined}", "{undefined} could not be filled in"),
        ("--snapshot-dir $undefined", "$undefined could not be filled in (NameError: name 'undefined'"),
        ("-n {seen / 0}", "{seen / 0} could not be filled in (ZeroDivisionError"),
        ("-n seen", "for a variable's value write {seen}"),
        ("-n 1,5", "'1,5' is not a whole number"),
        ("-n 25e-1", "'25e-1' is not a whole number"),
        ("--limit 2 Go", "'2 Go' is not a size"),
        ("--snapshot-dir my runs", "unexpected 'runs'; a value with spaces needs quotes"),
        ("limit=2GB", "did you mean --limit?"),
        ("-o model", "would replace your Sequential"),
    ],
)
def test_bad_input_gets_one_line_before_any_code_runs(notebook, line, message):
    notebook.run(SETUP)
    cell = notebook.attempt(f"%%train_step {line}\nlog.append(1)\n{LOOPS['function']}")
    assert message in cell.text and len(cell.text.strip().splitlines()) == 1
    assert notebook["log"] == []


@pytest.mark.parametrize(
    "line",
    [
        "--limit=2GB",
        "--limit 2 GB",
        "--limit '2 gb'  # plenty",
        "--limit {size}",
        "--limit $size",
        "--limit=2 GB -n 1e0 --max-steps 1,000",
        "--limit {size}  # it's {plenty} for $few",
        "--limit {len(data) // 2} GB",
        '--limit "{dict(most=size)["most"]}"',
        "{'--limit ' + size} {''}",
        "\u2014limit 2GB\r",
    ],
)
def test_options_as_people_type_them(notebook, line):
    notebook.run(SETUP + "size = '2GB'")
    notebook.run(f"%%train_step -o report {line}\n" + STEP.replace("\n", "\r\n"))
    assert notebook["report"].limit == 2 * 10**9


def test_help_begins_with_an_example_and_groups_the_options(notebook):
    text = notebook.run("%%train_step?").text
    parts = (
        "for x, y in loader:",
        "using less memory:",
        "80%.",
        "runs out:",
        "--snapshot-dir DIR",
        "-o NAME",
    )
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "typed", ["{folder}", "$folder", '"{folder}"', "'{folder}'", "{folder.parent}/$name"]
)
def test_a_variable_is_one_value_whatever_it_holds(notebook, tmp_path, typed):
    folder = tmp_path / "Zoé's run #2 {new} $5"
    notebook.run(SETUP)
    notebook.shell.user_ns.update(folder=folder, name=folder.name)
    notebook.run(f"%%train_step --snapshot-dir {typed}\n{STEP}")
    assert [path.name for path in folder.iterdir()] == ["model.001.pt"]


@pytest.mark.parametrize("magic", ["%%train_step", "%%debug_shell"])
def test_a_cell_magic_below_a_comment_says_where_it_belongs(notebook, magic):
    assert f"{magic} must be the first line of its cell" in notebook.attempt(f"# Train\n{magic}\n1").text


def test_memory_fills_in_a_functions_locals(notebook):
    cell = notebook.run("def tidy(option):\n    %memory {option}\ntidy('--reset')")
    assert "reserved before" in cell.text
