"""Errors from libraries: each mistake gets its cause, and the fix that the report advises works."""

import os

import pytest
import torch.distributed as dist

from tests.errors.failing import PRELUDE
from torchdebug import explain

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def check(notebook, tmp_path):
    def run(setup, mistake, words, fix):
        notebook.run(f"{PRELUDE}\nfolder = {str(tmp_path)!r}\npath = folder + '/saved.pt'\n{setup}")
        cell = notebook.attempt(mistake)
        assert cell.error is not None
        causes = "\n".join(explain(cell.error).causes)
        assert words in causes and causes in cell.text
        assert "\\x1b" not in cell.text
        notebook.run(fix)

    return run


def cases(*rows):
    return pytest.mark.parametrize(("mistake", "words", "fix"), rows, ids=[row[1][:40] for row in rows])


TRANSFORMERS = """
import transformers as tf
from tokenizers import Tokenizer, models
words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(9)}, unk_token="w1"))
tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
config = tf.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
model = tf.GPT2ForSequenceClassification(config)
ids = torch.ones(3, 4).long()
def rows(**columns):
    return [{"input_ids": [2] * n, **{key: make(n) for key, make in columns.items()}} for n in (2, 5)]
def tags(n):
    return [1] * n
def classify(labels):
    config.pad_token_id = 0
    model(ids, labels=labels).loss.backward()
def train(kind):
    config.pad_token_id = 0
    arguments = tf.TrainingArguments(folder, max_steps=1, report_to=[], use_cpu=True, save_strategy="no")
    kind(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": 0}]).train()
"""
OVERRIDE = """
class Mine(tf.Trainer):
    def {0}(self, model, inputs{1}):
        return super().{0}(model, inputs)
train(Mine)
"""


@cases(
    (
        "tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows(labels=tags))",
        "remove the `labels` column",
        "tf.DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows())",
    ),
    (
        "tf.DataCollatorWithPadding(tokenizer)(rows(labels=tags))",
        "does not pad `labels`, whose rows have lengths 2 to 5",
        "tf.DataCollatorForTokenClassification(tokenizer)(rows(labels=tags))",
    ),
    (
        "collator = tf.DataCollatorWithPadding(tokenizer)\n"
        "list(DataLoader(rows(labels=tags), 2, num_workers=1, collate_fn=collator))",
        "lengths 2 and 5",
        "tf.DataCollatorForSeq2Seq(tokenizer)(rows(labels=tags))",
    ),
    (
        "tf.DataCollatorWithPadding(tokenizer)(rows(label=str))",
        "Map each class to an integer",
        "tf.DataCollatorWithPadding(tokenizer)(rows(label=int))",
    ),
    (
        "tf.default_data_collator(rows())",
        "pass DataCollatorWithPadding",
        "tf.DataCollatorWithPadding(tokenizer)(rows())",
    ),
    (
        "model(ids)",
        "`model.config.pad_token_id = tokenizer.pad_token_id`",
        "model.config.pad_token_id = tokenizer.pad_token_id\nmodel(ids)",
    ),
    (
        "classify(torch.ones(3))",
        "make the labels int64 and set",
        "model.config.problem_type = 'single_label_classification'\nclassify(torch.ones(3).long())",
    ),
    (
        "classify(torch.ones(3, 2).long())",
        "one for each class",
        "model.config.problem_type = 'multi_label_classification'\nclassify(torch.ones(3, 2))",
    ),
    (
        "config.problem_type = 'multi_label_classification'\nclassify(torch.ones(3, 2).long())",
        "Store them as 0.0 and 1.0",
        "classify(torch.ones(3, 2))",
    ),
    (
        OVERRIDE.format("compute_loss", ""),
        "Add `num_items_in_batch=None`",
        OVERRIDE.format("compute_loss", ", num_items_in_batch=None"),
    ),
    (
        OVERRIDE.format("training_step", ""),
        "Mine.training_step lacks a parameter",
        OVERRIDE.format("training_step", ", num_items_in_batch=None"),
    ),
)
def test_transformers(check, mistake, words, fix):
    pytest.importorskip("transformers")
    check(TRANSFORMERS, mistake, words, fix)


