"""Ordinary programs that must behave the same with `%%train_step` as without it.

To add one, give it a name and a few lines that leave what is to be compared in `result`. It runs between two
stretches of training, and may use what `SETUP` defines. One whose name starts with "fails" must raise.
"""

SETUP = """
import copy, gc, io, pickle, threading, weakref, numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
torch.manual_seed(0)

def build():
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(6)]
    stem = nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Flatten()
    model = nn.Sequential(*stem, *blocks, nn.Linear(64, 4))
    return model, torch.optim.AdamW(model.parameters())

def update(loss, optimizer=None):
    optimizer = optimizer or opt
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def train(steps):
    model.train()
    for _ in range(steps):
        update(F.cross_entropy(model(x), y))

class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
    def forward(self, *args):
        return self.function(*args)

def language_model(dtype=torch.bfloat16):
    net = nn.Sequential(nn.Embedding(2049, 8), nn.Linear(8, 2049)).to(dtype)
    return net, torch.randint(2049, (530,))

def gradients(module):
    return [each.grad for each in module.parameters()]

model, opt = build()
x, y, other = torch.randn(1200, 1, 16), torch.randint(4, (1200,)), torch.randn(5, 1, 16)
result = None
"""

EXPORTING = {
    "jit.trace": """
        with torch.no_grad():
            traced = torch.jit.trace(model.eval(), x)
        result = traced(other), len(list(traced.inlined_graph.nodes()))
    """,
    "jit.trace of a function, with gradients": """
        weight = torch.randn(2, 1, 3, requires_grad=True)
        result = torch.jit.trace(lambda x, w: F.conv1d(x, w).relu(), (x, weight))(other, weight)
    """,
    "the graph that the ONNX exporter starts from": """
        graph, _ = torch.jit._get_trace_graph(model, (other,))
        result = [node.kind() for node in graph.nodes()]
    """,
    "jit.script": """
        result = torch.jit.script(model.eval())(other)
    """,
    "export with a dynamic batch": """
        program = torch.export.export(model, (other,), dynamic_shapes=({0: torch.export.Dim("batch")},))
        result = program.graph_module.code, str(list(program.range_constraints.values()))
    """,
    "export of a language model's loss": """
        net, ids = language_model()
        net = Apply(lambda ids, net=net: F.cross_entropy(net(ids).float(), ids), net)
        result = torch.export.export(net, (ids,)).graph_module.code
    """,
    "fx": """
        result = torch.fx.symbolic_trace(model).code
    """,
    "make_fx": """
        from torch.fx.experimental.proxy_tensor import make_fx
        result = make_fx(model)(other).code
    """,
    "fake tensors": """
        with torch._subclasses.FakeTensorMode():
            fake = build()[0](torch.randn(7, 1, 16))
            fake.sum().backward()
        result = fake.shape
    """,
    "compile": """
        update(torch.compile(lambda x: model(x).square().mean(), backend="eager")(x))
    """,
}

TRANSFORMS = {
    "linearize": """
        result = torch.func.linearize(model.eval(), other)[1](other)
    """,
    "jvp": """
        result = torch.func.jvp(model.eval(), (other,), (other,))
    """,
    "jvp inside a forward": """
        net = Apply(lambda x: sum(torch.func.jvp(model.eval(), (x,), (x,))).tanh(), model)
        update(net(x).square().mean())
    """,
    "dual numbers": """
        with torch.autograd.forward_ad.dual_level():
            output = model(torch.autograd.forward_ad.make_dual(x, x))
            result = torch.autograd.forward_ad.unpack_dual(output).tangent
        update(result.square().mean())
    """,
    "gradients for each sample": """
        loss = lambda weights, x: torch.func.functional_call(model.eval(), weights, x[None]).sum()
        result = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), other)
    """,
    "a vectorized Jacobian": """
        result = torch.autograd.functional.jacobian(model, other, vectorize=True)
    """,
    "vmap over backward": """
        output = model(other.requires_grad_())
        pull = lambda row: torch.autograd.grad(output, other, row, retain_graph=True)
        result = torch.vmap(pull)(torch.randn(3, 5, 4))
    """,
    "batched gradients of a large loss": """
        net, ids = language_model()
        loss = F.cross_entropy((raw := net(ids)).float(), ids)
        result = torch.autograd.grad(loss, net[0].weight, torch.tensor([1.0, 3.0]), is_grads_batched=True)
    """,
    "a gradient penalty": """
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        update(slope.square().mean())
    """,
}

WATCHING = {
    "a FLOP counter": """
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            train(1)
        result = counter.get_total_flops()
    """,
    "a FLOP counter around backward": """
        from torch.utils.flop_counter import FlopCounterMode
        loss = model(x).sum()
        with FlopCounterMode(display=False) as counter:
            update(loss)
        result = counter.get_total_flops()
    """,
    "a mode that logs": """
        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result.append(str(func))
                return func(*args, **kwargs or {})
        result = []
        with Log():
            train(2)
    """,
    "the profiler": """
        with torch.profiler.profile() as profiler:
            train(1)
        result = "aten::addmm" in {event.name for event in profiler.events()}
        del profiler
    """,
    "hooks": """
        result = []
        model[4].register_forward_hook(lambda _, inputs, output: result.append(output.sum().item()))
        model[5].register_full_backward_hook(lambda _, into, out: result.append(into[0].sum().item()))
    """,
    "a hook that keeps one of two gradients": """
        result, hidden = [], model(x)
        branch = hidden.view_as(hidden)
        branch.register_hook(result.append)
        update(hidden.sin().sum() + branch.cos().sum())
    """,
    "a step hook that sets the rate": """
        def halve(optimizer, *_): optimizer.param_groups[0]["lr"] /= 2
        opt.register_step_post_hook(halve)
    """,
}

