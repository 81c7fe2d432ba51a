import collections
import dataclasses
import functools
import gc
import sys
import types

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchdebug
from torchdebug._util.sizes import MIB
from torchdebug.memory import report as report_module
from torchdebug.memory.census import Deadline
from torchdebug.memory.holders import Attribution
from torchdebug.memory.report import report_on
from torchdebug.memory.scopes import scopes_of
from torchdebug.reports.memory import Role


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(report_module, "_SECONDS", 60)


def block(mebibytes=1, device="cpu"):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


def holders(device="cpu", **variables):
    (found,) = (each for each in report_on(scopes_of(variables)).devices if each.device == device)
    return {holder.name: holder for holder in found.holders}


def sizes(**variables):
    ledger = Attribution(scopes_of(variables), Deadline())
    return {who.name: holding.sizes.total() for (who, _), holding in ledger.holdings.items()}


def trained(device="cpu"):
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 256, device=device)).sum().backward()
    optimizer.step()
    return model, optimizer


@dataclasses.dataclass(slots=True)
class Slotted:
    batch: object


class Plain:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def method(self):
        pass


def closure_over(value):
    return lambda: value


def suspended(value):
    yield value


def with_cache(key="encoder"):
    model = nn.ModuleDict({key: nn.Sequential(nn.Identity())})
    model[key][0].cache = block()
    return model


def array_of_objects():
    array = numpy.empty((2, 2), dtype=object)
    array[1, 0] = {"embedding": block()}
    return array


def with_buffer():
    model = nn.Identity()
    model.register_buffer("table", block())
    return model


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (block, "x"),
        (lambda: [block()], "x"),
        (lambda: {"train": [block()], "epoch": 3}, "x['train']"),
        (lambda: {3: block()}, "x"),
        (lambda: collections.defaultdict(list, {"it's": {"b": block()}}), """x["it's"]['b']"""),
        (lambda: collections.OrderedDict(a=collections.deque([block()])), "x['a']"),
        (lambda: Plain(state=Plain(best=block())), "x.state.best"),
        (lambda: types.SimpleNamespace(best=block()), "x.best"),
        (lambda: Slotted(block()), "x.batch"),
        (lambda: Plain(best=block()).method, "x"),
        (lambda: functools.partial(print, block()), "x.args"),
        (lambda: closure_over(block()), "x"),
        (lambda: suspended(block()), "x"),
        (lambda: [block().numpy()], "x"),
        (lambda: block().untyped_storage(), "x"),
        (lambda: type("Net", (), {"cache": block(), "__module__": "__main__"}), "x.cache"),
        (with_cache, "x.encoder.0.cache"),
        (lambda: with_cache("class"), "x.class.0.cache"),
        (lambda: with_cache("0"), "x.0.0.cache"),
        (array_of_objects, "x"),
        (with_buffer, "x.table"),
    ],
)
def test_a_holder_is_named_as_the_user_would_type_it(make, name):
    assert sizes(x=make()) == {name: MIB}


def test_a_dictionary_of_many_tensors_is_one_row():
    assert sizes(features={f"layer{number}": block() for number in range(20)}) == {"features": 20 * MIB}


def test_the_split_and_the_owners_of_a_trained_model():
    model, optimizer = trained()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    found = holders(
        optimizer=optimizer, layer=model[2], p=model[0].weight, state=model.state_dict(), model=model
    )
    assert set(found) == {"model", "optimizer"}
    assert dict(found["model"].sizes) == {Role.PARAMETERS: weights, Role.GRADIENTS: weights, Role.OTHER: 2056}
    assert dict(found["optimizer"].sizes) == {Role.OPTIMIZER_STATE: 2 * weights + 6 * 4}
    assert {"optimizer", "layer", "p"} <= set(found["model"].shared_with)


def test_a_storage_is_counted_once_and_its_sharers_are_named():
    data, log = block(8), [block()]
    found = holders(row=data[:10], data=data, log=log, trainer=Plain(log=log))
    assert {name: holder.size for name, holder in found.items()} == {"data": 8 * MIB, "log": MIB}
    assert found["data"].remarks() == "1 tensor; shared with row"
    assert found["log"].shared_with == ("trainer.log",)