@cases(
    ("adapt(['q_proj'])", "are called 'c_proj', 'c_attn' and 'c_fc'", "adapt(['c_proj', 'c_attn', 'c_fc'])"),
    ("adapt('c_attn')", "Write a list: ['c_attn']", "adapt(['c_attn'])"),
    ("adapt(['mlp'])", "matches a GPT2MLP", "adapt(['c_fc'])"),
    ("model = nn.Sequential(nn.Linear(2, 2))\nadapt(None)", "are called '0'", "adapt(['0'])"),
)
def test_peft(check, mistake, words, fix):
    pytest.importorskip("peft")
    adapt = "def adapt(names):\n    peft.get_peft_model(model, peft.LoraConfig(target_modules=names))"
    check(f"{TRANSFORMERS}\nimport peft\n{adapt}", mistake, words, fix)


WRAPPED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.head, self.extra = nn.Linear(2, 1), nn.Linear(2, 1, bias=False)
    def forward(self, x):
        return self.head(x)
def train(net, **options):
    model = nn.parallel.DistributedDataParallel(net, **options)
    for _ in range(2):
        model(torch.ones(2)).backward()
"""


@cases(
    ("train(Net())", "no gradient to `extra.weight`,", "train(Net(), find_unused_parameters=True)"),
    ("train(Net())", "before wrapping", "net = Net()\nnet.extra.requires_grad_(False)\ntrain(net)"),
    ("nn.DataParallel(Net()).head", "Use `.module.head`", "nn.DataParallel(Net()).module.head"),
    ("model = Net()\nmodel.module", "is not wrapped", "getattr(model, 'module', model)"),
)
def test_wrappers(check, monkeypatch, mistake, words, fix):
    if os.path.exists("/sys/class/net/lo"):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        check(WRAPPED, mistake, words, fix)
    finally:
        dist.destroy_process_group()


@cases(
    (
        "again({'w': net.state_dict(), 'best': np.float64(1), 'epoch': 1})",
        "The entry `best` holds a NumPy number",
        "again({'best': np.float64(1).item()})",
    ),
    (
        "again({'name': 'a', 'log': {'n': 1, 'losses': [np.ones(2), np.ones(2)]}})",
        "The entry `losses`, under `log`, holds a NumPy array",
        "torch.load(path, weights_only=False)",
    ),
    ("again({'args': Namespace()})", "`args` holds an argparse.Namespace", "again(vars(Namespace()))"),
    ("again(net)", "The file holds a whole Linear", "again(net.state_dict())"),
)
def test_weights_only(check, mistake, words, fix):
    again = "def again(value):\n    torch.save(value, path)\n    torch.load(path)"
    check(f"from argparse import Namespace\nnet = nn.Linear(2, 2)\n{again}", mistake, words, fix)


LIGHTNING = """
import lightning
class Needs(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, 1)
class Defaults(Needs):
    def __init__(self, width=2):
        super().__init__(width)
