"""PyTorch's real allocator. Values are not checked here: the simulated card computes none."""

import pytest
import torch

from tests.training.faults import SETUP
from torchdebug._util.sizes import GIB, MIB

# The flag is in the environment, which no rollback restores.
FAIL_ONCE = """
import os
os.environ["TORCHDEBUG_TEST_ARMED"] = "1"
def fail_once():
    if os.environ.pop("TORCHDEBUG_TEST_ARMED", None): raise torch.OutOfMemoryError("CUDA out of memory.")
"""

MODEL = """
import torch, torch.nn.functional as F
from torch import nn
def block():
    return nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Dropout(), nn.LayerNorm(512))
model = nn.Sequential(*(block() for _ in range(24))).cuda()
opt = torch.optim.AdamW(model.parameters())
x = torch.randn(8192, 512, device="cuda")
"""
LOOP = """
for step in range(5):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
"""


def actions(notebook):
    return [
        (decision.action, decision.outcome.partition(",")[0]) for decision in notebook["report"].decisions
    ]


@pytest.mark.long
@pytest.mark.cuda(memory="10GiB", devices=1)
def test_gpt2_dies_on_a_10_gib_card_without_the_magic_and_trains_with_it(notebook):
    notebook.run("""
        import torch, transformers
        with torch.device("cuda"):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
            ids = torch.zeros(8, 1024, dtype=torch.long)
        opt = torch.optim.AdamW(model.parameters())
    """)
    loop = (
        "for step in range(3):\n    opt.zero_grad()\n"
        "    model(ids, labels=ids).loss.backward()\n    opt.step()"
    )
    assert isinstance(notebook.attempt(loop).error, torch.OutOfMemoryError)
    for options in ("", "--checkpoint fit"):
        notebook.run(f"%%train_step -o report {options}\n{loop}")
        assert (notebook["report"].steps, notebook["report"].decisions) == (3, ())


@pytest.mark.cuda
def test_the_report_follows_the_allocator(notebook):
    notebook.run(f"%%train_step -o report\n{MODEL}{LOOP}")
    report = notebook["report"]
    assert (report.device, report.history[-1].peak) == ("cuda:0", torch.cuda.max_memory_allocated())
    assert [phase.name for phase in report.phases] == ["forward", "backward", "update"]
    last = report.reset_history[-1]
    assert last.before.reserved > last.after.reserved == torch.cuda.memory_reserved()


@pytest.mark.cuda
def test_fit_plans_within_a_limit_and_the_limit_ends_with_the_cell(notebook):
    notebook.run(MODEL)
    before = torch.cuda.get_per_process_memory_fraction()
    notebook.run(f"%%train_step -o report --checkpoint fit --limit 900m\n{LOOP}")
    assert 700 * MIB < notebook["report"].peak < 900 * MIB and not actions(notebook)
    assert torch.cuda.get_per_process_memory_fraction() == before


@pytest.mark.cuda(simulated=True)
def test_another_process_arrives_in_the_middle_of_a_step(notebook, simulator):
    notebook.run(MODEL)
    notebook.shell.user_ns["simulator"] = simulator
    notebook.run("""
        def crowd(*_):
            if step == 2:
                torch.cuda.empty_cache()
                simulator.cudasim_set_foreign_mib(0, 1200)
        model[0].register_forward_hook(crowd)
    """)
    notebook.run(f"%%train_step -o report --checkpoint fit\n{LOOP}")
    assert notebook["report"].steps == 5 and actions(notebook)[0][0].endswith("and went on")


@pytest.mark.cuda(simulated=True)
def test_a_cache_fragmented_by_garbage_is_cured_by_a_reset(notebook):
    notebook.run(MODEL + "import gc; gc.disable()")
    notebook.run("""
        def litter():
            torch.empty(1750 * 2**20, dtype=torch.uint8, device="cuda")
            cycle = [torch.empty(2**21, dtype=torch.uint8, device="cuda")]
            cycle.append(cycle)
        litter()
    """)
    loop = LOOP.replace(
        "    opt.zero_grad()",
        "    spare = torch.empty(1780 * 2**20, dtype=torch.uint8, device='cuda'); del spare\n"
        "    opt.zero_grad()",
    )
    notebook.run(f"%%train_step -o report --reset never\n{loop.replace('range(5)', 'range(1)')}")
    assert actions(notebook) == [("reset the caches and went on", "")]


@pytest.mark.cuda
def test_an_earlier_errors_frames_are_released_first(notebook):
    notebook.run(
        MODEL
        + "def crash():\n    held = torch.empty(1700 * 2**20, dtype=torch.uint8, device='cuda')\n    1 / 0"
    )
    notebook.attempt("crash()")
    notebook.run(f"%%train_step -o report\n{LOOP}")
    assert ("reset the caches and went on", "") in actions(notebook) and not notebook["report"].moved
    assert torch.cuda.memory_allocated() < GIB


@pytest.mark.cuda(simulated=True)
def test_a_sticky_error_is_never_retried(notebook, simulator):
    notebook.run(MODEL)
    simulator.cudasim_inject_assert(500)
    cell = notebook.attempt(f"%%train_step -o report\n{LOOP}")
    assert "device-side assert" in str(cell.error) and cell.error.__context__ is None
    assert not actions(notebook) and "restart" in cell.text.lower()


