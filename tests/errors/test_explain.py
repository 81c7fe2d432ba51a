"""`explain` on hostile and enormous input, and what it leaves alone."""

import gc
import pickle
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torchdebug import explain
from torchdebug.errors import diagnoses
from torchdebug.errors.module_stack import calls_in, failing_module, origin_of
from torchdebug.reports.decision import Condition, Decision
from torchdebug.reports.error import RunContext

pytestmark = pytest.mark.filterwarnings("ignore")


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


class Refuses(nn.Module):
    def forward(self, value):
        raise ValueError(len([value]))


def test_the_report_is_plain_data_and_the_error_is_unchanged():
    model, batch = nn.Sequential(nn.Linear(4, 2)), torch.ones(2, 3)
    error = error_of(model, batch)
    before = error.args, error.__traceback__, dict(vars(error))
    report = explain(error)
    assert (error.args, error.__traceback__, vars(error)) == before
    assert pickle.loads(pickle.dumps(report)) == report
    references = weakref.ref(model), weakref.ref(batch)
    del model, batch, error, before
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert report.module == "0"


def test_module_calls_have_their_live_frames():
    batch = torch.ones(2, 3)
    calls = calls_in(*origin_of(error_of(nn.Sequential(nn.ReLU(), Refuses()), batch)))
    assert [(call.title, call.path) for call in calls] == [
        ("Sequential.forward", "(root)"),
        ("Refuses.forward", "1"),
    ]
    assert calls[0].arguments["input"] is batch
    assert calls[1].frame.f_locals["value"].shape == batch.shape


def test_an_error_that_was_never_raised_or_is_its_own_cause():
    error = RuntimeError("alone")
    error.__cause__ = error
    assert str(explain(error)).endswith("RuntimeError: alone")
    assert failing_module(error) is None


def test_only_exceptions_are_taken():
    with pytest.raises(TypeError, match=r"takes an exception, such as sys\.last_value, and not NoneType"):
        explain(None)


def test_none_of_the_users_code_runs():
    calls = []

    class Spy:
        def __getattribute__(self, name):
            calls.append(name)

        def __repr__(self):
            calls.append("repr")

        def __getitem__(self, key):
            calls.append(key)

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Net(nn.Module):
        @property
        def shift(self):
            calls.append("shift")
            return torch.ones(5)

        def __repr__(self):
            calls.append("repr")

        def forward(self, x, spy, rest):
            return x + self.shift + spy.size + spy[0] + next(rest)

    rest = iter([1])
    error = error_of(Net(), torch.ones(3).as_subclass(Watched), Spy(), rest)
    calls.clear()
    report = explain(error)
    assert calls == []
    assert next(rest) == 1
    assert "(Net.forward) (root)   x: float32[3] cpu" in str(report)


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: torch.ones(2, 3, device="meta"), "float32[2, 3] meta"),
        (lambda: torch.eye(3).to_sparse(), "float32[3, 3] cpu sparse_coo"),
        (lambda: torch.eye(3).to_sparse_csr(), "float32[3, 3] cpu sparse_csr"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "float32[2, *] cpu nested"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged), "nested"),
        (lambda: torch.ones(1).expand(10**6, 10**6), "float32[1000000, 1000000] cpu"),
        (lambda: torch.ones(0, dtype=torch.long), "int64[0] cpu"),
        (lambda: nn.UninitializedParameter(), "float32["),
    ],
)
def test_unusual_tensors_are_described(make, shown):
    report = explain(error_of(Refuses(), make()))
    assert shown in str(report).partition("Module call stack:")[2]
    assert report.causes == ()


def test_a_broken_str_and_control_characters_stay_text():
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

    assert "Broken: <exception str() failed>" in str(explain(Broken()))
    model = nn.Sequential()
    model.add_module("<b>\x1b[2J", Refuses())
    report = explain(error_of(model, 1))
    assert "\x1b" not in str(report)
    assert "<b>" not in report._repr_html_()