def test_a_holder_does_not_share_with_its_own_parts():
    model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager")
    assert holders(model=model)["model"].remarks() == "parameters"


def test_a_small_view_is_charged_for_its_whole_storage():
    holder = holders(first=block(8)[0])["first"]
    assert holder.size == 8 * MIB
    assert ".clone()" in holder.remarks()


def test_a_scalar_loss_is_charged_for_its_graph():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    logits = model(torch.ones(1024, 256))
    loss = logits.sum()
    found = holders(logits=logits, loss=loss, model=model)
    assert dict(found["loss"].sizes) == {Role.GRAPHS: 3 * MIB, Role.OTHER: 4}
    assert found["loss"].shared_with == ("logits",)
    loss.backward()
    assert sizes(loss=loss, model=model)["loss"] == 4


def test_a_loss_is_charged_for_what_a_checkpoint_scope_keeps():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)))
    gc.collect()
    before = report_on(scopes_of({"model": model})).devices[-1]
    with torchdebug.gradient_checkpoint_scope():
        loss = model(torch.ones(1024, 256)).sum()
    after = report_on(scopes_of({"model": model, "loss": loss})).devices[-1]
    assert MIB <= after.size_of(Role.GRAPHS) < 16 * MIB
    assert after.unattributed - before.unattributed < MIB


def test_what_no_variable_reaches_is_shown_as_such():
    gc.collect()
    before = report_on(scopes_of({})).devices[-1]
    hidden, shown = block(3), block(2)
    after = report_on(scopes_of({"shown": shown, "_torchdebug_run": hidden}))
    assert after.devices[-1].unattributed == before.unattributed + 3 * MIB
    assert after.devices[-1].allocated == before.allocated + 5 * MIB
    assert "not attributed" in str(after)


def test_no_user_code_runs():
    calls = []

    def note(name):
        return lambda *args, **kwargs: calls.append(name)

    hooks = ("__getattribute__", "__repr__", "__iter__", "__len__", "__bool__", "items", "values")
    traps = {name: note(name) for name in hooks} | {"__class__": property(note("__class__"))}
    meta = type(
        "Meta", (type,), {"__hash__": note("hash"), "__eq__": note("eq"), "__getattr__": note("meta")}
    )
    proxy, mapping = meta("Proxy", (), traps)(), type("Mapping", (dict,), traps)(key=block())
    object.__setattr__(proxy, "inner", block())
    overrides = {"__torch_function__": classmethod(note("function")), "grad": property(note("grad"))}
    tensor = block().as_subclass(type("Sub", (torch.Tensor,), overrides))
    found = holders(proxy=proxy, mapping=mapping, tensor=tensor, keyed={Plain(): block()})
    assert set(found) == {"proxy.inner", "mapping['key']", "tensor", "keyed"}
    assert calls == []


def test_checkpointed_code_is_not_run_again():
    calls = []

    def segment(x):
        calls.append(x.shape)
        return x.sin().cos().sum()

    loss = torch.utils.checkpoint.checkpoint(segment, torch.ones(8, requires_grad=True), use_reentrant=False)
    holders(loss=loss)
    assert len(calls) == 1
    loss.backward()
    assert len(calls) == 2


def test_tensors_that_may_be_read_only_once_are_left_for_backward():
    class Doubled(torch.autograd.Function):
        clear_saved_tensors_on_access = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0]

    x = torch.ones(256, requires_grad=True)
    loss = Doubled.apply(x)
    assert sizes(x=x, loss=loss)["loss"] == 1024 + 4
    loss.backward()
    assert x.grad.sum() == 512


@pytest.mark.filterwarnings("ignore")
def test_tensors_of_every_kind():
    found = sizes(
        coo=torch.eye(10).to_sparse(),
        csr=torch.eye(10).to_sparse_csr(),
        meta=torch.empty(2**40, device="meta"),
        lazy=nn.LazyLinear(3),
        empty=torch.empty(0),
        expanded=torch.ones(1).expand(10**9),
        jagged=torch.nested.nested_tensor([torch.ones(3), torch.ones(4)], layout=torch.jagged),
        nested=torch.nested.nested_tensor([torch.ones(3), torch.ones(4)]),
    )
    assert found.keys() == {"coo", "csr", "expanded", "jagged", "nested"}
    assert (found["coo"], found["expanded"], found["nested"]) == (200, 4, 28)


