"""Training programs with a silent fault, and healthy ones that look like them."""

SETUP = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
features = torch.randn(64, 10)
labels = (features @ torch.randn(10, 4)).argmax(1)
data = list(zip(features.split(8), labels.split(8))) * 4
def build(*last):
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4), *last)
def adam(*modules, lr=0.01):
    return torch.optim.Adam([p for each in modules for p in each.parameters()], lr=lr)
class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            setattr(self, name, part)
    def forward(self, x):
        return self.compute(self, x)
model = build()
opt = adam(model)
"""
LOSS = "F.cross_entropy(model(x), y)"


def loop(loss=LOSS, clear="opt.zero_grad()", backward="loss.backward()", step="opt.step()", then="pass"):
    lines = ["for i, (x, y) in enumerate(data):", clear, f"loss = {loss}", backward, step, then]
    return "\n    ".join(lines)


def using(model):
    return f"model = {model}\nopt = adam(model)\n"


def validating(*lines, before="pass", after="pass"):
    block = "\n            ".join(["with torch.no_grad():", *lines])
    return loop(then=f"if i % 8 == 7:\n        {before}\n        {block}\n        {after}")


VALIDATE = "val_loss = F.cross_entropy(model(features), labels)"
REGRESSION = using("nn.Sequential(nn.Linear(10, 1))")
TWO_PARTS = "body=nn.Linear(10, 16), head=nn.Linear(16, 4)"
IMAGES = "data = [(torch.randint(256, (8, 1, 6, 6)).float(), y) for _, y in data]\n"
CONVNET = "nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 4))"
SEQUENCES = "data = [(torch.randn(8, 5, 10), y) for _, y in data]\n"
RECURRENT = "rnn=nn.GRU(10, 6), head=nn.Linear(6, 4)"
SCALER = "scaler = torch.amp.GradScaler('cpu', init_scale={})\n"
SCALED = {"backward": "scaler.scale(loss).backward()", "step": "scaler.step(opt); scaler.update()"}
CRITIC = "critic = nn.Sequential(nn.Linear(4, 1)); critic_opt = adam(critic)\n"
GAN = """for i, (x, y) in enumerate(data):
    opt.zero_grad(); critic_opt.zero_grad()
    (critic(model(x)).mean() - critic(x[:, :4]).mean()).backward()
    {}
    opt.zero_grad()
    (-critic(model(x)).mean()).backward()
    {}"""
SCHEDULER = "scheduler = torch.optim.lr_scheduler.{}\n"
PRICES = "data = [(x, 2e5 + 5e4 * x[:, :1]) for x, _ in data]\n"
SORTED = """
def ordered(*classes, size=8):
    labels = torch.tensor(classes).repeat_interleave(24)
    return list(zip(torch.randn(len(labels), 10).split(size), labels.split(size)))
"""
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return iter({})
data = torch.utils.data.DataLoader(Stream(), batch_size=8, num_workers=2, multiprocessing_context="fork")
"""
SAVED = "saved = {f'module.{key}': value for key, value in build().state_dict().items()}\n"
NORMED = "features += 10\n" + using(
    "nn.Sequential(nn.Linear(10, 8), nn.BatchNorm1d(8, momentum={}), nn.Linear(8, 4))"
)


def loading(*states):
    return "".join(f"model.load_state_dict({state}, strict=False)\n" for state in states) + loop()


STACK = """
def stack(depth, activation=nn.ReLU, width=32):
    blocks = [each for _ in range(depth) for each in (nn.Linear(width, width), activation())]
    return nn.Sequential(nn.Linear(10, width), activation(), *blocks, nn.Linear(width, 4))
def sgd(lr, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr, momentum)
"""
SQUARES = "F.mse_loss(model(x), x[:, :4])"
IN_FLOAT16 = f"torch.autocast('cpu', torch.float16)(lambda: {LOSS})()"
LARGE = using("nn.Sequential(nn.Linear(10, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4))")
LARGE += "model[0].weight.data *= 400; model[1].weight.data *= 400\n"
IN_BFLOAT16 = "F.cross_entropy(model(x.bfloat16()), y)"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {}); scaler.step(opt); scaler.update()"
ALL_NEGATIVE = "if i == 1: model[0].bias.data[2:] -= 9"

