"""`diff` on small models of torch's own layers: layouts, outputs, side effects and bad input."""

import copy
import json
from dataclasses import asdict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.comparing.support import as_if_trained, assert_clean, found, transpose
from tests.support import needs_torchscript
from torchdebug import diff
from torchdebug.memory import host

X = torch.randn(4, 4, 8, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """A model from its `forward` and copies of its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, copy.deepcopy(layer))
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).eval()


def test_numbers_that_agree_by_chance_do_not_pair():
    model = mlp()
    layers = nn.ModuleList(copy.deepcopy(model[::2]))
    port = Model(lambda self, x: self.f[2](F.gelu(self.f[1](F.gelu(self.f[0](x))))), f=layers)
    assert_clean(Model(lambda self, x: self.f(x), f=model), port, X)


def test_another_activation_is_named():
    model = mlp()
    other = copy.deepcopy(model)
    other[3].approximate = "tanh"
    (difference,) = diff(model, other, X).differences
    assert (difference.after, difference.layer) == ("candidate.2", "candidate.4")
    assert "applies GELU's tanh approximation, and the reference the exact GELU" in str(difference)


@pytest.mark.parametrize(
    ("arrange", "back"),
    [
        (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
        (lambda x: x.flatten(0, 1), lambda x: x.view(4, 4, 8)),
        (lambda x: x.flip(1), lambda x: x.flip(1)),
    ],
)
def test_other_layouts(arrange, back):
    model = mlp()
    port = Model(lambda self, x: back(self.f(arrange(x))), f=model)
    assert_clean(model, port, X)
    transpose(port.f[2])
    assert found(model, port, X)[0] == ("transposed", "f.2")


def test_a_convolution_for_a_linear_layer():
    model = mlp()
    port = nn.Sequential(nn.Conv1d(8, 8, 1), nn.GELU(), nn.Conv1d(8, 8, 1), nn.GELU(), nn.Conv1d(8, 8, 1))
    port.load_state_dict(
        {key: each.view_as(port.state_dict()[key]) for key, each in model.state_dict().items()}
    )
    port = Model(lambda self, x: self.f(x.mT).mT, f=port)
    assert_clean(model, port, X)
    port.f[2].reset_parameters()
    assert found(model, port, X) == [("unloaded", "f.2")]


def test_a_reshape_for_a_transpose():
    layers = {"a": nn.Linear(8, 6), "b": nn.Linear(4, 3)}
    model = Model(lambda self, x: self.b(self.a(x[0]).T), **layers)
    port = Model(lambda self, x: self.b(self.a(x[0]).reshape(6, 4)), **layers)
    assert found(model, port, X) == [("order", "b")]


@pytest.mark.parametrize(
    ("forward", "layer"),
    [(lambda self, x: self.f(x.mT), "f.0"), (lambda self, x: self.f(x).mT, "the output")],
)
def test_height_and_width_swapped_in_a_square_image(forward, layer):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
    assert found(model, Model(forward, f=model), torch.randn(2, 3, 9, 9)) == [("order", layer)]


@pytest.mark.parametrize("scale", [None, 1.0])
def test_attention_by_hand_against_torchs_module(scale):
    def by_hand(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), scale=scale))

    model = Model(lambda self, x: self.a(x, x, x)[0], a=nn.MultiheadAttention(8, 1, batch_first=True))
    port = Model(by_hand, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8))
    port.qkv.load_state_dict({"weight": model.a.in_proj_weight, "bias": model.a.in_proj_bias})
    port.out.load_state_dict(model.a.out_proj.state_dict())
    gaps = [(each.kind, each.after, each.layer) for each in diff(model, port, X).differences]
    assert gaps == ([] if scale is None else [("unknown", "qkv[16:24]", "out")])


def test_positions_with_an_offset():
    layers = {"positions": nn.Embedding(6, 8), "a": nn.Linear(8, 3)}
    model = Model(lambda self, x: self.a(x + self.positions(torch.arange(4))), **layers)
    port = Model(lambda self, x: self.a(x + self.positions(torch.arange(4) + 2)), **layers)
    assert found(model, port, X) == [("indices", "positions")]


def test_a_parameter_of_the_model_itself_that_was_not_loaded():
    model = Model(lambda self, x: self.f[1:](self.f[0](x) + self.positions), f=mlp())
    model.positions = nn.Parameter(torch.randn(4, 8))
    other = copy.deepcopy(model)
    other.positions.data.zero_()
    assert found(model, other, X) == [("unloaded", "f.2")]


def test_a_norm_of_the_first_token_only():
    layers = {"a": nn.Linear(8, 8), "norm": as_if_trained(nn.LayerNorm(8)), "b": nn.Linear(8, 3)}
    model = Model(lambda self, x: self.b(self.norm(self.a(x))[:, 0]), **layers)
    layers["final"] = layers.pop("norm")
    port = Model(lambda self, x: self.b(self.final(self.a(x)[:, 0])), **layers)
    assert_clean(model, port, X)
    wrong = Model(lambda self, x: self.b(self.final(self.a(x)[:, 1])), **layers)
    assert [(each.after, each.layer) for each in diff(model, wrong, X).differences] == [("a", "b")]
    port.final.reset_parameters()
    assert found(model, port, X) == [("unloaded", "final")]


def test_dropout_that_is_read_twice_is_reported_once():
    def forward(self, x):
        hidden = self.drop(self.a(x))
        return self.b(hidden.tanh()), hidden

    model = Model(forward, a=nn.Linear(8, 8), drop=nn.Dropout(), b=nn.Linear(8, 3))
    assert found(model, copy.deepcopy(model).train(), X) == [("mode", "b")]


def test_bare_parameters_are_compared_by_their_output():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    port = Model(lambda self, x: x @ self.w[0].T @ self.w[1].T, w=nn.ParameterList(model.parameters()))
    assert str(diff(model, port, X)).startswith("No layers could be paired. The outputs show no difference")
    port.w[1].data = port.w[1].data.T
    assert found(model, port, X) == [("unknown", "the output")]


def test_an_lstm():
    layers = {"rnn": nn.LSTM(8, 6, 2, batch_first=True), "head": nn.Linear(6, 3)}
    model = Model(lambda self, x: self.head(self.rnn(x)[1][0][-1]), **layers)
    port = Model(lambda self, x: self.head(self.rnn(x.transpose(0, 1))[1][0][-1]), **layers)
    port.rnn.batch_first = False
    assert_clean(model, port, X)
    port.rnn.bias_hh_l1.data.zero_()
    assert found(model, port, X) == [("unloaded", "rnn")]
    port = copy.deepcopy(model)
    port.rnn.batch_first = False
    assert "batch_first=False" in str(diff(model, port, X).differences[0])


def test_torchs_transformer_with_padding():
    model = as_if_trained(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2))
    padding = torch.arange(4) >= torch.tensor([[4], [3], [2], [4]])
    other = copy.deepcopy(model)
    assert_clean(model, other, X, src_key_padding_mask=padding)
    other.layers[1].self_attn.num_heads = 4
    (difference,) = diff(model, other, X, src_key_padding_mask=padding).differences
    assert "num_heads=4" in str(difference)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_layer_called_twice_is_reported_once():
    layer = nn.Linear(8, 8)
    model = Model(lambda self, x: self.a(self.a(x).tanh()), a=layer)
    port = Model(lambda self, x: self.b(self.b(x).tanh()), b=layer)
    assert len(assert_clean(model, port, X).pairs) == 2
    transpose(port.b)
    assert found(model, port, X) == [("transposed", "b")]


def test_a_layer_that_is_left_out():
    layers = {"a": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "b": nn.Linear(8, 3)}
    model = Model(lambda self, x: self.b(self.norm(self.a(x))), **layers)
    report = diff(model, Model(lambda self, x: self.b(self.a(x)), **layers), X)
    assert "between a and b: only the reference calls norm there" in str(report.differences[0])
    assert report.unpaired_reference == ["norm"]


def test_the_eps_of_a_norm_without_weights():
    model = nn.Sequential(nn.LayerNorm(8, elementwise_affine=False), nn.Linear(8, 3))
    other = copy.deepcopy(model)
    other[0].eps = 1e-6
    assert "candidate.0 has eps=1e-06, and the reference has 1e-05" in str(diff(model, other, X))


def test_a_norm_on_the_wrong_side():
    layers = {"a": nn.Linear(8, 8), "norm": nn.LayerNorm(8)}
    model = Model(lambda self, x: self.norm(self.a(x)), **layers)
    port = Model(lambda self, x: self.a(self.norm(x)), **layers)
    assert "another order of calls, with a just before" in str(diff(model, port, X).differences[0])


def test_a_merged_adapter_is_no_difference():
    layers = {"base": nn.Linear(8, 8), "adapter": nn.Linear(8, 8, bias=False)}
    layers["adapter"].weight.data *= 5
    model = Model(lambda self, x: self.base(x) + self.adapter(x), **layers)
    merged = Model(lambda self, x: self.base(x), **layers)
    merged.base.weight.data += merged.adapter.weight.data
    assert found(model, merged, X) == []


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_is_compared_by_its_output():
    model = mlp()
    traced = torch.jit.trace(copy.deepcopy(model), X)
    assert str(assert_clean(model, traced, X)).startswith("No layers could be paired.")
    transpose(model[0])
    assert [layer for _, layer in found(model, traced, X)] == ["the output"]


def test_a_folded_batch_norm_is_no_difference():
    model = as_if_trained(nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Conv1d(6, 2, 3)))
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity(), *model[2:])
    report = diff(model, folded, X)
    assert not report.differences and report.cancelled


@pytest.mark.parametrize(
    "wrap", [lambda y: (y.sum(), y), lambda y: {"other": y + 1, "logits": y}, lambda y: y]
)
def test_outputs_in_containers(wrap):
    model = mlp()
    wrapped = Model(lambda self, x: wrap(self.f(x)), f=model)
    assert_clean(model, wrapped, X)
    assert_clean(wrapped, model, X)
    assert found(wrapped, Model(lambda self, x: self.f(x).softmax(-1), f=model), X) == [
        ("unknown", "the output")
    ]
    assert found(wrapped, Model(lambda self, x: self.f(x)[0], f=model), X) == [("shape", "the output")]


def test_dropout_that_ignores_eval_mode():
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 3)}
    model = Model(lambda self, x: self.b(self.a(x)), **layers)
    port = Model(lambda self, x: self.b(F.dropout(self.a(x))), **layers)
    assert "the candidate draws random numbers in eval mode" in str(diff(model, port, X))


def test_overflow_in_float16():
    model = mlp()
    model[2].weight.data *= 1e3
    report = diff(model, copy.deepcopy(model).half(), 1e3 * X)
    assert [(each.kind, each.layer) for each in report.differences] == [("overflow", "candidate.2")]
    assert "<img" in report._repr_html_()


def test_the_lower_precision_may_be_the_reference():
    model = mlp()
    report = assert_clean(copy.deepcopy(model).bfloat16(), model, X)
    assert "These lose the most in bfloat16, against float32:" in str(report)


def test_one_layer_in_another_dtype():
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 3)}
    model = Model(lambda self, x: self.b(self.a(x).to(self.b.weight.dtype)).float(), **layers)
    other = copy.deepcopy(model)
    other.b.bfloat16()
    assert found(model, other, X) == [("dtype", "b")]


def test_everything_is_left_as_it_was():
    layers = {"norm": nn.BatchNorm1d(4), "a": nn.Linear(8, 8)}
    constants = [torch.ones(4, 8), torch.zeros(4, 8)]
    model = Model(lambda self, x: self.a(constants[0]) + F.dropout(self.norm(x.mul_(2))), **layers).train()
    other = Model(lambda self, x: self.a(constants[1]) + F.dropout(self.norm(x.mul_(2))), **layers).train()
    batch = X.clone()

    def state():
        return [
            batch,
            *constants,
            torch.get_rng_state(),
            *model.state_dict().values(),
            *other.state_dict().values(),
        ]

    before = copy.deepcopy(state())
    assert found(model, other, batch) == [("unknown", "a")]
    assert all(map(torch.equal, before, state()))
    assert not any(
        each._forward_hooks or each._forward_pre_hooks for each in (*model.modules(), *other.modules())
    )


def test_the_report_is_plain_data_and_escapes_names():
    model = Model(lambda self, x: getattr(self, "<b>$")(x), **{"<b>$": nn.Linear(8, 8)})
    other = copy.deepcopy(model)
    transpose(getattr(other, "<b>$"))
    report = diff(model, other, X)
    assert json.loads(json.dumps(asdict(report)))["differences"][0]["layer"] == "<b>$"
    assert "<b>" not in report._repr_html_() and "<img" in report._repr_html_()


def test_bad_input_says_what_to_do(monkeypatch):
    model = mlp()
    with pytest.raises(TypeError, match=r"the candidate must be an nn\.Module, not OrderedDict"):
        diff(model, model.state_dict(), X)
    with pytest.raises(ValueError, match=r"(?s)the candidate failed on these arguments.*wrap it in"):
        diff(model, Model(lambda self, x, y: x), X)
    with pytest.raises(ValueError, match="meta device"):
        diff(model, mlp().to("meta"), X)
    with pytest.raises(ValueError, match="the candidate has lazy layers"):
        diff(model, nn.LazyLinear(8), X)
    assert str(diff(model, Model(lambda self, x: x), X)).startswith(
        "No layers could be paired. To look inside"
    )
    monkeypatch.setattr(host, "used_by_others", lambda: host.capacity() - host.resident_size() - 2**20)
    with pytest.raises(MemoryError, match="smaller batch"):
        diff(model, model, torch.ones(2**18, 8))


def test_inside_a_run_and_under_inference_mode(notebook):
    notebook.run(
        "import copy, torch, torchdebug; model = torch.nn.Linear(4, 4); first = copy.deepcopy(model)"
    )
    notebook.run("""
        %%train_step -o report
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 2, 4):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            with torch.inference_mode():
                result = torchdebug.diff(first, model, x)
    """)
    assert notebook["report"].steps == 3
    assert "1 of 1 layer paired. 1 difference:" in notebook.run("result").text


@pytest.mark.cuda(memory="1GiB", devices=1)
def test_the_card_holds_only_a_few_activations():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(24)))
    on_card = copy.deepcopy(model).cuda()
    batch = torch.randn(2**12, 64)
    on_card(batch.cuda())  # This allocates cuBLAS's workspace.
    for models in ((model, on_card), (on_card, model), (on_card, on_card)):
        at_rest = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        report = diff(*models, batch.to(models[0][0].weight.device))
        assert len(report.pairs) == 24
        assert torch.cuda.max_memory_allocated() - at_rest <= 10 * batch.nbytes
        assert torch.cuda.memory_allocated() == at_rest
