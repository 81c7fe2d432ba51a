"""Peak memory and host time of a training step at real sizes, on the simulated card.

    CUDASIM_SKIP_BULK=1 tests/cudasim/run --memory 80GiB python -m benchmarks.real_sizes gpt2 bert llama

Kernels do nothing there, so a step's CPU time is the time that the host needs to feed a card.
"""

import argparse
import gc
import io
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from itertools import pairwise
from typing import Any

import peft
import torch
import transformers as hf
from IPython.core.interactiveshell import InteractiveShell
from torch.utils.checkpoint import checkpoint

from benchmarks.timing import verdict
from torchdebug._util.sizes import MIB

# The first steps plan, and the eighth looks for leaks.
SETTLE = 9
VARIANTS = ("plain", "by hand", "all", "fit", "off")
PEAK_TARGETS = {"gpt2": 3200, "llama": 4600}
CELL = """
for _ in range(steps):
    begin_step()
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        {forward}
    loss.backward()
    optimizer.step()
    end_step()
"""
LOSS_ONLY = "loss = model(input_ids=x, labels=y).loss"
WITH_OUTPUTS = "outputs = model(input_ids=x, labels=y); loss = outputs.loss"

Setup = tuple[torch.nn.Module, torch.Tensor, torch.Tensor]


def gpt2() -> Setup:
    tokens = torch.randint(50257, (8, 1024))
    return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), tokens, tokens


def bert() -> Setup:
    model = hf.BertForSequenceClassification(hf.BertConfig(use_cache=False))
    return model, torch.randint(30522, (32, 128)), torch.randint(2, (32,))


def llama(batch: int = 4) -> Setup:
    config = hf.LlamaConfig(
        vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, use_cache=False,
        num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
    )  # fmt: skip
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (batch, 1024))
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")), tokens, tokens


MODELS = {"gpt2": gpt2, "bert": bert, "llama": llama, "llama-8": partial(llama, 8)}


@contextmanager
def by_hand(model: torch.nn.Module) -> Iterator[None]:
    blocks = [module for module in model.modules() if isinstance(module, hf.GradientCheckpointingLayer)]
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def load(shell: Any, name: str) -> None:
    shell.user_ns.update(model=None, optimizer=None, loss=None, outputs=None)
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model, x, y = MODELS[name]()
    optimizer = torch.optim.AdamW(each for each in model.train().parameters() if each.requires_grad)
    shell.user_ns.update(torch=torch, model=model, x=x, y=y, optimizer=optimizer)


def run(
    shell: Any, variant: str, steps: int, forward: str = LOSS_ONLY, options: str = ""
) -> tuple[float, int]:
    """Return the mean seconds of a steady step, with the run's work between steps, and the highest peak."""
    starts, peaks = [], []
    shell.user_ns.update(
        steps=steps,
        begin_step=lambda: (starts.append(time.process_time()), torch.cuda.reset_peak_memory_stats()),
        end_step=lambda: peaks.append(torch.cuda.max_memory_allocated()),
        loss=None,
        outputs=None,
    )
    magic = "" if variant in VARIANTS[:2] else f"%%train_step -o report --checkpoint {variant} {options}"
    with by_hand(shell.user_ns["model"]) if variant == "by hand" else nullcontext():  # noqa: SIM117
        with redirect_stdout(io.StringIO()):
            shell.run_cell(magic + CELL.format(forward=forward)).raise_error()
    seconds = dict(enumerate((late - early for early, late in pairwise(starts)), 1))
    sampled = {row["step"] for row in shell.user_ns["report"].layers} if magic else set()
    steady = [each for step, each in seconds.items() if step > SETTLE and step not in sampled]
    shell.user_ns["sampled_seconds"] = [
        each for step, each in seconds.items() if step > SETTLE and step in sampled
    ]
    return statistics.mean(steady or seconds.values()), max(peaks)


def one_round(shell: Any, steps: int) -> dict[str, tuple[float, int]]:
    """Under a limit of 2.5 times its peak a step takes over a third of the device, and is armed to resume."""
    row = {variant: run(shell, variant, steps) for variant in VARIANTS}
    for variant in ("all", "off"):
        row[f"{variant}, armed"] = run(shell, variant, steps, options=f"--limit {row[variant][1] * 5 // 2}")
    return row


def compare(shell: Any, name: str, rounds: int, steps: int) -> None:
    table = [one_round(shell, SETTLE + steps + 1) for _ in range(rounds)]
    for variant in table[0]:
        seconds = statistics.mean(row[variant][0] for row in table)
        print(f"  {variant:12}{table[-1][variant][1] / MIB:8,.0f} MiB{seconds * 1000:6.0f} ms")
    if name in PEAK_TARGETS:
        verdict("peak of all", table[-1]["all"][1] / MIB, PEAK_TARGETS[name], " MiB")
    for ours, peer, target in (("all", "by hand", 1.75), ("off", "plain", 1.15)):
        ratio = statistics.mean(row[ours][0] / row[peer][0] for row in table)
        verdict(f"host time, {ours} over {peer}", ratio, target)
    for variant in ("all", "off"):
        ratio = statistics.mean(row[f"{variant}, armed"][0] / row[variant][0] for row in table)
        print(f"  host time, {variant} when armed over when not: {ratio:.2f}x")


def sampling(shell: Any) -> None:
    """The steps in which the layers are measured: thirteen of the first thousand."""
    steady, _ = run(shell, "off", 31)
    ratio = statistics.mean(shell.user_ns["sampled_seconds"]) / steady
    print(f"  host time, a step that samples the layers over a steady one: {ratio:.2f}x")


def on_a_t4(shell: Any) -> None:
    for mode in ("all", "fit"):
        _, peak = run(shell, mode, 5, WITH_OUTPUTS, "--limit 15GiB")
        print(f"  {mode}, in 15 GiB: {peak / MIB:,.0f} MiB")
        verdict("recoveries", len(shell.user_ns["report"].decisions), 0, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "torchdebug")
    for name in options.models:
        print(name, flush=True)
        load(shell, name)
        if name == "llama-8":
            on_a_t4(shell)
        else:
            compare(shell, name, options.rounds, options.steps)
            sampling(shell)


if __name__ == "__main__":
    main()
