"""Where a layer's input is said to come from, when something on the way may have changed it."""

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from tests.errors.test_explain import error_of
from torchdebug import explain

HOOKED = "(a hook may have changed it)"


def cut_input(module, inputs):
    return inputs[0][:, :5]


def cut_output(module, inputs, output):
    return output[:, :5]


def cause(model, *inputs):
    return explain(error_of(model, *(inputs or [torch.ones(2, 4)]))).causes[0]


def chain(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Sequential(nn.Linear(8, 2)))


def test_without_hooks_the_source_is_certain():
    assert "got 7 features from module 0 (Linear)." in cause(chain(width=7))


@pytest.mark.parametrize(
    ("path", "hook"),
    [("2.0", cut_input), ("2", cut_input), ("1", cut_input), ("1", cut_output), ("0", cut_output)],
)
def test_a_hook_on_the_way_is_mentioned(path, hook):
    model = chain()
    module = model.get_submodule(path)
    (module.register_forward_hook if hook is cut_output else module.register_forward_pre_hook)(hook)
    assert f"got 5 features after module 0 (Linear) {HOOKED}." in cause(model)


def test_a_hook_elsewhere_is_not_mentioned():
    model = chain(width=7).append(nn.Tanh())
    model[3].register_forward_hook(cut_output)
    assert "got 7 features from module 0 (Linear)." in cause(model)


@pytest.mark.parametrize("path", ["0", "1", "everywhere"])
def test_a_hook_that_has_been_removed_since_leaves_the_source_in_doubt(path):
    model = chain()
    is_global = path == "everywhere"
    with (register_module_forward_hook if is_global else model[int(path)].register_forward_hook)(cut_output):
        error = error_of(model, torch.ones(2, 4))
        assert HOOKED in explain(error).causes[0]
    assert explain(error).causes[0].endswith("got 5 features after module 0 (Linear).")


def test_an_activation_whose_forward_was_replaced_is_a_source():
    model = chain()
    model[1].forward = lambda x: x[:, :5]
    assert "got 5 features from module 1 (ReLU)." in cause(model)


class Stages(nn.Module):
    def __init__(self, how, width=8):
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(8, 2)
        self.how = how

    def forward(self, x):
        return getattr(self, self.how)(x)

    def transposed(self, x):
        h = self.stem(x)
        h.t_()
        return self.head(h)

    def in_the_other_branch(self, x):
        h = x
        if x is None:
            h = self.stem(x)
        else:
            x = self.head(h)
        return h, x

    def in_a_handler(self, x):
        h = x
        try:
            h = self.stem(x, no_such_option=True)
        except TypeError:
            return self.head(h)

    def in_a_comprehension(self, x):
        h = self.stem(x)
        return h, [self.head(h) for h in x.chunk(2)]

    def after_a_walrus(self, x):
        h = self.stem(x)
        return h, (h := x), self.head(h)

    def after_a_nonlocal(self, x):
        def reset():
            nonlocal h
            h = x

        h = self.stem(x)
        reset()
        return self.head(h)

    def by_a_rebound_name(self, x):
        layer = self.stem
        h = layer(x)
        layer = self.head
        return layer(h)

    def only_read(self, x):
        h = self.stem(x)
        self.size = h.shape, h.mean(), nn.functional.softmax(h, -1)
        return self.head(h)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_input_that_was_changed_in_place_is_not_said_to_be_from_its_layer(mode):
    with mode():
        assert "features after stem (Linear)." in cause(Stages("transposed"))


def test_other_uses_leave_no_doubt():
    assert "got 7 features from stem (Linear)" in cause(Stages("only_read", width=7))


@pytest.mark.parametrize(
    "how", ["in_the_other_branch", "in_a_handler", "in_a_comprehension", "after_a_walrus", "after_a_nonlocal"]
)
def test_an_assignment_that_did_not_give_the_input_is_no_source(how):
    assert cause(Stages(how)).endswith("got 4 features.")


def test_a_layer_is_not_looked_up_by_a_name_that_has_changed_since():
    assert "got 7 features from `layer(x)`." in cause(Stages("by_a_rebound_name", width=7))


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 2)

    def forward(self, x):
        x.t_()
        return self.project(x)


def test_a_module_that_changes_its_input_in_place_does_not_just_hand_it_on():
    assert "got 2 features after module 0 (Linear)." in cause(nn.Sequential(nn.Linear(4, 8), Transposing()))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 2)

    def forward(self, left, right):
        return left, self.project(right)


class Towers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.text, self.image, self.pair = nn.Linear(4, 8), nn.Linear(4, width), Pair()

    def forward(self, x):
        return self.pair(self.text(x), self.image(x))


def test_a_second_argument_is_followed_to_its_own_source():
    assert "got 7 features from image (Linear)." in cause(Towers(7))


def test_a_hook_on_a_module_in_the_calling_line_is_mentioned():
    model = Towers(8)
    model.image.register_forward_hook(cut_output)
    assert f"got 5 features after image (Linear) {HOOKED}." in cause(model)


def test_a_shared_layer_in_a_chain_is_not_said_to_get_the_chains_input():
    shared = nn.Linear(4, 4)
    inner = nn.Sequential(shared, nn.Linear(4, 7), shared, shared)
    assert "from" not in cause(nn.Sequential(nn.Linear(4, 4), inner))
