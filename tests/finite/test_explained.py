"""What `--check-finite` says of the first NaN, in a plain loop."""

import pytest
import torch

SETUP = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
torch.manual_seed(0)

class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, x):
        inside = self.function(x)
        return inside

def net(*middle, first=()):
    return nn.Sequential(*first, nn.Linear(6, 8), *middle, nn.Dropout(0.1), nn.Linear(8, 3))

X, Y = torch.rand(64, 6) + 1, torch.rand(64, 3)
dataset = TensorDataset(X, Y)
options = dict(batch_size=4, shuffle=True)
model = net()
optimizer_of = lambda model: torch.optim.SGD(model.parameters(), lr=1e-3)
loss_of = lambda x, y: F.mse_loss(model(x), y)
accumulation = 1
"""
LOOP = """
opt = optimizer_of(model)
for number, (x, y) in enumerate(DataLoader(dataset, **options), 1):
    loss = loss_of(x, y)
    loss.backward()
    if number % accumulation == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
"""
OVERFLOWS = """
X[37] = 3000
model = net(Apply(lambda x: x * x))
def loss_of(x, y):
    with torch.autocast("cpu", torch.float16):
        return F.mse_loss(model(x), y)
"""
SAMPLE = "(sample 37 of the dataset)"


def stop(notebook, changes, loop=LOOP, options=""):
    """Return what the report says after the error's name."""
    notebook.run(SETUP + changes)
    cell = notebook.attempt(f"%%train_step --check-finite {options}\n{loop}")
    assert isinstance(cell.error, FloatingPointError), cell.text
    return cell.text.rpartition("FloatingPointError: ")[2]


def explained(notebook, changes, loop=LOOP, options=""):
    text = stop(notebook, changes, loop, options)
    assert "%replay" not in text and "--trace" not in text and "could not" not in text, text
    return text


@pytest.mark.parametrize(
    "changes",
    [
        "",
        "accumulation = 16",
        "options |= dict(num_workers=1); accumulation = 4",
        "options |= dict(collate_fn=lambda samples: tuple(map(torch.stack, zip(*samples))))",
    ],
)
def test_an_overflow_is_named_with_its_sample(notebook, changes):
    text = explained(notebook, OVERFLOWS + changes)
    assert "came from mul in model.1, at `model = net(Apply(lambda x: x * x))`" in text
    assert "It overflowed float16, which ends at 65504: its input reached" in text
    assert SAMPLE in text
    assert ("that this step has accumulated" in text) == ("accumulation" in changes)
    assert all(weight.isfinite().all() for weight in notebook["model"].parameters())


def test_the_row_is_the_one_in_the_batch_and_each_listed_module_opens(notebook):
    text = explained(notebook, OVERFLOWS)
    row = int(notebook["x"][:, 0].argmax())
    assert f"row {row} of the batch {SAMPLE}" in text
    largest = notebook.run("%%debug_shell model.1\nprint(float(x.detach().abs().max()))").text
    assert f"reached {float(largest):.5g}." in text
    assert "Sequential" in notebook.run("%%debug_shell model\nprint(type(self))").text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("X[37, 2] = torch.nan", "The NaN was already in the input of Sequential: addmm was the first"),
        ("X[37, 2] = torch.inf", "The infinity was already in the input of Sequential"),
        ("Y[37, 2] = torch.nan", "The NaN was already in the input of the loss"),
        ("Y[37, 2] = torch.nan; mse = nn.MSELoss(); loss_of = lambda x, y: mse(model(x), y)", "of MSELoss"),
        ("Y[37] = 0; loss_of = lambda x, y: (model(x).abs() * y).log().mean()", "from log at `Y[37] = 0"),
        ("Y[37] = 0; loss_of = lambda x, y: (model(x) * y).square().sum(1).sqrt().mean()", "SqrtBackward0"),
        (
            "X[37] = 0; model = net(Apply(lambda x: x.square().sum(1, True).sqrt() * x))\n"
            "model[0].bias = None",
            "came from SqrtBackward0, the backward of an operation in model.1",
        ),
        (
            "Y[37] = 0\ndef loss_of(x, y):\n    out = model(x) * 1\n    out[:, 0] /= y[:, 0]\n"
            "    total = torch.zeros(())\n    total += F.dropout(out, 0.01).mean()\n    return total",
            "came from div at `out[:, 0] /= y[:, 0]`",
        ),
        (
            "X[37] = -1; model = net(first=[Apply(torch.sqrt)]); loss_of = lambda x, y: model(x).sum()",
            "(-1 to",
        ),
    ],
)
@pytest.mark.parametrize("accumulation", [1, 16])
def test_each_origin_is_told_apart(notebook, changes, words, accumulation):
    text = explained(notebook, f"{changes}\naccumulation = {accumulation}")
    assert words in text and SAMPLE in text


def test_finding_a_nan_in_backward_adds_nothing_to_the_gradients(notebook):
    loop = "opt = optimizer_of(model)\nmodel(X).sum().backward()\n"
    loop += "before = model[3].weight.grad.clone()\nopt.step()"
    assert "SqrtBackward0" in explained(notebook, "model = net(Apply(lambda x: (x * 0).sqrt() + x))", loop)
    assert torch.equal(notebook["before"], notebook["model"][3].weight.grad)


