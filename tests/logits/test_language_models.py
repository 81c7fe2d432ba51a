"""Hugging Face's language models train to the same bits, with their loss computed by chunks."""

import pytest
import torch

from torchdebug import TrainingRun
from torchdebug._torch_private.graph import counted_targets

hf = pytest.importorskip("transformers")


def gpt2():
    config = hf.GPT2Config(vocab_size=4099, n_embd=24, n_layer=2, n_head=2, use_cache=False)
    return hf.GPT2LMHeadModel(config)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4099, use_cache=False, **sizes)).bfloat16()


def train(build, mode):
    torch.manual_seed(0)
    model, tokens = build().train(), torch.randint(4099, (8, 128))
    optimizer = torch.optim.AdamW(model.parameters())
    with TrainingRun(model, optimizer, checkpoint=mode, reset="never") as run:
        for _ in range(3):
            outputs = None
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                outputs = model(input_ids=tokens, labels=tokens)
            assert counted_targets([outputs.loss]) == pytest.approx(8 * 127)
            outputs.loss.backward()
            optimizer.step()
    return [outputs.loss, outputs.logits, *model.parameters()], run.report.peak - run.report.history[
        -1
    ].allocated


@pytest.mark.parametrize("build", [gpt2, llama])
def test_the_weights_and_the_outputs_are_the_same_in_less_memory(build):
    (plain, plain_peak), (ours, peak) = train(build, "off"), train(build, "all")
    assert all(map(torch.equal, ours, plain))
    assert peak < plain_peak / 3
