import subprocess
import sys
from collections import UserDict, defaultdict, namedtuple
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, NotRequired, Optional, Protocol, TypedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchdebug import Namespace

X, MODEL = torch.zeros(4, 512), nn.Linear(512, 2)
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=0.1)


@dataclass(slots=True)
class State:
    x: Tensor
    model: nn.Module
    optimizer: torch.optim.Optimizer
    later: int = field(init=False)


class HasForward(Protocol):
    def forward(self): ...


def frame_of(x, model, optimizer):
    return sys._getframe()


def row(source, name):
    return next(line for line in str(Namespace(source)).splitlines() if line.split()[:1] == [name])


@pytest.mark.parametrize(
    "make",
    [
        dict,
        lambda **names: MappingProxyType(names),
        State,
        namedtuple("Triple", "x model optimizer"),
        frame_of,
    ],
)
def test_every_kind_of_source_is_seen_by_type(make):
    namespace = Namespace(make(x=X, model=MODEL, optimizer=OPTIMIZER))
    assert list(namespace.tensors) == ["x"]
    assert namespace.modules == namespace.of_type(nn.Linear) == {"model": MODEL}
    assert namespace.optimizers == {"optimizer": OPTIMIZER}
    assert namespace.require("x", Tensor) is X


def test_the_view_is_live_and_never_changes_its_source():
    source = defaultdict(list)
    namespace = Namespace(source)
    with pytest.raises(KeyError):
        namespace.require("x", Tensor)
    assert not source
    source["x"] = X
    assert "x" in namespace.tensors


def test_bad_arguments_name_the_way_out():
    with pytest.raises(TypeError, match=r"not Linear.*vars\(\)"):
        Namespace(MODEL)
    with pytest.raises(TypeError, match="a schema is a TypedDict"):
        Namespace({}).check(["x"])
    with pytest.raises(TypeError, match="expected a type"):
        Namespace({"x": X}).require("x", "Tensor")


def test_require_names_what_it_found():
    namespace = Namespace({"logits": X})
    with pytest.raises(TypeError, match=r"logits should be Module, but is Tensor float32\[4, 512\] cpu"):
        namespace.require("logits", nn.Module)
    with pytest.raises(KeyError, match="did you mean logits"):
        namespace.require("logit", Tensor)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (float, 1, "1"),
        (Optional[Tensor], None, 3),  # noqa: UP045
        (Tensor | int, 3, 3.0),
        ((Tensor, int), X, None),
        (list[Tensor], [X, X], [X, 1]),
        (Sequence[int], (1, 2), (1, "2")),
        (dict[str, list[Tensor]], {"a": [X]}, {"a": [1]}),
        (dict[str, Any], {"a": 1}, {1: 1}),
        (tuple[Tensor, int], (X, 1), (X, 1, 2)),
        (tuple[int, ...], (1, 2, 3), (1, X)),
        (Literal["mean", "sum"], "sum", X),
        (Annotated[int, "steps"], 1, X),
        (TypedDict("Batch", {"x": Tensor}), {"x": X}, {"y": X}),
        (torch.LongTensor, X.long(), X),
        (torch.FloatTensor, X.bfloat16(), X.long()),
        (HasForward, MODEL, X),
        (Float[Tensor, "batch 512"], X, X.long()),
        (Float[Tensor, "batch 512"] | None, X, X.T),
    ],
)
def test_annotations(kind, good, bad):
    namespace = Namespace({"good": good, "bad": bad})
    assert list(namespace.of_type(kind)) == ["good"]
    with pytest.raises(TypeError, match="bad should be"):
        namespace.require("bad", kind)


class Wanted(TypedDict):
    x: "nn.Module"
    steps: int
    losses: list[float]
    mask: "NotRequired[Tensor]"


@dataclass
class WantedFields:
    x: nn.Module
    steps: int
    losses: list[float]
    mask: Tensor | None = None


