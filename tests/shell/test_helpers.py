import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchdebug.shell.helpers import Helpers
from torchdebug.shell.scope import Scope


def helpers(**variables):
    return Helpers(lambda: variables)


def words(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def test_describe_adds_the_moments_of_the_finite_values():
    x = torch.tensor([1.0, 2.0, 3.0, float("nan")])
    assert words(helpers(x=x).describe(x))[-2:] == [
        "x float32[4] cpu 16 B 1 to 3, 1 NaN",
        "Of the finite values: mean 2, std 1.",
    ]


def test_gradient_norms_by_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1).requires_grad_(False))
    debug = helpers(model=model, first=model[0])
    assert "No parameter has a gradient" in str(debug.grad_norms())
    model[0].weight.grad, model[0].bias.grad = torch.full((2, 2), 2.0), torch.tensor([3.0, 0.0])
    assert words(debug.grad_norms(model))[1:] == ["model.0 5", "model.2 no gradient", "(all) 5"]
    assert words(debug.grad_norms()) == words(debug.grad_norms(model))


def test_nonfinite_searches_modules_gradients_optimizers_and_containers():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    debug = helpers(model=model, optimizer=optimizer, batch={"x": [torch.ones(3)]})
    assert words(debug.nonfinite()) == ["No NaN or infinity in 3 tensors."]
    model.bias.grad = torch.tensor([float("nan")])
    optimizer.step()
    found = [line.split()[0] for line in words(debug.nonfinite())[1:-1]]
    assert found == ["model.bias", "model.bias.grad", "optimizer.state[0]['momentum_buffer']"]
    assert words(debug.nonfinite([torch.ones(3) / 0]))[1] == "value[0] float32[3] cpu 0 3"


def test_memory_is_the_memory_report():
    x = torch.ones(2**20)
    assert "MiB" in str(helpers(x=x).memory())


def test_helpers_refuse_the_wrong_kind():
    with pytest.raises(TypeError, match="plot takes a tensor, not list"):
        helpers().plot([])
    with pytest.raises(TypeError, match="grad_norms takes a module"):
        helpers().grad_norms(torch.ones(1))


def test_a_heat_map_says_which_plane_it_shows_and_samples_a_large_one():
    plot = helpers().plot(torch.arange(2000.0).expand(3, 1000, 2000)[:, None])
    assert plot.grid_title == "Heat map of [0, 0, :, :]"
    assert plot.grid.shape == (250, 250) and plot.sample.size <= 2**18


@pytest.mark.parametrize(
    "tensor",
    [
        torch.full((2, 2), float("nan")),
        torch.tensor([[1e308, -1e308], [float("inf"), 0]], dtype=torch.float64),
        torch.full((3,), 1e30),
        torch.eye(3).to_sparse(),
        torch.ones(2, 2, dtype=torch.complex64).conj(),
    ],
)
def test_odd_values_can_be_plotted(tensor):
    plot = helpers().plot(tensor)
    assert plot.png().startswith(b"\x89PNG") and str(plot)


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 3), max_size=4),
    st.sampled_from([torch.bfloat16, torch.float32, torch.int64, torch.bool]),
)
def test_any_shape_has_a_plot_or_a_sentence(shape, dtype):
    tensor = (torch.randn(shape) * 3).to(dtype)
    assert ("#" if tensor.numel() else "has no values") in str(helpers().plot(tensor))


@pytest.mark.cuda
def test_looking_at_a_cuda_tensor_copies_no_more_than_a_sample():
    x = torch.zeros(4096, 4096, device="cuda")
    debug = helpers(x=x)
    torch.cuda.reset_peak_memory_stats()
    assert "float32[4096, 4096] cuda:0" in str(debug.variables())
    assert debug.plot(x).grid.shape == (256, 256)
    assert torch.cuda.max_memory_allocated() < 1.1 * x.nbytes


def test_a_tensor_that_cannot_be_read_is_named_and_not_passed_as_sound():
    model = nn.Linear(2, 1, bias=False, device="meta")
    model(torch.ones(2, device="meta")).backward()
    ragged = torch.nested.nested_tensor([torch.tensor([float("nan")]), torch.ones(2)], layout=torch.jagged)
    debug = helpers(model=model, ragged=ragged)
    assert words(debug.grad_norms()) == ["Left out, as their values cannot be read: model.weight.grad."]
    assert words(debug.nonfinite(ragged, torch.ones(2), torch.ones(0))) == [
        "No NaN or infinity in 2 tensors.",
        "Left out, as their values cannot be read: ragged.",
    ]


def test_a_nan_in_float8_is_found():
    x = torch.tensor([float("nan"), 1.0]).to(torch.float8_e4m3fn)
    assert words(helpers(x=x).nonfinite())[1] == "x float8_e4m3fn[2] cpu 1 0"


def test_the_helpers_list_themselves_under_the_name_that_they_have():
    assert "debug_.plot(x)" in str(Scope([{"debug": True}], write_back=False).names["debug_"])