def test_an_object_that_has_outlived_its_tensor():
    output = 2 * nn.Parameter(torch.ones(4))
    shells = [each for each in gc.get_objects() if type(each) is nn.Parameter]
    del output  # On torch 2.8 this empties the parameter, though the list refers to it.
    assert holders(shells=shells, x=block())["x"].size == MIB


def test_cycles_and_deep_nesting():
    chain = block()
    for _ in range(20_000):
        chain = Plain(next=chain)
    chain.me = chain
    ((name, size),) = sizes(chain=chain).items()
    assert name.startswith("chain.next.next") and len(name) <= 100 and size == MIB


def test_a_tensor_is_found_among_a_crowd():
    rows = [{"id": number, "tags": [number]} for number in range(20_000)]
    rows[-7]["tags"].append(block())
    assert sizes(rows=rows, after=block(2)) == {"rows": MIB, "after": 2 * MIB}


def test_a_search_that_runs_out_of_time_says_so(monkeypatch):
    assert "stopped early" not in str(report_on(scopes_of({"x": block()})))
    monkeypatch.setattr(report_module, "_SECONDS", -1)
    assert "stopped early" in str(report_on(scopes_of({"x": block()})))


@given(
    st.recursive(
        st.integers(0, 4),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    )
)
def test_any_nesting_counts_each_storage_once_under_a_name_that_evaluates(shape):
    pool, used = [torch.empty(2**number, dtype=torch.uint8) for number in range(5)], set()

    def build(part):
        if isinstance(part, int):
            used.add(part)
            return pool[part][:1]
        if isinstance(part, list):
            return list(map(build, part))
        return {key: build(value) for key, value in part.items()}

    variables = {"x": build(shape)}
    found = sizes(**variables)
    assert sum(found.values()) == sum(2**number for number in used)
    assert all(eval(name, dict(variables)) is not None for name in found)


def test_memory_report_sees_the_callers_locals_and_pins_nothing():
    def work():
        scratch = block(5)
        references = sys.getrefcount(scratch)
        report = torchdebug.memory_report()
        return report, sys.getrefcount(scratch) - references

    report, pinned = work()
    assert "scratch in work()" in str(report)
    assert pinned == 0


def test_a_name_stays_text_in_html():
    assert "<script>" not in report_on(scopes_of({"x": {"<script>": block(64)}}))._repr_html_()


@pytest.mark.cuda(simulated=True)
def test_rows_add_up_to_the_allocators_figure_on_each_device(simulator):
    torchdebug.memory_report()
    assert not torch.cuda.is_initialized()
    model, optimizer = trained("cuda:1")
    history = {"train": [block(30, "cuda:0")], "val": [torch.ones((), device="cuda:0")]}
    simulator.cudasim_set_foreign_mib(0, 512)
    counts = [torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in range(2)]
    launches = simulator.cudasim_launch_count()
    first, second, _ = report_on(
        scopes_of({"model": model, "optimizer": optimizer, "history": history})
    ).devices
    assert counts == [torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in range(2)]
    assert launches == simulator.cudasim_launch_count()
    assert [(holder.name, holder.size) for holder in first.holders] == [
        ("history['train']", 30 * MIB),
        ("history['val']", 4),
    ]
    assert (first.rounding, first.unattributed, first.other_processes) == (508, 0, 512 * MIB)
    assert {holder.name for holder in second.holders} == {"model", "optimizer"}
    named = sum(holder.size for holder in second.holders)
    assert named + second.rounding + second.unattributed == torch.cuda.memory_allocated(1)


def test_a_report_leaves_the_callers_saved_locals_alone():
    def train(rate):
        settings = locals()
        torchdebug.memory_report()
        return settings

    assert train(0.1)["rate"] == 0.1


def test_a_class_that_belongs_to_no_module_is_searched():
    namespace = {"weights": block()}
    exec("Settings = type('Settings', (), {'weights': weights}); del weights", namespace)
    [holder] = report_on(scopes_of(namespace)).devices[-1].holders
    assert holder.name.startswith("Settings") and holder.size == MIB