@pytest.mark.cuda
def test_an_update_that_would_not_fit_is_slimmed(notebook):
    notebook.run(MODEL.replace("512", "2048").replace("24", "26").replace("8192", "8"))
    notebook.run(f"%%train_step -o report --checkpoint off\n{LOOP}")
    assert [action for action, _ in actions(notebook)] == ["update one parameter at a time"]


@pytest.mark.cuda
def test_training_on_the_cpu_starts_no_context(notebook):
    notebook.run(
        f"%%train_step -o report\n{MODEL}{LOOP}".replace(".cuda()", "")
        .replace(', device="cuda"', "")
        .replace("8192", "8")
    )
    assert notebook["report"].device == "cpu" and notebook["report"].other_peaks == ()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.cuda
@pytest.mark.parametrize(
    "line",
    [
        "kept['all'].append(x)",
        "kept[step] = x",
        "kept.pop('none', 0)",
        "kept['steps'] += 1",
        "ema[0].mul_(0.9)",
    ],
)
def test_changing_a_container_does_not_copy_many_tensors(notebook, line):
    notebook.run(MODEL + "kept = {'steps': 0, 'all': [x.clone() for _ in range(8)]}" + LOOP)
    notebook.run("ema = [x.clone() for _ in range(17)]")
    notebook.run(f"%%train_step -o plain{LOOP}")
    notebook.run(f"%%train_step -o report{LOOP}    {line}")
    assert notebook["report"].peak == pytest.approx(notebook["plain"].peak, abs=MIB)


@pytest.mark.cuda(simulated=True)
@pytest.mark.parametrize(
    "change", ["nn.utils.clip_grad_norm_(model.parameters(), 1)", "scaler.unscale_(opt)"]
)
def test_a_foreach_write_to_accumulated_gradients_is_refused(notebook, change):
    notebook.run(f"{MODEL}{FAIL_ONCE}scaler = torch.amp.GradScaler()")
    cell = notebook.attempt(f"""
        %%train_step --retries 3
        for number in range(2):
            scaler.scale(model(x[:8]).sum()).backward()
            if number: {change}
            if number: fail_once()
    """)
    assert "were changed after backward, by clipping or unscaling" in cell.text


@pytest.mark.cuda(simulated=True)
def test_gradients_that_a_foreach_kernel_zeroes_are_accumulated_again(notebook):
    notebook.run(f"""{MODEL}{FAIL_ONCE}
opt, additions = torch.optim.AdamW(model.parameters(), fused=True), []
def fail(_):
    if number == 2: fail_once()
model[0][0].weight.register_hook(fail)
last = model[-1][-1].weight
""")
    # A step that names `.grad` before its backward is not retried.
    cell = notebook.run("""
        %%train_step --retries 3
        for number in range(3):
            opt.zero_grad(set_to_none=False)
            before = getattr(getattr(last, "grad"), "_version", 0)
            model(x[:8]).sum().backward()
            additions.append(last.grad._version - before)
            opt.step()
    """)
    assert "succeeded" in cell.text and notebook["additions"][1:] == [1, 1]


TWO_CARDS = f"""{MODEL}
class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(512, 512).cuda(0), model.cuda(1)
    def forward(self, x): return self.rest(self.first(x).cuda(1))
model = Spread()
opt = torch.optim.SGD(model.parameters())
"""


@pytest.mark.cuda(simulated=True)
def test_the_second_card_of_a_model_has_the_limit_and_is_judged_by_its_own_figures(notebook):
    notebook.run(TWO_CARDS)
    cell = notebook.run(f"%%train_step -o report --checkpoint fit --limit 900m{LOOP}")
    assert not actions(notebook) and "so it acted as all" in cell.text
    notebook.attempt(f"%%train_step -o report --checkpoint off --retries 0 --limit 600m{LOOP}")
    assert 500 * MIB < notebook["report"].decisions[-1].in_use <= 600 * MIB


def test_a_forward_on_other_threads_is_retried_and_said_not_to_be_checkpointed(notebook):
    notebook.run(f"""{SETUP}{FAIL_ONCE}
from concurrent.futures import ThreadPoolExecutor
class Threaded(nn.Sequential):
    def forward(self, x):
        with ThreadPoolExecutor() as pool: return pool.submit(self[0], x).result()
model = Threaded(model)
model[0](data[0][0])
""")
    cell = notebook.run("""
        %%train_step --retries 3
        for x, y in data:
            model(x).sum().backward()
            fail_once()
            opt.step()
    """)
    assert "succeeded" in cell.text and "as under DataParallel, where nothing is checkpointed" in cell.text


@pytest.mark.cuda(simulated=True)
def test_a_retry_with_cudnns_dropout_says_that_it_is_not_exact(notebook):
    notebook.run(f"{MODEL}{FAIL_ONCE}rnn = nn.LSTM(4, 4, 2, dropout=0.5)\nrnn.flatten_parameters = list")
    cell = notebook.attempt("""
        %%train_step --retries 3
        for rnn in [rnn.cuda()]:
            model(x[:8]).sum().backward()
            fail_once()
    """)
    assert "cuDNN's dropout in rnn cannot be rewound" in cell.text
