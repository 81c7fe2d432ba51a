"""The models that the cases train, with random weights. A dry run makes them small."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.models import Workload
from tests.real_gpu.machine import IS_SIMULATED


def gpt2(small=IS_SIMULATED):
    """GPT-2 124M."""
    sizes = {"n_layer": 3, "n_embd": 96, "vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
    # Otherwise the attention kernel is chosen from computed values, which a dry run does not have.
    sizes["attn_implementation"] = "eager"
    config = GPT2Config(use_cache=False, **(sizes if small else {}))
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config).train()
        ids = torch.randint(config.vocab_size, (8, 512))
    model.loss_type = "ForCausalLM"
    return Workload(model, list(model.transformer.h), lambda: model(input_ids=ids, labels=ids).loss)


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        out = self.second(self.first(x).relu_())
        out += self.shortcut(x)
        return out.relu_()


def resnet18(small=IS_SIMULATED):
    """With dropout before the head. Adaptive pooling has no deterministic backward, so the pool is fixed."""
    widths = [16, 16, 16, 16, 16, 32, 32] if small else [64, 64, 64, 128, 128, 256, 256, 512, 512]
    with torch.device("cuda"):
        stem = [convolution(3, widths[0], 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        blocks = list(map(BasicBlock, widths, widths[1:]))
        head = [nn.AvgPool2d(28 if small else 7), nn.Flatten(), nn.Dropout(0.2), nn.Linear(widths[-1], 1000)]
        model = nn.Sequential(*stem, *blocks, *head)
        images, labels = torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))
    return Workload(model, blocks, lambda: F.cross_entropy(model(images), labels))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.dropout, self.head = (
            nn.LSTM(64, 64, 2, dropout=0.3),
            nn.Dropout(0.3),
            nn.Linear(64, 4),
        )

    def forward(self, x):
        return self.head(self.dropout(self.lstm(x)[0]))


def lstm():
    model, inputs = Recurrent().cuda(), torch.randn(35, 20, 64).cuda()
    return Workload(model, [], lambda: model(inputs).square().mean())