torch.save({"state_dict": Needs(3).state_dict(), "pytorch-lightning_version": lightning.__version__}, path)
"""


@cases(
    ("Needs.load_from_checkpoint(path)", "(path, width=...)", "Needs.load_from_checkpoint(path, width=3)"),
    ("Defaults.load_from_checkpoint(path)", "set a size", "Defaults.load_from_checkpoint(path, width=3)"),
    (
        "torch.save(torch.load(path) | {'best': np.float64(1)}, path)\n"
        "Needs.load_from_checkpoint(path, width=3, weights_only=True)",
        "pass weights_only=False",
        "Needs.load_from_checkpoint(path, width=3, weights_only=False)",
    ),
)
def test_lightning(check, mistake, words, fix):
    pytest.importorskip("lightning")
    check(LIGHTNING, mistake, words, fix)


PRECISION = """
scores, mask = torch.ones(2).half(), torch.ones(2).bool()
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
scaler = torch.amp.GradScaler("cpu")
"""
BACKWARD = "scaler.scale(model(torch.ones(2))).backward()\n"
STEP = "scaler.step(optimizer)\nscaler.update()\n"
AFRESH = (
    f"optimizer = torch.optim.SGD(model.parameters())\nscaler = torch.amp.GradScaler('cpu')\n{BACKWARD}{STEP}"
)


@cases(
    (
        "scores.masked_fill(mask, -1e9)",
        "`scores` is float16, which cannot hold -1e+09",
        "scores.masked_fill(mask, torch.finfo(scores.dtype).min)",
    ),
    (
        "scores = scores.bfloat16()\nscores.masked_fill_(mask, torch.finfo(torch.float32).min)",
        "`torch.finfo(scores.dtype).min`",
        "scores.masked_fill_(mask, torch.finfo(scores.dtype).min)",
    ),
    (f"{BACKWARD}optimizer.zero_grad()\n{STEP}", "`zero_grad` on line 2", f"{AFRESH}optimizer.zero_grad()"),
    (f"model = nn.Linear(2, 1)\n{BACKWARD}{STEP}", "create the optimizer again", AFRESH),
    (f"scaler.scale(model(torch.ones(2)))\n{STEP}", "before each `scaler.step`", AFRESH),
    (f"model(torch.ones(2)).backward()\n{STEP}", "has scaled no loss", AFRESH),
    (f"{BACKWARD}optimizer.step()\nscaler.update()", "in place of `optimizer.step()`", AFRESH),
)
def test_precision(check, mistake, words, fix):
    check(PRECISION, mistake, words, fix)


IMAGES = """
from PIL import Image
from torchvision import transforms
from torchvision.transforms import ToTensor, v2
normalize = transforms.Normalize([0.5] * 3, [0.2] * 3)
def image(mode):
    return Image.new(mode, (8, 8))
def load(images, **options):
    steps = transforms.Compose([ToTensor(), normalize])
    list(DataLoader(images, batch_size=None, collate_fn=steps, **options))
pixels = torch.ones(3, 8, 8).byte()
"""
AS_FLOAT = "normalize(transforms.ConvertImageDtype(torch.float32)(pixels))"


@cases(
    ("load([image('L')])", "the image has 1 channel.", "load([image('L').convert('RGB')])"),
    ("load([image('RGBA')], num_workers=1)", "transparency", "load([image('RGBA').convert('RGB')])"),
    ("load([pixels])", "a tensor already", AS_FLOAT),
    ("load([pixels], num_workers=1)", "so leave it out", AS_FLOAT),
    ("normalize(pixels)", "ConvertImageDtype", AS_FLOAT),
    ("normalize(image('RGB'))", "given a PIL image", "load([image('RGB')])"),
    ("v2.Normalize([0.5], [0.2])(image('L'))", "Put `ToTensor()` before it", "load([image('RGB')])"),
    ("normalize(torch.ones(8, 8, 3))", "channels first", "normalize(torch.ones(8, 8, 3).movedim(-1, -3))"),
    ("transforms.Compose([ToTensor])(image('L'))", "Write `ToTensor()`", "ToTensor()(image('L'))"),
    (
        "transforms.Resize(4)(np.ones((8, 8, 3)))",
        "not a NumPy array",
        "transforms.Resize(4)(ToTensor()(np.ones((8, 8, 3))))",
    ),
)
def test_torchvision(check, mistake, words, fix):
    pytest.importorskip("torchvision")
    check(IMAGES, mistake, words, fix)


def test_a_librarys_error_with_no_known_cause_looks_as_it_did(notebook):
    pytest.importorskip("peft")
    assert "frames in" not in notebook.attempt("import peft\npeft.LoraConfig(task_type='none')").text