# The name of each starts with the kind. Then come the set-up, the loop, and words of the finding.
FAULTY = {
    "uncleared_gradients": ("", loop(clear="pass"), "`opt.zero_grad()`"),
    "uncleared_gradients with a scaler": (SCALER.format(2.0), loop(clear="pass", **SCALED), "`opt`"),
    "cleared_gradients": ("", loop(clear="pass", step="opt.zero_grad(); opt.step()"), "`opt.step()`"),
    "cleared_gradients in place": ("", loop(step="model.zero_grad(False); opt.step()"), "before `backward"),
    "missing_backward": ("", loop(backward="loss.backward"), "`opt` has stepped 32 times"),
    "missing_backward for long": ("data *= 2", loop(backward="pass"), "step 50: "),
    "missing_step": ("", loop(step="opt.step"), "`opt` never steps"),
    "missing_step unused": ("", loop(clear="model.zero_grad()", step="pass"), "`opt` never steps"),
    "missing_step of a critic": (CRITIC, GAN.format("pass", "opt.step()"), "`critic_opt` never steps"),
    "untrained_weights replaced": ("model[3] = nn.Linear(32, 4)", loop(), "`model.3` gets gradients"),
    "untrained_weights replaced after freezing": (
        "model.requires_grad_(False); model[3] = nn.Linear(32, 4)",
        loop(),
        "create it after replacing the layer",
    ),
    "untrained_weights rebuilt": ("model = build()", loop(), "another model, not those of `model`"),
    "untrained_weights in a list": (
        using("Net(lambda m, x: m.head(m.body[0](x)), body=[nn.Linear(10, 16)], head=nn.Linear(16, 4))"),
        loop(),
        "`body[0]` gets gradients",
    ),
    "zero_learning_rate": ("opt = adam(model, lr=0.0)", loop(), "zero in all 32 updates"),
    "zero_learning_rate fallen": (
        SCHEDULER.format("StepLR(opt, 1, 0.1)"),
        loop(then="scheduler.step()"),
        "(StepLR) steps at every batch",
    ),
    "detached_loss": ("", loop(f"{LOSS}.detach().requires_grad_()"), "reaches no weight"),
    "detached_part": (
        using(f"Net(lambda m, x: m.head(m.body(x).detach().relu()), {TWO_PARTS})"),
        loop(),
        "`body` runs but gets no gradient: the graph is cut before `head`",
    ),
    "zero_gradients": (using("build(nn.ReLU())") + "model[3].bias.data -= 9", loop(), "`model.4` (ReLU)"),
    "zero_gradients rounded": ("", loop("F.cross_entropy(model(x).round(), y)"), "`round`"),
    "double_activation": (using("build(nn.Softmax(1))"), loop(), "`model.4` hands probabilities"),
    "double_activation sigmoid": (
        "",
        loop("F.binary_cross_entropy_with_logits(model(x).sigmoid()[:, 0], (y > 1).float())"),
        "applies sigmoid again",
    ),
    "not_log_probabilities": ("", loop("F.nll_loss(model(x), y)"), "Use `cross_entropy`"),
    "not_log_probabilities but probabilities": (
        using("build(nn.Softmax(1))"),
        loop("nn.NLLLoss()(model(x), y)"),
        "`model.4` hands probabilities to `nll_loss`",
    ),
    "softmax_over_batch": (
        using("build(nn.LogSoftmax(0))"),
        loop("F.nll_loss(model(x), y)"),
        "`model.4` runs over dimension 0 of [8, 4]",
    ),
    "softmax_over_batch with a logarithm": (
        "",
        loop("F.nll_loss((model(x).softmax(-2) + 1e-9).log(), y)"),
        "Use `dim=-1`",
    ),
    "softmax_over_batch before cross-entropy": (using("build(nn.Softmax(0))"), loop(), "Remove it"),
    "single_class": (REGRESSION, loop("F.cross_entropy(model(x), (y[:, None] > 1).float())"), "[8, 1]"),
    "single_class before BCE": (
        REGRESSION,
        loop("F.binary_cross_entropy(model(x).softmax(-1)[:, 0], (y > 1).float())"),
        "over a single class",
    ),
    "target_scale": (REGRESSION + PRICES, loop("F.mse_loss(model(x), y)"), "Standardise the targets"),
    "target_scale before the end": (
        REGRESSION + PRICES + "data *= 32",
        loop("F.mse_loss(model(x), y)"),
        "after 1,000 batches",
    ),
    "target_scale out of bounds": (
        using("build(nn.Sigmoid())"),
        loop("F.l1_loss(model(x), x[:, :4].abs() * 100)"),
        "come from a `sigmoid`",
    ),
    "sorted_data": (f"{SORTED}data = ordered(2, 0, 1) * 2", loop(), "the first 24 samples"),
    "sorted_data in one pass": (f"{SORTED}data = ordered(0, 1, 2, 3, size=10)", loop(), "shuffle=True"),
    "sorted_data of two classes": (
        f"{SORTED}data = ordered(1, 1, 0, 0) * 2\n{REGRESSION}",
        loop("F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float())"),
        "the same label, 1",
    ),
    "sorted_data of small classes": (
        f"{SORTED}data = ordered(*range(12), size=64) * 2\n" + using("nn.Sequential(nn.Linear(10, 12))"),
        loop(),
        "only a few classes",
    ),
    "repeated_batches": (STREAM.format("zip(features, labels)"), loop(), "copy of `Stream`"),
    "nothing_loaded": (SAVED, loading("saved"), "`key.removeprefix('module.')`"),
    "nothing_loaded for want of a prefix": (
        "saved = model.state_dict()\n" + using("Net(lambda m, x: m.body(x), body=model)"),
        loading("saved"),
        "lack the prefix `body.`",
    ),
    "nothing_loaded from a wrapper": (
        "",
        loading("{'epoch': 3, 'model': model.state_dict()}"),
        "`['model']`",
    ),
    "nothing_loaded after filtering": (
        SAVED,
        loading("{k: saved[k] for k in saved if k[0] == '0'}"),
        "is empty",
    ),
    "stale_batch_norm": (
        NORMED.format(0.001),
        validating(VALIDATE, before="model.eval()", after="model.train()"),
        "`momentum=0.001`, 32 batches",
    ),
    "broadcast": (REGRESSION, loop("(y - model(x)).abs().mean()"), "`y - model(x)` (line"),
    "broadcast in a loss": (REGRESSION, loop("F.mse_loss(model(x), y.float())"), "[8, 1] against [8]"),
    "ignored_labels": ("", loop("F.cross_entropy(model(x), y * 0 - 100)"), "the loss is NaN"),
    "ignored_labels summed": (
        "",
        loop("F.cross_entropy(model(x), y * 0 - 100, reduction='sum')"),
        "the loss is 0",
    ),
    "eval_mode": ("", validating(VALIDATE, before="model.eval()"), "`model.train()`"),
    "train_mode": ("", validating(VALIDATE), "`model.eval()`"),
    "train_mode in batches": (
        "",
        validating("eval_loss = sum(F.cross_entropy(model(a), b) for a, b in data[:2])"),
        "`model.eval()`",
    ),
    "raw_images": (IMAGES + using(CONVNET), loop(), "`model.0` gets images"),
    "batch_first": (
        SEQUENCES + using(f"Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), {RECURRENT})"),
        loop(),
        "`rnn` gets [8, 5, 10]",
    ),
    "diverging_loss": (
        STACK + "model = stack(0); opt = sgd(6.0)",
        loop(SQUARES, then="if loss > 1e9: break"),
        "Lower the learning rate (now 6)",
    ),
    "diverging_loss slowly": (
        STACK + "model = nn.Sequential(nn.Linear(10, 4)); opt = sgd(2.6, 0)",
        loop(SQUARES),
        "The loss diverges",
    ),
    "diverging_loss between sampled steps": (
        STACK + "model = nn.Sequential(nn.Linear(10, 4)); opt = sgd(0.01, 0); data *= 3",
        loop(SQUARES, then="if i == 52: opt.param_groups[0]['lr'] = 2.6"),
        "The loss diverges",
    ),
    "large_updates": (STACK + "model = stack(2); opt = adam(model, lr=1.0)", loop(), "update of step 1"),
    "vanishing_gradients": (STACK + using("stack(12, nn.Sigmoid)"), loop(), "at each Sigmoid"),
    "vanishing_gradients by default": (STACK + "model = stack(16); opt = sgd(0.01)", loop(), "kaiming"),
    "dying_units": ("opt = adam(model, lr=1e-4)", loop(then=ALL_NEGATIVE), "`model.0` are dying"),
    "dying_units of a function": (
        using("Net(lambda m, x: m.head(F.relu(m.body(x))), body=nn.Linear(10, 32), head=nn.Linear(32, 4))"),
        loop(then="if i == 1: model.body.bias.data[2:] -= 9"),
        "`body` are dying",
    ),
    "collapsed_output": (STACK + "model = stack(17); opt = adam(model, lr=1e-4)", loop(), "`model.36` gives"),
    "float16_adam": ("model.half()", loop("F.cross_entropy(model(x.half()), y)"), "`opt` (Adam)"),
    "float16_overflow": (LARGE + SCALER.format(8.0), loop(IN_FLOAT16, **SCALED), "`model.1` overflows"),
    "rounded_updates": ("opt = adam(model.bfloat16(), lr=2e-5)", loop(IN_BFLOAT16), "rounded away"),
    "rounded_updates after a warm-up": (
        "opt = adam(model.bfloat16(), lr=2e-5)\n"
        + SCHEDULER.format("LambdaLR(opt, lambda i: min(1, i / 9))"),
        loop(IN_BFLOAT16, then="scheduler.step()"),
        "step 13",
    ),
    "clipped_while_scaled": (
        SCALER.format(65536.0),
        loop(backward=SCALED["backward"], step=CLIP.format(1.0)),
        "scaled by 65,536",
    ),
    "nonfinite_loss input": ("features[20, 0] = torch.nan", loop(), "step 3: The loss is NaN"),
    "nonfinite_loss target": (
        "",
        loop("F.mse_loss(model(x), x[:, :4] / (i != 5))"),
        "in the target",
    ),
    "nonfinite_loss weights": ("model[3].bias.data[0] = torch.nan", loop(), "3.bias`"),
    "nonfinite_loss neither": ("", loop(f"{LOSS} - torch.tensor(20.0 - i).abs().log()"), "Neither"),
    "scale_collapse": (SCALER.format(16.0), loop("(model(x) * 0).sqrt().sum()", **SCALED), "`scaler` skips"),
}

