"""The models that the benchmarks and tests train, each with its blocks for per-block checkpointing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    blocks: list[nn.Module]
    loss: Callable[[], Tensor]


def gpt2(layers: int = 8, width: int = 256, batch: int = 8, length: int = 256) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=4,
        vocab_size=1000,
        n_positions=length,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"
    ids = torch.randint(1000, (batch, length))
    return Workload(model, list(model.transformer.h), lambda: model(input_ids=ids, labels=ids).loss)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x))))))


def resnet(blocks: int = 12, channels: int = 32, batch: int = 16) -> Workload:
    body: list[nn.Module] = [Residual(channels) for _ in range(blocks)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]
    model = nn.Sequential(nn.Conv2d(3, channels, 3, padding=1), *body, *head)
    images, labels = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))
    return Workload(model, body, lambda: F.cross_entropy(model(images), labels))


def mlp(layers: int = 96, width: int = 32, batch: int = 128) -> Workload:
    body: list[nn.Module] = [
        nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(layers)
    ]
    model, inputs = nn.Sequential(*body), torch.randn(batch, width)
    return Workload(model, body, lambda: model(inputs).square().mean())


def small_transformer(batch: int) -> Workload:
    """A step of many small operations."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, inputs = nn.TransformerEncoder(layer, 4), torch.randn(batch, 32, 64)
    return Workload(model, list(model.layers), lambda: model(inputs).square().mean())
