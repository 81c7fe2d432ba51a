"""A replay of attention has the bits of its forward, with the kernels that deterministic mode turns off."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.real_gpu.machine import IS_SIMULATED, Skipped
from torchdebug import gradient_checkpoint_scope


def output_seen_in_backward(scope, dropout):
    """Attention's own backward may use atomics. The gradient of a factor is its output, and needs none."""
    torch.manual_seed(0)
    inputs = torch.randn(3, 4, 8, 512, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    factor = torch.ones_like(inputs[0], requires_grad=True)
    before = torch.cuda.memory_allocated()
    with scope():
        attended = F.scaled_dot_product_attention(*inputs.mul(1), dropout_p=dropout, is_causal=True)
        loss = (attended * factor).sum()
    del attended
    held = torch.cuda.memory_allocated() - before
    loss.backward()
    return factor.grad, held


def compare(backend):
    torch.use_deterministic_algorithms(False)
    with sdpa_kernel(backend) if backend else nullcontext():
        for dropout in (0.0, 0.1):
            try:
                plain, stored = output_seen_in_backward(nullcontext, dropout)
            except RuntimeError as error:
                raise Skipped(f"this card has no such kernel: {error}") from None
            ours, held = output_seen_in_backward(gradient_checkpoint_scope, dropout)
            assert held < stored, "the output was stored, and not replayed"
            assert IS_SIMULATED or torch.equal(ours, plain), f"with dropout {dropout}"


def check_the_default_kernel():
    compare(None)


def check_flash():
    compare(SDPBackend.FLASH_ATTENTION)


def check_memory_efficient():
    compare(SDPBackend.EFFICIENT_ATTENTION)


def check_cudnn():
    if IS_SIMULATED:
        raise Skipped("the simulated card has no cuDNN attention")
    compare(SDPBackend.CUDNN_ATTENTION)