BY_HAND = "for p in model.parameters(): p.data -= 0.1 * p.grad"
HEALTHY = {
    "prices that are reached in time": (
        STACK
        + PRICES
        + "model = nn.Sequential(stack(1), nn.Linear(4, 1)); opt = adam(model, lr=0.02); data *= 4",
        loop("F.mse_loss(model(x), y)"),
    ),
    "a growing series in order": (
        REGRESSION + "data = [(x * 1.2**i, x[:, :1] * 1.2**i) for i, (x, _) in enumerate(data)]",
        loop("F.mse_loss(model(x), y)"),
    ),
    "accumulation": ("", loop(clear="pass", step="if i % 8 == 7: opt.step(); opt.zero_grad()")),
    "one long accumulation": ("", loop(clear="pass", step="if i == 31: opt.step()")),
    "cleared through data": (
        "",
        loop(clear="pass", then="for p in model.parameters(): p.grad.data.zero_()"),
    ),
    "updates by hand": ("", loop(step=BY_HAND)),
    "a head updated by hand": ("opt = adam(model[0])", loop(clear="model.zero_grad()", then=BY_HAND)),
    "a GAN": (CRITIC, GAN.format("critic_opt.step()", "if i % 5 == 4: opt.step()")),
    "a critic that starts late": (CRITIC, GAN.format("if i > 25: critic_opt.step()", "opt.step()")),
    "a backbone left out": ("opt = adam(model[3])", loop(clear="model.zero_grad()")),
    "gradients set by hand": (
        "weights = list(model.parameters())",
        loop(backward="for p, g in zip(weights, torch.autograd.grad(loss, weights)): p.grad = g"),
    ),
    "a search without gradients": (
        "class Search(torch.optim.Optimizer):\n    def step(self): model[3].bias.data += 0.01\n"
        "opt = Search(model.parameters(), {})",
        loop(backward="pass"),
    ),
    "learning that starts late": ("", loop(backward="if i > 20: loss.backward()")),
    "a focal loss": ("", loop("F.nll_loss((p := model(x).log_softmax(1)) * (1 - p.exp()) ** 2, y)")),
    "cross-entropy by hand": ("", loop("F.nll_loss(z := model(x), y) + z.logsumexp(1).mean()")),
    "nll_loss as a gather": ("", loop("(F.nll_loss(model(x), y, reduction='none') + 1).square().mean()")),
    "a contrastive loss both ways": (
        "",
        loop("F.nll_loss((model(x) @ model(x + 1).T).log_softmax(0), torch.arange(8))"),
    ),
    "classes in dimension 0": ("", loop("F.nll_loss(model(x).T.log_softmax(0).T, y)")),
    "attention over dimension 0": ("", loop("F.cross_entropy((z := model(x)) * z.softmax(0), y)")),
    "a ranking of the batch": (REGRESSION, loop("F.cross_entropy(model(x)[:, 0], y.float().softmax(0))")),
    "attention to one key": ("", loop("F.cross_entropy((z := model(x)) * z[:, :1].softmax(1), y)")),
    "distillation": (
        "teacher = build().requires_grad_(False)",
        loop("F.cross_entropy(model(x) / 2, (teacher(x) / 2).softmax(1))"),
    ),
    "large targets that are reached": (
        f"{REGRESSION}{PRICES}opt = torch.optim.SGD(model.parameters(), 0.05)",
        loop("F.mse_loss(model(x), y)"),
    ),
    "outputs that start at zero": (
        "nn.init.zeros_(model[3].weight); nn.init.zeros_(model[3].bias); opt = adam(model, lr=1e-6)",
        loop("F.mse_loss(model(x), x[:, :4])"),
    ),
    "a time series in order": (f"{SORTED}data = ordered(0, 1, 2, 1, 3) * 2", loop()),
    "bursts of a rare class": (f"{SORTED}data = ordered(0, 0, 1, 0, 0, 0, 1, 0) * 2", loop()),
    "real and fake in turn": ("", loop("F.cross_entropy(model(x), y * 0 + i % 2)")),
    "workers with their own shares": (STREAM.format("zip(features[worker::2], labels[worker::2])"), loop()),
    "workers with constant data": (STREAM.format("[(features[0], labels[0])] * 32"), loop()),
    "a checkpoint without the head": ("", loading("build()[:1].state_dict()")),
    "a second try at loading": (SAVED, loading("saved", "{key[7:]: saved[key] for key in saved}")),
    "one checkpoint for two models": (
        "saved = model.state_dict(); other = nn.Linear(2, 2)",
        f"other.load_state_dict(saved, strict=False)\n{loading('saved')}",
    ),
    "statistics that are catching up": (
        NORMED.format(0.1) + "data = data[:18]",
        validating(VALIDATE, before="model.eval()", after="model.train()"),
    ),
    "a low momentum that is enough": (
        NORMED.format(0.04) + "data *= 2",
        validating(VALIDATE, before="model.eval()", after="model.train()"),
    ),
    "the online network of Q-learning": (
        "",
        validating("q_eval = model(x)", "td_error = q_eval.max(1).values - 1"),
    ),
    "a mean over dropout masks": (
        "",
        validating("test_acc = (sum(model(features) for _ in range(3)).argmax(1) == labels).sum()"),
    ),
    "raw images into a normalisation": (
        IMAGES
        + using("nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 4))"),
        loop(),
    ),
    "a head left out": ("opt = adam(model[0]); model[3] = nn.Linear(32, 4)", loop()),
    "a pooler before a second tower": (
        "text = Net(lambda m, x: (h := m.body(x), m.pool(h))[0], body=nn.Linear(10, 4), pool=nn.Linear(4, 2))"
        "\nopt = adam(text, model)",
        loop("F.cross_entropy(text(x) @ model(x + 1).T, torch.arange(8))"),
    ),
    "a teacher in the optimizer": (
        "teacher = build(); opt = adam(teacher, model)",
        loop("F.mse_loss(teacher(x).detach(), model(x + 1))"),
    ),
    "gradients for their own sake": ("model.eval()", loop(step="pass")),
    "a search for the rate": (
        "",
        loop(clear="opt.zero_grad(); opt.param_groups[0]['lr'] = 1e-4 if i else 2"),
    ),
    "only the head back in training mode": (
        "",
        validating(VALIDATE, before="model.eval()", after="model[3].train()"),
    ),
    "targets in training mode": ("dev = 'cpu'", validating("q_val = model(x.to(dev)).max(1)")),
    "a first layer alone": (
        using("nn.Sequential(nn.Linear(10, 10), build())") + "opt = adam(model[0])",
        loop(),
    ),
    "a teacher with gradients": ("teacher = build().eval()", loop("F.mse_loss(model(x), teacher(x))")),
    "a detached teacher": ("teacher = build()", loop("F.mse_loss(teacher(x).detach(), model(x + 1))")),
    "an optimized input": (
        "z = nn.Parameter(torch.randn(8, 10)); opt = torch.optim.Adam([z]); model.requires_grad_(False)",
        loop("model(z).square().mean()"),
    ),
    "an unused pooler": (
        using(
            f"Net(lambda m, x: (m.pool(h := m.body(x)), m.head(h))[1], {TWO_PARTS}, pool=nn.Linear(16, 2))"
        ),
        loop(),
    ),
    "an unused expert": (using(f"Net(lambda m, x: m.head(m.body(x)), {TWO_PARTS}, spare=build())"), loop()),
    "reentrant checkpointing": (
        "from torch.utils.checkpoint import checkpoint",
        loop("F.cross_entropy(checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), y)"),
    ),
    "a zero last layer": ("model[3].weight.data.zero_()", loop()),
    "a satisfied hinge": ("", loop(f"{LOSS} + (model(x) - 99).relu().mean()")),
    "warm-up by epochs": (
        SCHEDULER.format("LambdaLR(opt, lambda epoch: epoch / 2)"),
        loop(then="if i % 16 == 15: scheduler.step()"),
    ),
    "decay to zero": (SCHEDULER.format("LinearLR(opt, 1.0, 0.0, 24)"), loop(then="scheduler.step()")),
    "log of softmax": (using("build(nn.Softmax(1))"), loop("F.nll_loss(model(x).log(), y)")),
    "sigmoid and plain BCE": ("", loop("F.binary_cross_entropy(model(x).sigmoid()[:, 0], (y > 1).float())")),
    "pairs of predictions": (REGRESSION, loop("((s := model(x)) - s.T).abs().mean()")),
    "pairs with a row": (REGRESSION + "row = torch.randn(1, 8)", loop("(model(x) - row).abs().mean()")),
    "pairs on purpose": (REGRESSION, loop("(model(x)[:, 0] - y[:, None]).abs().mean()")),
    "the nearest target": (REGRESSION, loop("(model(x) - y).abs().amin(1).mean()")),
    "a batch without labels": (
        "",
        loop("F.cross_entropy(model(x), y if i else y * 0 - 100, reduction='sum')"),
    ),
    "a task without labels": ("", loop(f"{LOSS} + F.cross_entropy(model(x), y * 0 - 100, reduction='sum')")),
    "a validation": ("", validating(VALIDATE, before="model.eval()", after="model.train()")),
    "eval mode throughout": ("model.eval()", validating(VALIDATE, before="model.eval()")),
    "samples in training mode": ("", validating("samples = model(features)")),
    "Monte Carlo dropout": (
        "",
        validating("val_error = torch.stack([model(features) for _ in range(3)]).std(0)"),
    ),
    "images scaled inside": (IMAGES + using(f"Net(lambda m, x: m.net(x / 255), net={CONVNET})"), loop()),
    "sequence first": (
        SEQUENCES + using(f"Net(lambda m, x: m.head(m.rnn(x)[0][-1]), {RECURRENT})"),
        loop("F.cross_entropy(model(x.transpose(0, 1)), y)"),
    ),
    "a range test": (
        STACK + "model = stack(1); opt = sgd(1e-3)\n" + SCHEDULER.format("ExponentialLR(opt, 1.6)"),
        loop(SQUARES, then="scheduler.step()\n    if loss > 1e9: break"),
    ),
    "a penalty that is switched on": ("", loop(f"{LOSS} * (1e5 if i > 9 else 1)")),
    "rare large rewards": ("", loop(f"{SQUARES} * (1e6 if i % 7 > 4 else 1e-4)")),
    "tiny weights that improve": (
        STACK + using("stack(1, nn.Tanh)") + "for p in model.parameters(): p.data *= 0.01",
        loop(),
    ),
    "adapters that start at zero, with a warm-up": (
        "parts = nn.ModuleList(nn.Linear(10, 4, bias=False) for _ in range(8))\n"
        "for each in parts: each.weight.data.zero_()\n"
        + using("Net(lambda m, x: x[:, :4] + sum(each(x) for each in m.parts), parts=parts)")
        + SCHEDULER.format("LinearLR(opt, 1e-8, total_iters=99)"),
        loop(f"{LOSS} * (1 + i % 2)", then="scheduler.step()"),
    ),
    "a deep stack under Adam": (STACK + using("stack(10)"), loop()),
    "a head that starts tiny": (
        STACK + "model = stack(5); model[-1].weight.data *= 1e-6; opt = sgd(1e-4)",
        loop(),
    ),
    "units that are silent from the start": ("model[0].bias.data[2:] -= 9", loop()),
    "a batch of copies": ("data = [(x[:1].repeat(8, 1), y) for x, y in data]", loop()),
    "float16 weights with a large eps": (
        "opt = torch.optim.Adam(model.half().parameters(), eps=1e-3)",
        loop("F.cross_entropy(model(x.half()), y)"),
    ),
    "bfloat16 weights with a warm-up": (
        "model.bfloat16()\n" + SCHEDULER.format("LambdaLR(opt, lambda i: min(1, 1e-4 + i // 8 / 2))"),
        loop(IN_BFLOAT16, then="scheduler.step()"),
    ),
    "clipping at the scaled limit": (
        SCALER.format(65536.0),
        loop(backward=SCALED["backward"], step=CLIP.format("0.05 * scaler.get_scale()")),
    ),
    "a scaler that settles": (SCALER.format(3e38), loop(f"{LOSS} * 1e4", **SCALED)),
}