OBJECTS = {
    "deleting the model": """
        weight = weakref.ref(model[0].weight)
        del model, opt
        gc.collect()
        result = weight() is None
        model, opt = build()
    """,
    "copying and pickling": """
        twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        result = twin.state_dict(), sorted(vars(twin)), vars(twin[0].weight)
    """,
    "swapping weights": """
        opt.zero_grad()
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(weight.detach() / 2))
    """,
    "a module whose __getattr__ raises KeyError": """
        class Scale(nn.Module):
            def __getattr__(self, name): return {"factor": 2}[name]
            def forward(self, x): return x * self.factor
        update(Scale()(model(x)).sum())
    """,
    "a weight that is used twice": """
        table = nn.Embedding(20_000, 64)
        for _ in range(2):
            table.zero_grad()
            (table(y) * table(y + 1)).sum().backward()
        result = table.weight.grad[:8].clone()
    """,
    "validating in inference mode": """
        for _ in range(6):
            output = model.train()(x)
            update(model(x).square().mean())
            with torch.inference_mode():
                output = model.eval()(x)
        result = output.clone()
    """,
    "a running average": """
        result = [each.detach().clone() for each in model.parameters()]
        for _ in range(3):
            torch._foreach_lerp_(result, [each.detach() for each in model.parameters()], 0.1)
            update(model(x).square().mean())
    """,
}

CHANGES_BEFORE_BACKWARD = {
    "a refilled input": """
        net, loss = Apply(lambda x: model(x / 255), model), 0
        for _ in range(3):
            loss = loss + net(x).square().mean()
            x.normal_()
        update(loss)
    """,
    "an input that NumPy refills": """
        array = x.numpy().copy()
        loss = model(torch.from_numpy(array)).square().mean()
        array *= 3
        update(loss)
    """,
    "an input that is smaller than what is made of it": """
        net = Apply(lambda x: model(x.repeat(1, 1, 2)[..., 8:24] + 1), model)
        loss = net(x).square().mean()
        x.numpy()[:] = 1
        update(loss)
    """,
    "a queue": """
        queue = torch.randn(4, 8192)
        loss = Apply(lambda x: model(x[:64]) @ queue.clone(), model)(x).square().mean()
        queue[:, :16] = 0
        update(loss)
    """,
    "a clamped bias": """
        loss = model(x).square().mean()
        with torch.no_grad():
            model[4][0].bias.clamp_(0, 1)
        update(loss)
    """,
    "a bias that NumPy writes": """
        loss = model(x).square().mean()
        model[4][0].bias.detach().numpy()[:] = 0
        update(loss)
    """,
    "a teacher's weights": """
        teacher = nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 4)).requires_grad_(False)
        loss = Apply(lambda x: model(x) * teacher(x[:, 0]), model)(other).sum()
        for each in teacher.parameters():
            each.mul_(0.9)
        update(loss)
    """,
    "a fused update": """
        loss, fused = model(x).square().mean(), torch.optim.Adam(model.parameters(), 0.1, fused=True)
        fused.step()
        update(loss)
    """,
    "the number of threads": """
        loss = Apply(lambda x: (model(x).repeat(64, 1).view(2, -1).sum(1, True) * 1e-3).sin(), model)(x).sum()
        torch.set_num_threads(2)
        update(loss)
        torch.set_num_threads(1)
    """,
    "fails: an input that autograd saved": """
        loss = model(x).sum()
        x.zero_()
        update(loss)
    """,
}

VALUES = {
    "eigenvalues and singular values": """
        weight = model[4][0].weight.detach()
        result = torch.linalg.eigvalsh(weight @ weight.T), torch.linalg.svdvals(weight), weight.norm("nuc")
    """,
    "a product that broadcasts one matrix": """
        result = torch.randn(16, 1, 512) @ torch.randn(1, 512, 512)
    """,
    "assigning to the logits' data": """
        net, ids = language_model()
        logits = net(ids).float()
        logits.data = logits.data.clamp(-1, 1)
        F.cross_entropy(logits, ids).backward()
        result = logits[:2].clone(), gradients(net)
    """,
    "a softmax in NumPy on the logits": """
        net, ids = language_model(torch.float32)
        loss = F.cross_entropy(logits := net(ids), ids)
        np.exp(logits.detach().numpy(), out=logits.detach().numpy())
        loss.backward()
        result = gradients(net)
    """,
    "editing the 16-bit logits after backward": """
        net, ids = language_model()
        logits = (raw := net(ids)).float()
        F.cross_entropy(logits, ids).backward()
        raw.detach().div_(0.7)
        result = logits.mean()
    """,
    "fails: a label out of range": """
        net, ids = language_model()
        F.cross_entropy(net(ids).float(), ids + 2000)
    """,
}

PROGRAMS = EXPORTING | TRANSFORMS | WATCHING | OBJECTS | CHANGES_BEFORE_BACKWARD | VALUES
