"""Cross-entropy by chunks gives torch's bits, in less memory, however it is called."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from torchdebug import TrainingRun
from torchdebug._torch_private.graph import walk
from torchdebug.logits.patches import LogitsPatches
from torchdebug.logits.upcast import LazyFloat

V = 2051


def flat(logits, y, **options):
    return cross_entropy(logits.view(-1, V), y.view(-1), **options)


def shifted(logits, y):
    return flat(logits[..., :-1, :].contiguous(), y[:, 1:].contiguous())


def z_loss(logits, y):
    return flat(logits, y) + 0.1 * logits.logsumexp(-1).square().mean()


def z_loss_first(logits, y):
    return 0.1 * logits.logsumexp(-1).square().mean() + flat(logits, y)


def written_afterwards(logits, y):
    upcast = logits.float()
    loss = flat(upcast, y)
    logits.detach()[1].mul_(3)
    return loss + upcast.detach().mean()


def hooked(logits, y):
    loss = flat(logits := logits.float(), y)
    logits.register_hook(lambda gradient: gradient / 3)
    return loss


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -0.3, None


def through(function):
    return lambda logits, y: flat(Reversed.apply(logits.float(), function), y)


def reversed_beside(logits, y):
    return flat(upcast := logits.float(), y) + flat(Reversed.apply(upcast, torch.detach), y.flip(0))


def module_hooked(logits, y):
    module = nn.Identity()
    module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] / 3,))
    return flat(module(logits.float()), y)


def node_hooked(logits, y):
    loss = flat(logits := logits.float(), y)
    logits.grad_fn.register_prehook(lambda gradients: (gradients[0] / 3,))
    return loss


def with_accuracy(logits, y):
    loss = flat(upcast := logits.float(), y)
    with torch.no_grad():
        right = upcast[:, :-1].argmax(-1).sum()
    return loss + (right + upcast.argmax(-1).sum() + upcast.detach().argmax(-1).sum()) / 1e6


CHUNKED = {
    "mean": flat,
    "float": lambda logits, y: flat(logits.float(), y),
    "sum": lambda logits, y: flat(logits.float(), y, reduction="sum") / 77,
    "none": lambda logits, y: (flat(logits.float(), y, reduction="none") * y.view(-1)).mean(),
    "module": lambda logits, y: nn.CrossEntropyLoss(ignore_index=5)(logits.flatten(0, 1), y.view(-1).abs()),
    "shifted": shifted,
    "shifted float": lambda logits, y: shifted(logits.float(), y),
    "reshaped": lambda logits, y: cross_entropy(logits.float()[:, :-1].reshape(-1, V), y[:, 1:].flatten()),
    "z-loss": z_loss,
    "float z-loss": lambda logits, y: z_loss(logits.float(), y),
    "z-loss first": lambda logits, y: z_loss_first(logits.float(), y),
    "z-loss on 16 bits": lambda logits, y: logits.logsumexp(-1).mean() + flat(logits.float(), y),
    "two losses": lambda logits, y: flat(upcast := logits.float(), y) + flat(upcast, y.flip(0)) / 3,
    "in place": lambda logits, y: flat(logits.float().div_(3), y),
    "written afterwards": written_afterwards,
    "hook": hooked,
    "module hook": module_hooked,
    "node hook": node_hooked,
    "function of a view": through(lambda x: x.view_as(x)),
    "function of a clone": through(torch.clone),
    "function of itself": through(lambda x: x),
    "function beside": reversed_beside,
    "accuracy": with_accuracy,
}
LEFT_TO_TORCH = {
    "smoothing": lambda logits, y: flat(logits.float(), y, label_smoothing=0.1),
    "weights": lambda logits, y: flat(logits.float(), y, weight=torch.linspace(1, 2, V)),
    "transposed": lambda logits, y: cross_entropy(logits.float().transpose(1, 2), y),
    "checkpoint": lambda logits, y: checkpoint(flat, logits, y, use_reentrant=False),
}


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.head, self.loss = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, V), loss

    def forward(self, x, y=None):
        logits = self.head(self.body(x))
        return logits if y is None else self.loss(logits, y)


def train(loss, precision, is_inside, steps=1, rows=130, **options):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, x, y = Model(loss).to(dtype), torch.randn(4, rows, 8, dtype=dtype), torch.randint(V, (4, rows))
    y[0, :40] = -100
    with TrainingRun(model, reset="never", **options) if options else nullcontext() as run:
        for _ in range(steps):
            model.zero_grad()
            with torch.autocast("cpu", enabled=precision == "autocast"):
                value = model(x, y) if is_inside else loss(model(x), y)
            value.backward()
    return [value.detach(), *(each.grad for each in model.parameters())], run and run.report, value


def is_chunked(loss):
    return any("CrossEntropy" in type(node).__name__ for node in walk([loss.grad_fn]))


@pytest.mark.parametrize("form", CHUNKED | LEFT_TO_TORCH)
@pytest.mark.parametrize(
    ("precision", "is_inside"),
    [
        ("bfloat16", True),
        pytest.param("float32", True, marks=pytest.mark.long),
        pytest.param("autocast", False, marks=pytest.mark.long),
    ],
)
def test_the_bits_are_torchs(form, precision, is_inside):
    case = (CHUNKED | LEFT_TO_TORCH)[form], precision, is_inside
    ours, _, loss = train(*case, checkpoint="all")
    assert all(map(torch.equal, ours, train(*case)[0]))
    assert is_chunked(loss) == (form in CHUNKED)


def evaluate(loss, precision, mode, **options):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, x, y = Model(loss).to(dtype), torch.randn(4, 512, 8, dtype=dtype), torch.randint(V, (4, 512))
    y[0, :40] = -100
    with TrainingRun(model, reset="never", **options) as run:
        model(x[:, :2], y[:, -2:].contiguous()).backward()
        with mode(), torch.autocast("cpu", enabled=precision == "autocast"):
            value = model.eval()(x, y)
    return value, run.report


@pytest.mark.parametrize("form", ["mean", "sum", "none", "module", "shifted float", "smoothing"])
@pytest.mark.parametrize(
    ("precision", "mode"),
    [
        ("bfloat16", torch.inference_mode),
        pytest.param("float32", torch.no_grad, marks=pytest.mark.long),
        pytest.param("autocast", torch.no_grad, marks=pytest.mark.long),
    ],
)
def test_an_evaluations_loss_has_torchs_bits(form, precision, mode):
    case = (CHUNKED | LEFT_TO_TORCH)[form], precision, mode
    assert torch.equal(evaluate(*case)[0], evaluate(*case, checkpoint="off")[0])


def test_an_evaluation_holds_its_logits_once():
    ours, plain = (evaluate(flat, "float32", torch.no_grad, checkpoint=mode)[1] for mode in ("all", "off"))
    size = 4 * 512 * V * 4
    assert plain.peak - ours.peak > 0.8 * size and abs(ours.plain_peak - plain.peak) < 0.2 * size


@pytest.mark.parametrize(("form", "copies"), [("float", 1.7), ("shifted float", 2.7), ("accuracy", 1.7)])
@pytest.mark.parametrize("is_inside", [True, False])
def test_the_peak_is_about_the_logits_in_16_bits(form, copies, is_inside):
    report = train(CHUNKED[form], "bfloat16", is_inside, rows=512, checkpoint="all")[1]
    assert report.peak - report.history[0].allocated < copies * 4 * 512 * V * 2


@pytest.mark.parametrize(("room", "chunks"), [(12, False), (3, True)])
def test_fit_chunks_only_when_it_must_and_before_it_recomputes(room, chunks):
    case = CHUNKED["float"], "bfloat16", True, 3, 512
    limit = train(*case, checkpoint="all")[1].history[0].allocated + room * 4 * 512 * V * 2
    _, report, loss = train(*case, checkpoint="fit", limit=limit)
    assert is_chunked(loss) == chunks and (report.steps, report.spared, report.decisions) == (3, 0, ())


def test_the_conversion_counts_toward_the_peak_and_the_limit():
    def convert(**options):
        low, y = logits_and_targets()
        with TrainingRun(reset="never", retries=0, **options) as run:
            cross_entropy(lazy := low.float(), y).backward(retain_graph=True)
            copies = [lazy.clone() for _ in range(8)]
            for each in copies:
                each.sum()
        return run.report.peak

    peak = convert(limit="64GiB")
    assert peak > 8 * 520 * V * 4
    with pytest.raises(torch.OutOfMemoryError):
        convert(limit=peak - 4 * 520 * V * 4)


@pytest.fixture
def notes():
    with LogitsPatches(lambda: True, None, (said := []).append).installed():
        yield said


def logits_and_targets():
    torch.manual_seed(0)
    return torch.randn(520, V, dtype=torch.bfloat16, requires_grad=True) * 1, torch.randint(V, (520,))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(tensor):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save({"logits": tensor}))["logits"]


def written_through_a_view(tensor):
    view = tensor[1:]
    tensor.add_(1)
    view[0].zero_()
    return tensor


USES = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "forced numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "list": lambda x: torch.tensor(x[3:5].tolist()),
    "print": lambda x: torch.tensor(list(repr(x).partition("grad_fn")[0].encode())),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "copy": lambda x: copy.deepcopy(x.data),
    "shallow copy": copy.copy,
    "format": lambda x: torch.tensor(list(f"{x.detach()}".encode())),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "pointer": lambda x: torch.tensor(x[1:].data_ptr() - x.untyped_storage().data_ptr()),
    "shared": lambda x: x.share_memory_() + x.is_shared(),
    "safetensors": through_safetensors,
    "written when detached": lambda x: (x.detach().mul_(2), x)[1],
    "cat": lambda x: torch.cat([x, x[:, :]]),
    "bits": lambda x: x.view(torch.int32),
    "reshaped in place": lambda x: x.unsqueeze_(0).transpose_(1, 2) + 0,
    "views": written_through_a_view,
    "a clone is apart": lambda x: (x.clone().zero_(), x)[1],
}


@pytest.mark.parametrize("use", USES)
def test_a_lazy_float_behaves_as_the_tensor(notes, use):
    low, _ = logits_and_targets()
    assert type(lazy := low.float()) is LazyFloat
    assert torch.equal(USES[use](lazy), USES[use](low.to(torch.float32)))


def test_logits_in_a_variable_survive_backward_and_have_torchs_gradient(notes):
    low, y = logits_and_targets()
    plain, lazy = low.to(torch.float32), low.float()
    expected = torch.autograd.grad(F.nll_loss(plain.log_softmax(1), y), plain)[0]
    loss = cross_entropy(lazy, y)
    assert torch.equal(torch.autograd.grad(loss, lazy, retain_graph=True)[0], expected)
    del low
    loss.backward()
    assert torch.equal(lazy, plain)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_detached_leaf_has_torchs_gradient(notes):
    low, y = logits_and_targets()
    leaves = [each.detach().requires_grad_() for each in (low.float(), low.to(torch.float32))]
    for leaf in leaves:
        cross_entropy(leaf, y).backward()
    assert torch.equal(leaves[0].grad, leaves[1].grad)


def test_a_use_of_the_gradient_that_could_not_be_counted_is_reported(notes):
    low, y = logits_and_targets()
    lazy = low.float()
    (cross_entropy(lazy, y) + Reversed.apply(lazy, lambda x: torch.zeros(x.shape)).sum()).backward()
    assert "rounded to 16 bits" in notes[0]
    assert type(low.float()) is torch.Tensor


def test_a_raw_pointer_is_never_null(notes):
    low, _ = logits_and_targets()
    try:
        capsule = torch.utils.dlpack.to_dlpack(low.float())
    except RuntimeError as error:
        assert "data pointer" in str(error)
    else:  # Torch 2.8 exports a view, which converts it.
        assert torch.equal(torch.from_dlpack(capsule), low.to(torch.float32))


@pytest.mark.parametrize("options", [{}, {"trace": True}, {"check_finite": True}, {"limit": "64GiB"}])
def test_a_run_does_not_convert_logits_that_it_finds(options):
    class Upcasting(Model):
        def forward(self, x):
            self.last = super().forward(x).float()
            return self.last

    model, x, y = Upcasting(None).bfloat16(), torch.randn(520, 8).bfloat16(), torch.randint(V, (520,))
    optimizer, kept = torch.optim.SGD(model.parameters()), []
    with TrainingRun(model, optimizer, reset="never", **options):
        for _ in range(3):
            kept.append(logits := model(x))
            cross_entropy(logits, y).backward()
            optimizer.step()
    assert not any(each.is_converted or each.uses.has_others for each in kept)


def test_a_compiled_function_is_given_a_plain_tensor_from_its_first_call(notes):
    low, y = logits_and_targets()
    compiled = torch.compile(lambda x, y: cross_entropy(x * 2, y), backend="aot_eager", fullgraph=True)
    assert "Compiled" in compiled(low.float(), y).grad_fn.name()


@pytest.mark.parametrize("route", ["argument", "dictionary", "closure", "attribute"])
def test_logits_that_reach_compiled_code_become_a_plain_tensor(notes, route):
    low, y = logits_and_targets()
    [expected] = torch.autograd.grad(cross_entropy(low.to(torch.float32) * 2, y), low)
    logits, holder = low.float().view(-1, V), nn.Identity()
    holder.logits = logits
    function, argument = {
        "argument": (lambda x: cross_entropy(x * 2, y), logits),
        "dictionary": (lambda x: cross_entropy(x["logits"] * 2, y), {"logits": logits}),
        "closure": (lambda _: cross_entropy(logits * 2, y), None),
        "attribute": (lambda x: cross_entropy(x.logits * 2, y), holder),
    }[route]
    assert type(logits) is LazyFloat
    loss = torch.compile(function, backend="aot_eager", fullgraph=True)(argument)
    assert type(logits) is torch.Tensor and torch.equal(torch.autograd.grad(loss, low)[0], expected)
    assert "the float32 copy had to be made" in notes[0]


def test_a_write_by_compiled_code_reaches_an_earlier_view(notes):
    low, y = logits_and_targets()
    halve, gradients = torch.compile(lambda x: x.div_(2), backend="aot_eager"), []
    for upcast in (lambda x: x.to(torch.float32), torch.Tensor.float, torch.Tensor.float):
        logits = upcast(low)
        rows = logits[8:]
        halve(logits)
        gradients += torch.autograd.grad(cross_entropy(rows, y[8:]), low)
    assert torch.equal(gradients[0], gradients[1]) and torch.equal(gradients[0], gradients[2])


def test_logits_that_retain_their_gradient_can_be_given_to_compiled_code(notes):
    low, y = logits_and_targets()
    logits = low.float()
    logits.retain_grad()
    torch.compile(lambda x: cross_entropy(x * 2, y), backend="aot_eager", fullgraph=True)(logits).backward()
    assert logits.grad.dtype is torch.float32


def test_compiled_code_that_never_sees_the_logits_costs_nothing(notes):
    low, y = logits_and_targets()
    penalty, weight = torch.compile(lambda x: x.square().sum(), backend="eager"), torch.ones(2)
    logits = low.float()
    (penalty(weight) + cross_entropy(logits, y) + penalty(weight)).backward()
    assert not logits.is_converted and not notes


def test_a_write_that_was_not_seen_is_refused(notes):
    low, y = logits_and_targets()
    loss = cross_entropy(low, y)
    torch.autograd.graph.increment_version(low)
    with pytest.raises(RuntimeError, match="logits were modified in place"):
        loss.backward()


def test_double_backward_works_and_later_losses_are_torchs(notes):
    x, y = torch.randn(520, V, requires_grad=True), torch.randint(V, (520,))
    results = []
    for expected in (True, False):
        loss = cross_entropy(x * 2, y, reduction="sum")
        assert is_chunked(loss) == expected
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append(torch.autograd.grad(loss + slope.square().sum(), x)[0])
    torch.testing.assert_close(*results)
    assert "differentiated twice" in notes[0]


def test_a_width_that_no_loss_reads_is_converted_at_once(notes):
    low, _ = logits_and_targets()
    low.float().square()
    assert type(low.float()) is torch.Tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_and_compiled_losses_are_left_alone(notes):
    low, y = logits_and_targets()
    expected = cross_entropy(low.float(), y)
    compiled = torch.compile(lambda x, y: cross_entropy(x.float(), y), backend="eager", fullgraph=True)
    assert torch.equal(compiled(low, y), expected)
    if hasattr(torch.jit, "script"):  # Newer versions of torch have no TorchScript.
        assert torch.equal(torch.jit.script(nn.CrossEntropyLoss())(low.float(), y), expected)
    assert torch.equal(torch.compile(lambda x: x * 2, backend="aot_eager")(low.float()), low * 2.0)