def test_masks_and_gradients_that_are_masked_out_are_not_blamed(notebook):
    changes = """
mask = torch.tensor([0, -torch.inf] * 4)
masked = Apply(lambda x: (x + mask).softmax(-1))
clamped = Apply(lambda x: x + (x - 9).relu().sqrt())
model = net(Apply(lambda x: x + (x * 0).pow(0.5)), masked, clamped)
"""
    assert "from PowBackward0, the backward of an operation in model.1" in explained(notebook, changes)


def test_a_scalers_overflows_are_passed_over(notebook):
    loop = LOOP.replace("loss.backward()", "scaler.scale(loss).backward()")
    loop = loop.replace("opt.step()", "scaler.step(opt); scaler.update()")
    changes = OVERFLOWS + "scaler = torch.amp.GradScaler('cpu', 2.0**60); options['shuffle'] = False"
    text = explained(notebook, changes, loop)
    assert "mul in model.1" in text and f"row 1 of the batch {SAMPLE}" in text


def test_the_update_is_named_in_its_own_step(notebook):
    changes = "model.half(); dataset = TensorDataset(X.half() * 0, Y.half())\n"
    text = explained(notebook, changes + "optimizer_of = lambda model: torch.optim.Adam(model.parameters())")
    assert text.startswith("the update made model.0.weight") and notebook["number"] == 1
    assert "made by Adam.step" in text and "In float16, eps=1e-08 is 0" in text


def test_a_weight_may_hold_an_infinity_on_purpose(notebook):
    notebook.run(SETUP + "model = net(nn.Softmax(1)); model[0].bias.data[0] = -torch.inf")
    notebook.run(f"%%train_step --check-finite\n{LOOP}")


def test_batch_norms_statistics_are_put_back(notebook):
    text = explained(notebook, "X[37, 0] = torch.nan; model = net(nn.BatchNorm1d(8))")
    assert SAMPLE in text and "model.1.running_mean and model.1.running_var" in text
    assert all(each.isfinite().all() for each in notebook["model"].state_dict().values())


def test_a_nan_in_the_weights_is_named_and_no_row_is(notebook):
    text = explained(notebook, "model[2].weight.data[0, 0] = torch.nan")
    assert "already in the weight model.2.weight" in text and "NaNs remain in model.2.weight" in text
    assert "row" not in text


@pytest.mark.parametrize(
    "changes",
    [
        "options |= dict(collate_fn=lambda samples: tuple(map(torch.stack, zip(*samples[::-1]))))",
        "inner = loss_of; loss_of = lambda x, y: inner(x.flip(0), y.flip(0))",
    ],
)
def test_no_sample_is_named_if_the_rows_were_moved(notebook, changes):
    text = explained(notebook, OVERFLOWS + changes)
    assert "It comes from row" in text and "sample" not in text


def test_several_rows_are_named(notebook):
    text = explained(notebook, OVERFLOWS + "X[39] = 3000; options['shuffle'] = False")
    assert f"rows of the batch: 1 {SAMPLE} and 3 (sample 39 of the dataset)." in text


def test_a_subset_gives_both_indices(notebook):
    text = explained(notebook, OVERFLOWS + "dataset = Subset(dataset, range(30, 50))")
    assert "sample 7 of the Subset, and sample 37 of the whole dataset" in text


def test_large_accumulated_batches_are_dropped_once_they_are_known_to_be_finite(notebook):
    changes = """
import weakref
X[37, 0] = torch.nan
model = net(first=[Apply(lambda x: x[:, :6])])
accumulation = 16
options['shuffle'] = False
inputs, alive = [], []
def loss_of(x, y):
    x = x.repeat(1, 100_000)
    inputs.append(weakref.ref(x))
    loss = F.mse_loss(model(x), y)
    alive.append(sum(each() is not None for each in inputs))
    return loss
"""
    assert "batch 10 of the 16" in explained(notebook, changes)
    assert max(notebook["alive"]) <= 3


def test_a_data_set_and_its_collator_are_not_kept_alive(notebook):
    notebook.run(SETUP)
    notebook.run("""%%train_step --check-finite
import gc, weakref
class Samples(torch.utils.data.TensorDataset):
    def collate(self, samples):
        return torch.stack([x for x, in samples])
samples = Samples(torch.ones(4, 2))
model = nn.Linear(2, 1)
for x in torch.utils.data.DataLoader(samples, 2, collate_fn=samples.collate):
    model(x).sum().backward()
samples = weakref.ref(samples)
gc.collect()
is_alive = samples() is not None
""")
    assert not notebook["is_alive"]


def test_a_failure_of_the_explanation_leaves_the_error(notebook):
    changes = "X[:] = torch.nan; once = iter([1]); model = net(Apply(lambda x: x * next(once)))"
    text = stop(notebook, changes)
    assert text.startswith("the loss is NaN") and "could not finish its explanation (StopIteration" in text


@pytest.mark.parametrize("checkpoint", ["all", "off"])
def test_the_numbers_do_not_change(notebook, checkpoint):
    weights = []
    for magic in ("", f"%%train_step --check-finite --checkpoint {checkpoint}"):
        notebook.run(SETUP + "model = net(nn.BatchNorm1d(8)); accumulation = 2")
        notebook.run(magic + LOOP)
        weights.append(list(notebook["model"].state_dict().values()))
    assert all(map(torch.equal, *weights))
