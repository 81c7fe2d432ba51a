"""How many forward passes `torchdebug.diff` takes, on correct ports. The target is five.

Run it with `python -m benchmarks.diff`.
"""

from statistics import median

import torch
import transformers as hf

from benchmarks.ports import port_gpt2, port_resnet
from benchmarks.timing import keep_freed_memory, seconds, verdict
from torchdebug import diff

ROUNDS = 3
TARGET = 5


@torch.no_grad()
def measure(name, original, port, batch):
    report = diff(original, port, batch)
    assert not report.differences and not report.unpaired_candidate, report
    ratios = []
    for _ in range(ROUNDS):
        forward = seconds(lambda: original(batch))
        ratios.append(seconds(lambda: diff(original, port, batch)) / forward)
    verdict(f"{name}, over one forward pass", median(ratios), TARGET)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)).eval()
    measure("distilgpt2's shape, 2 x 128 tokens", gpt2, port_gpt2(gpt2), torch.randint(50257, (2, 128)))
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig()).eval()
    measure("ResNet-50, 4 images of 224 x 224", resnet, port_resnet(resnet), torch.randn(4, 3, 224, 224))


if __name__ == "__main__":
    main()