@pytest.mark.parametrize(
    "schema", [Wanted, WantedFields, {"x": nn.Module, "steps": int, "losses": list[float]}]
)
def test_check_reports_every_mismatch_at_once(schema):
    Namespace({"x": MODEL, "steps": 1, "losses": [], "extra": X}).check(schema)
    with pytest.raises(TypeError) as caught:
        Namespace({"x": X, "losses": [0.5, X]}).check(schema)
    assert str(caught.value).splitlines() == [
        "the schema is not met by 3 variables:",
        "  x should be Module, but is Tensor float32[4, 512] cpu",
        "  steps should be int, but is missing; found x and losses",
        "  losses should be list[float], but is list of 2 items, with float32[4, 512] cpu at [1]",
    ]


def test_named_sizes_agree_across_a_schema():
    schema = {"x": Float[Tensor, "batch features"], "y": Int[Tensor, " batch"]}
    Namespace({"x": X, "y": torch.arange(4)}).check(schema)
    with pytest.raises(TypeError, match=r"y should be Int\[.*batch.*int64\[5\] cpu; an earlier variable"):
        Namespace({"x": X, "y": torch.arange(5)}).check(schema)


def test_the_table_describes_each_kind():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1).requires_grad_(False)).eval()
    weight = torch.ones(2, requires_grad=True)
    (weight / 0).sum().backward()
    source = {
        "bad": torch.tensor([1.0, 2.0, float("nan"), float("inf")]),
        "weight": weight,
        "doubled": weight * 2,
        "model": model,
        "adam": torch.optim.Adam(model.parameters(), lr=3e-4),
        "loader": DataLoader(TensorDataset(X), batch_size=2),
        "batch": UserDict(ids=X, rest=[1, (X / 0,)]),
        "name": "run",
        "_torchdebug_unit": X,
        "torch": torch,
    }
    expected = {
        "bad": "float32[4] cpu 16 B 1 to 2, 1 NaN, 1 inf",
        "weight": "float32[2] cpu 8 B grad has NaN or inf 1",
        "doubled": "float32[2] cpu 8 B MulBackward0 2",
        "model": "Sequential 13 (4 frozen) float32 cpu eval",
        "adam": "Adam 0.0003 13 0 B",
        "loader": "DataLoader TensorDataset of 4 samples 2 0",
        "name": "'run'",
    }
    rows = {
        line.split()[0]: " ".join(line.split()[1:]) for line in str(Namespace(source)).split("\n") if line
    }
    assert {name: rows[name] for name in expected} == expected
    assert "16.0 KiB ['rest'][1][0] float32[4, 512] cpu (2,048 NaN)" in rows["batch"]
    assert "_torchdebug_unit" not in rows


def test_listing_runs_nothing_of_the_users():
    calls = []

    def trap(*args):
        calls.append(args)
        raise RuntimeError

    traps = dict.fromkeys(["__repr__", "__str__", "__len__", "__iter__", "__getattr__", "__bool__"], trap)
    meta = type("Meta", (type,), {"__repr__": trap, "__name__": property(trap)})

    @dataclass
    class Fields:
        x: int

    fields = Fields(1)
    Fields.x = property(trap)
    numbers = iter(range(3))
    cycle = [X]
    cycle.append(cycle)
    stream = type("Stream", (IterableDataset,), {"__iter__": trap, "__len__": trap})()
    source = {
        "proxy": meta("Proxy", (), {**traps, "__class__": property(trap)})(),
        "listed": type("Listed", (list,), traps)([X]),
        "mapped": type("Mapped", (dict,), {**traps, "items": trap})(x=X),
        "number": type("Number", (int,), traps)(3),
        "module": type("Net", (nn.Module,), {"__repr__": trap, "extra_repr": trap, "parameters": trap})(),
        "tensor": X.as_subclass(type("Sub", (Tensor,), {"__torch_function__": classmethod(trap)})),
        "unbuilt": nn.Linear.__new__(nn.Linear),
        "lazy": nn.LazyLinear(3),
        "loader": DataLoader(stream),
        "fields": fields,
        "numbers": numbers,
        "cycle": cycle,
        "huge": 10**10_000,
        "vast": torch.zeros(1).expand(2**20, 2**20),
        "meta": torch.empty(3, device="meta"),
        "sparse": X.to_sparse(),
    }
    namespace = Namespace(source)
    text = str(namespace) + namespace._repr_html_()
    assert [name for name in source if f"  {name} " not in text] == []
    assert "numbers" in Namespace({"numbers": numbers}).of_type(Iterable[int])
    assert (calls, list(numbers)) == ([], [0, 1, 2])


