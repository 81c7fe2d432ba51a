"""`all` recomputes only where that lowers the peak, and short epochs get cheap resets."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torchdebug import TrainingRun


class Model(nn.Sequential):
    def __init__(self, width=256):
        super().__init__(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(24)))

    def forward(self, inputs_embeds):
        in_scope.append(torch._C._autograd._top_saved_tensors_default_hooks(False) is not None)
        return super().forward(inputs_embeds)


in_scope = []


def train(batches, model=None, loss=lambda model, x: model(x).square().mean(), **options):
    in_scope.clear()
    model = model or Model()
    optimizer = torch.optim.Adam(model.parameters())
    with TrainingRun(model, optimizer, reset="never", **options) as run:
        for rows in batches:
            optimizer.zero_grad()
            loss(model, torch.ones(rows, model[0][0].in_features, requires_grad=True)).backward()
            optimizer.step()
    return run.report


def test_scopes_step_aside_until_the_inputs_grow():
    report = train([4, 4, 4, 2, 2048, 2048, 4])
    assert in_scope == [True, True, False, False, True, True, True]
    assert not report.notes and "it is off until the inputs grow" in str(train([4, 4, 4]))


@pytest.mark.parametrize(("rows", "options"), [(2048, {}), (4, {"modules": ["model"]})])
def test_scopes_stay_where_they_help_or_are_forced(rows, options):
    assert "stepped aside" not in str(train([rows] * 3, **options))
    assert all(in_scope)


def test_double_backward_does_not_raise_the_peak():
    def penalty(model, x):
        (slope,) = torch.autograd.grad((u := model(x)).sum(), x, create_graph=True)
        return slope.square().mean() + u.mean()

    off, ours = (train([1024] * 3, Model(32), penalty, checkpoint=mode) for mode in ("off", "all"))
    assert ours.peak <= 1.01 * off.peak and in_scope == [True, True, False]


def test_a_frozen_model_called_by_keyword_is_checkpointed():
    model = Model(32).requires_grad_(False)
    assert train([1024], model, lambda model, x: model(inputs_embeds=x).sum()).spared > 1024 * 32 * 4 * 8


def test_linear_layers_in_a_custom_function_are_named():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ torch.eye(8))
        backward = staticmethod(lambda ctx, gradient: gradient)

    model = Model(8)
    assert "QLoRA" not in str(train([4], model))
    for block in model:
        block[0].forward = Product.apply
    assert "QLoRA" in str(train([4], model))


def test_short_epochs_get_quick_resets(notebook):
    full = []
    gc.callbacks.append(count := lambda phase, info: full.append(phase == "stop" and info["generation"] == 2))
    thresholds = gc.get_threshold()
    try:
        notebook.run("import torch; model = torch.nn.Sequential(torch.nn.Linear(2, 2))")
        loop = "for epoch in range(7):\n    for _ in 'ab': model(torch.ones(2)).sum().backward()"
        notebook.run(f"%%train_step -o report\n{loop}")
    finally:
        gc.callbacks.remove(count)
    assert notebook["report"].resets == 8 and sum(full) < 8 and gc.get_threshold() == thresholds


def test_a_gain_of_a_few_kilobytes_is_not_worth_recomputing():
    train([64] * 5, Model(32))
    assert in_scope == [True, True, False, False, False]


def test_a_growing_replay_buffer_does_not_bring_scopes_back():
    memory = []

    def loss(model, x):
        memory.append(torch.ones(2**20))
        return model(x).square().mean()

    report = train([4] * 8, loss=loss)
    assert in_scope == [True, True] + [False] * 6 and report.plain_peak == report.peak


def test_counting_the_flops_of_the_first_steps_does_not_turn_scopes_off():
    def loss(model, x):
        with FlopCounterMode(display=False) if len(in_scope) < 2 else nullcontext():
            return model(x).square().mean()

    assert "were not checkpointed" in str(train([2048] * 5, loss=loss))
    assert in_scope == [False, False, True, True, True]
