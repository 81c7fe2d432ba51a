import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import models
from benchmarks.peak import peak_of
from tests.recompute.cases import CASES, MUTATION_ERROR
from torchdebug import gradient_checkpoint_scope

STORED_AFTER_THE_BLOCK = pytest.mark.xfail(
    strict=True, reason="a custom Function saves outside __torch_function__"
)
PARAMETERS = [
    pytest.param(
        case, id=case.__name__, marks=STORED_AFTER_THE_BLOCK if "after_custom" in case.__name__ else ()
    )
    for case in CASES
]


def raw(tensor):
    if tensor is None:
        return None
    tensor = tensor.detach().to_dense().cpu()
    return tensor.dtype, tuple(tensor.shape), tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def results(case, scope):
    torch.manual_seed(0)
    return [raw(tensor) for tensor in [*case(scope), torch.get_rng_state()]]


def assert_matches_plain(case):
    expected = results(case, contextlib.nullcontext)
    try:
        assert results(case, gradient_checkpoint_scope) == expected
    except RuntimeError as error:
        assert getattr(case, "may_refuse", False) and MUTATION_ERROR.search(str(error)), error
        assert "--checkpoint off" in str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", PARAMETERS)
def test_matches_plain_autograd(case):
    assert_matches_plain(case)


@pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a real GPU: the simulated one computes nothing"
)
@pytest.mark.cuda
def test_matches_plain_autograd_on_a_real_gpu():
    only_for_the_host = (
        "raw_pointer",
        "numpy",
        "via_data",
        "after_custom",
        "generator",
        "autocast",
        "embedding",
    )
    with torch.device("cuda"):
        for case in CASES:
            if not any(word in case.__name__ for word in only_for_the_host):
                assert_matches_plain(case)


def test_one_scope_around_a_model_saves_most_of_its_memory_step_after_step():
    workload = models.mlp(layers=48, width=64, batch=512)

    def step(scope, **options):
        with scope():
            loss = workload.loss()
        loss.backward(**options)

    plain = peak_of(lambda: step(contextlib.nullcontext))
    for options in ({}, {}, {"retain_graph": True}):
        assert peak_of(lambda options=options: step(gradient_checkpoint_scope, **options)) < plain / 3


def test_overwriting_a_saved_result_raises_as_without_the_scope():
    with gradient_checkpoint_scope():
        loss = nn.ReLU(inplace=True)(torch.randn(4, 4, requires_grad=True).sigmoid()).sum()
    with pytest.raises(
        RuntimeError, match=r"modified by an inplace operation: \[torch.FloatTensor \[4, 4\]\]"
    ):
        loss.backward()


def test_a_transform_runs_inside_the_scope():
    def case(scope):
        layer, x = nn.Linear(4, 4), torch.randn(4, requires_grad=True)
        with scope():
            y = (torch.func.jacrev(lambda x: layer(x).tanh())(x * 2) @ x).sin()
        y.sum().backward()
        return [x.grad, layer.weight.grad]

    assert_matches_plain(case)


def test_clamping_weights_through_data_before_backward_is_refused():
    layer = nn.Linear(64, 64)
    with gradient_checkpoint_scope():
        loss = layer(torch.randn(8, 64)).sin().sum()
    layer.weight.data.clamp_(-0.12, 0.12)
    with pytest.raises(
        RuntimeError, match=r"A parameter, float32\[64, 64\] cpu, was modified.*--checkpoint off"
    ):
        loss.backward()


def test_a_small_input_may_change_before_backward():
    def case(scope):
        a, shift = torch.randn(8, 16, requires_grad=True), torch.randn(16)
        with scope():
            loss = (a + shift).sin().sum()
        shift.numpy()[:] = 0
        loss.backward()
        return [a.grad]

    assert_matches_plain(case)


def test_a_batch_that_is_a_slice_does_not_depend_on_the_rest_of_the_data_set():
    def case(scope):
        a, data = torch.randn(256, 128, requires_grad=True), torch.randn(1024, 128)
        with scope():
            loss = (a + data[257:513]).sin().sum()
        data[600:] = 0
        loss.backward()
        return [a.grad]

    assert_matches_plain(case)


def test_a_convolution_is_replayed_with_the_backend_that_it_had():
    def case(scope):
        layer, x = nn.Conv2d(16, 16, 3), torch.randn(4, 16, 16, 16)
        with scope(), torch.backends.mkldnn.flags(enabled=False):
            y = layer(x).sin().sum()
        y.backward()
        return [layer.weight.grad]

    assert_matches_plain(case)


def test_a_frozen_backbone_is_not_run_again():
    backbone, head = models.mlp(layers=64).model.requires_grad_(False), nn.Linear(32, 1)
    with gradient_checkpoint_scope():
        loss = head(backbone(torch.randn(64, 32))).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name == "aten::addmm" for event in profile.events()) < 32


def test_exit_with_a_live_graph_is_silent():
    script = """
import torch, torchdebug
a = torch.randn(300, 300, requires_grad=True)
with torchdebug.gradient_checkpoint_scope():
    x = (a + a).sin()
y = x * a
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.cuda
def test_cuda_generators_autocast_and_the_backward_thread():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Dropout()) for _ in range(32))
    ).cuda()
    x = torch.randn(8192, 256, device="cuda")

    def step(scope):
        torch.manual_seed(0)
        own = torch.Generator("cuda").manual_seed(1)
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16), scope():
            loss = F.mse_loss(model(x * torch.rand(x.shape, generator=own, device="cuda")), x)
        loss.backward()
        assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
        return (
            torch.cuda.max_memory_allocated() - before,
            raw(torch.cuda.get_rng_state()),
            raw(own.get_state()),
        )

    step(contextlib.nullcontext)
    plain, *generators = step(contextlib.nullcontext)
    ours, *our_generators = step(gradient_checkpoint_scope)
    assert our_generators == generators
    assert ours < plain / 2