def test_names_and_values_stay_text():
    namespace = Namespace({"<script>": "<b>", "\x1b[2J": X, 7: X})
    assert "<script>" not in namespace._repr_html_() and "<b>" not in namespace._repr_html_()
    assert "\x1b" not in str(namespace)


def test_a_long_table_is_cut_but_keeps_a_nan():
    source = {f"t{index}": torch.zeros(1) for index in range(300)} | {"last": torch.tensor(float("nan"))}
    text = str(Namespace(source))
    assert "1 NaN" in row(source, "last")
    assert "and 230 more" in text and len(text.splitlines()) < 60


def test_an_argument_that_contradicts_its_annotation_is_flagged():
    matrix = Float[Tensor, "rows columns"]

    def step(x: matrix, y: "Tensor", z: matrix, n: "Missing", mask: Tensor = None):  # noqa: F821
        z = z.flatten()
        return str(Namespace(sys._getframe()))

    assert "contradicts" not in step(X, X, X, 1)
    flagged = [line for line in step(X[0], [1], X, 1).splitlines() if "contradicts" in line]
    assert [line.split(": ")[1].split()[0] for line in flagged] == ["x", "y"]


def test_ipythons_own_names_are_left_out(notebook):
    notebook.run("import torch, torchdebug\nx = torch.ones(1)\nx * 2")
    assert list(notebook.run("torchdebug.Namespace(globals()).tensors").value) == ["x"]
    assert "float32[1] cpu" in notebook.run("torchdebug.Namespace(globals())").text


LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.just(X[0, :2])


@settings(max_examples=30)
@given(
    st.dictionaries(
        st.text() | st.integers(),
        st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6),
        max_size=5,
    )
)
def test_any_data_can_be_listed(source):
    namespace = Namespace(source)
    assert str(namespace).encode() and namespace._repr_html_().encode()
    assert set(namespace.tensors) == {name for name, value in source.items() if isinstance(value, Tensor)}


def test_mypy_knows_what_require_returns(tmp_path):
    pytest.importorskip("mypy")
    program = "import torchdebug\nreveal_type(torchdebug.Namespace({}).require('n', int))"
    # Reading torch's own types would take a minute, and has no bearing on the answer.
    skipped = "torch.*,numpy.*,IPython.*,matplotlib.*,rich.*,jinja2.*,traitlets.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nfollow_imports = silent\n[mypy-{skipped}]\nfollow_imports = skip"
    )
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path]
    command = [sys.executable, "-m", "mypy", *options, "-c", program]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout
    assert 'Revealed type is "int"' in output.replace("builtins.", "")


def test_a_compiled_module_has_the_mode_of_the_one_inside():
    compiled = torch.compile(torch.nn.Linear(2, 2), backend="eager")
    assert str(Namespace({"model": compiled})).endswith("train")
    assert str(Namespace({"model": compiled.eval()})).endswith("eval")


def test_listing_a_frame_from_a_debugger_leaves_its_variables_bound():
    def step(x):
        return x

    def debugger(frame, event, argument):
        if event == "line":
            assert list(Namespace(frame).tensors) == ["x"]
        return debugger

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        result = step(X)
    finally:
        sys.settrace(previous)
    assert result is X