def test_a_model_of_ten_thousand_modules():
    model = nn.Sequential(*(nn.Identity() for _ in range(10_000)), nn.Linear(3, 2))
    assert explain(error_of(model, torch.ones(4))).module == "10000"


def test_a_deep_stack_gives_a_short_report():
    model = Refuses()
    for _ in range(1000):
        model = nn.Sequential(model)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        error = error_of(model, torch.ones(1))
    finally:
        sys.setrecursionlimit(limit)
    report = explain(error)
    assert report.module == ".".join("0" * 1000)
    assert len(str(report).splitlines()) < 40
    assert len(str(report)) < 4000


@given(st.lists(st.tuples(st.sampled_from(["sequence", "list", "dict"]), st.integers(0, 3)), max_size=5))
def test_the_path_is_the_one_that_torch_gives(levels):
    class Walks(nn.Module):
        def __init__(self, parts):
            super().__init__()
            self.parts = parts

        def forward(self, x):
            for part in self.parts.children():
                x = part(x)
            return x

    model = broken = Refuses()
    for kind, position in levels:
        parts = [*(nn.Identity() for _ in range(position)), model, nn.Identity()]
        if kind == "sequence":
            model = nn.Sequential(*parts)
        else:
            named = {f"part{index}": part for index, part in enumerate(parts)}
            model = Walks(nn.ModuleList(parts) if kind == "list" else nn.ModuleDict(named))
    expected = next(path for path, module in model.named_modules() if module is broken)
    assert failing_module(error_of(model, 0)) == (expected or "(root)")


def test_an_error_at_run_time_in_compiled_code():
    model = torch.compile(nn.Sequential(nn.Identity(), nn.Embedding(3, 2)), backend="eager")
    report = explain(error_of(model, torch.tensor([7])))
    assert report.module == "_orig_mod.1"
    assert "has 3 rows, for indices 0 to 2, but got index 7" in report.causes[0]


def test_a_model_inside_a_compiled_function():
    model = nn.Sequential(nn.ReLU(), nn.Linear(3, 2))
    step = torch.compile(lambda net, x: net(x).sum(), backend="eager")
    report = explain(error_of(lambda: step(model, torch.ones(2, 4))))
    assert report.causes == ("model.1 is Linear(in_features=3, out_features=2) but got 4 features.",)


def test_a_failing_diagnosis_costs_one_line_and_does_not_silence_the_others(monkeypatch):
    monkeypatch.setattr(diagnoses, "_DIAGNOSES", (lambda failure: [][0], *diagnoses._DIAGNOSES))
    report = explain(error_of(nn.Sequential(Refuses()), 1))
    assert report.module == "0"
    assert report.causes == (
        "torchdebug could not explain this error fully (IndexError: list index out of range).",
    )
    [cause] = explain(error_of(nn.Linear(3, 2), torch.ones(1, 4))).causes
    assert "but got 4 features" in cause


def test_a_runs_notes_and_decisions_come_last():
    error = error_of(lambda: torch.empty(1 << 50, dtype=torch.uint8))
    assert str(explain(error)).endswith("It is not retried, because the code is not in a TrainingRun.")
    decision = Decision(3, "forward", None, 1 << 50, 0, 1 << 30, (Condition(False, "it can fit"),), "give up")
    RunContext(3, "forward", (decision,), ("A note.",)).attach(error)
    text = str(explain(error))
    assert text.endswith(f"A note.\n{decision}")
    assert "not retried" not in text


def test_explaining_in_a_handler_leaves_the_failed_tensors_free():
    references = []

    def step():
        hidden = torch.ones(3)
        references.append(weakref.ref(hidden))
        return nn.Linear(7, 1)(hidden)

    try:
        step()
    except RuntimeError as error:
        assert "got 3 features" in str(explain(error))
    assert references[0]() is None
