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

# The name of each starts with the kind. Then come the set-up, the loop, and words of the finding.
FAULTY = {
    "uncleared_gradients": ("", loop(clear="pass"), "`opt.zero_grad()`"),
    "uncleared_gradients with a scaler": (SCALER.format(2.0), loop(clear="pass", **SCALED), "`opt`"),
    "cleared_gradients": ("", loop(clear="pass", step="opt.zero_grad(); opt.step()"), "`opt.step()`"),
    "cleared_gradients in place": ("", loop(step="model.zero_grad(False); opt.step()"), "before `backward"),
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
    "raw_images": (IMAGES + using(CONVNET), loop(), "`model.0` gets images"),
    "batch_first": (
        SEQUENCES + using(f"Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), {RECURRENT})"),
        loop(),
        "`rnn` gets [8, 5, 10]",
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
    "a scaler that settles": (SCALER.format(3e38), loop(f"{LOSS} * 1e4", **SCALED)),
}
