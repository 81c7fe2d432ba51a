"""Situations in which a checkpoint scope must match plain autograd bit for bit.

Each takes the scope, or `contextlib.nullcontext`, and returns the tensors to compare.
"""

import contextlib
import copy
import ctypes
import gc
import io
import re
import threading
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = []
MUTATION_ERROR = re.compile(r"modified|mutated|in-?place", re.I)


def case(fn=None, *, may_refuse=False):
    """may_refuse: a RuntimeError that names the mutation is as good as the right answer."""

    def add(fn):
        fn.may_refuse = may_refuse
        CASES.append(fn)
        return fn

    return add(fn) if fn else add


def inside(scope, fn, *args):
    with scope():
        return fn(*args)


def leaves(n=3, shape=(8, 16)):
    return [torch.randn(shape, requires_grad=True) for _ in range(n)]


def finish(y, *owners):
    """Backward from y; returns the loss, then gradients and buffers of the tensors/modules given."""
    loss = y.float().sin().sum()
    del y
    loss.backward()
    out = [loss]
    for o in owners:
        out += [p.grad for p in o.parameters()] + list(o.buffers()) if isinstance(o, nn.Module) else [o.grad]
    return out


def simple(scope, body):
    """x = body(a, b) inside the scope, x * c after it."""
    a, b, c = leaves()
    return finish(inside(scope, body, a, b) * c, a, b, c)


def module(scope, m, x, pick=lambda y: y):
    return finish(inside(scope, lambda x: pick(m(x)).tanh(), x), m, x)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.3), nn.LayerNorm(32), nn.Linear(32, 16))


def watch(t):
    return weakref.ref(t.untyped_storage())


def expect_freed(scope, ref):
    assert scope is contextlib.nullcontext or ref() is None, "the storage is still alive"


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        sq = x * x
        ctx.save_for_backward(x, sq)
        return sq * x

    @staticmethod
    def backward(ctx, g):
        x, sq = ctx.saved_tensors
        return g * (2 * sq + x * x)


# ---- the promise: not stored
def consumed_after(scope, consume):
    a, b, c = leaves()
    x = inside(scope, torch.add, a, b)
    y, ref = consume(x, c), watch(x)
    del x
    expect_freed(scope, ref)
    return finish(y, a, b, c)


@case
def freed_inside(scope):
    refs = []

    def body(a, b):
        x = a + b
        refs.append(watch(x))
        return x.sin()

    a, b = leaves(2)
    y = inside(scope, body, a, b)
    expect_freed(scope, refs[0])
    return finish(y, a, b)


@case
def freed_after(scope):
    return consumed_after(scope, lambda x, c: x * c)


@case
def freed_after_via_view(scope):
    return consumed_after(scope, lambda x, c: F.linear(c, x[2:]))


@case
def freed_after_custom_function(scope):
    return consumed_after(scope, lambda x, c: Cube.apply(x) + c)


# ---- randomness
@case
def dropout(scope):
    return module(scope, mlp(), *leaves(1))


@case
def explicit_generator(scope):
    g = torch.Generator().manual_seed(5)
    return [*simple(scope, lambda a, b: a * torch.randn(a.shape, generator=g) + b), g.get_state()]


@case
def manual_seed_inside(scope):
    def body(a, b):
        x = a * torch.rand_like(a)
        torch.manual_seed(7)
        return x + b * torch.rand_like(b)

    return simple(scope, body)


@case
def rrelu(scope):  # autograd saves the noise tensor before the kernel fills it
    return simple(scope, lambda a, b: F.rrelu(a + b, training=True))


@case
def sdpa_dropout(scope):
    q, k, v = leaves(3, (2, 2, 8, 8))

    def body(q, k, v):
        x = F.scaled_dot_product_attention(q * 2, k, v, dropout_p=0.3, is_causal=True)
        return F.scaled_dot_product_attention(x, k + 1, v)

    return finish(inside(scope, body, q, k, v), q, k, v)


# ---- stateful modules
@case
def batchnorm_train(scope):
    m = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.InstanceNorm2d(4, track_running_stats=True)
    )
    return module(scope, m, *leaves(1, (4, 3, 8, 8)))


@case
def spectral_norm(scope):
    return module(scope, nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), *leaves(1))


@case
def kv_cache(scope):
    cache = [torch.randn(4, 16)]

    def body(a, b):
        cache[0] = torch.cat([cache[0], a + b])
        return (a @ cache[0].T).softmax(-1) @ cache[0]

    return simple(scope, body) + cache


@case
def lstm(scope):
    return module(scope, nn.LSTM(16, 8, 2, dropout=0.2), *leaves(1, (5, 3, 16)), lambda y: y[0])


@case
def gru(scope):
    return module(scope, nn.GRU(16, 8, 2, dropout=0.2), *leaves(1, (5, 3, 16)), lambda y: y[0])


@case
def embedding_dense_sparse_max_norm(scope):
    ms = nn.ModuleList(
        [nn.Embedding(20, 8), nn.Embedding(20, 8, sparse=True), nn.Embedding(20, 8, max_norm=1.0)]
    )
    y = inside(scope, lambda i: (ms[0](i + 1) * ms[1](i + 2) * ms[2](i)).tanh(), torch.randint(18, (4, 6)))
    return [*finish(y, ms), ms[2].weight]


# ---- mutation
@case
def inplace_inner(scope):
    return simple(scope, lambda a, b: (a + b).mul_(2).relu_().sin())


@case
def inplace_inner_views(scope):
    def body(a, b):
        x = a + b
        before = (x + 1).sin()
        x[:, :4] *= b[:, :4]
        x[0] = 3.0
        x.t_().unsqueeze_(0)
        return x[0].t().cos() + before

    return simple(scope, body)


@case
def inplace_outer(scope):
    count = torch.ones(16)

    def body(a, b):
        x = (a + count).sin()
        count.add_(1)
        count[:3].mul_(2)
        return x + (b + count).sin()

    return [*simple(scope, body), count]


@case
def inplace_outer_activation(scope):  # a block that starts with nn.ReLU(inplace=True) or `h += ...`
    a, b = leaves(2)
    return finish(inside(scope, lambda h: (h.add_(b) + 1).sin(), a * 2), a, b)


@case
def inplace_after_scope(scope):
    a, b, c = leaves()
    x = inside(scope, torch.add, a, b)
    x += 1
    y = x * c
    del x
    return finish(y, a, b, c)


def input_changed(scope, change):
    a, c = leaves(2, (256, 128))  # big enough that nobody would copy it just in case
    data = torch.randn(256, 128)
    y = inside(scope, lambda a, d: (a + d).sin(), a, data) * c
    change(data)
    return finish(y, a, c)


@case(may_refuse=True)
def input_mutated(scope):
    return input_changed(scope, lambda d: d.add_(1))


@case(may_refuse=True)
def input_mutated_via_data(scope):
    return input_changed(scope, lambda d: d.data.add_(1))


@case
def native_mutation_error_survives(scope):  # an unrelated bug must still be reported by autograd
    a, b, c = leaves()
    x = inside(scope, torch.add, a, b)
    h = c * 2
    y = h * x
    h.add_(1)
    try:
        y.sum().backward()
    except RuntimeError as e:
        return [torch.tensor(bool(MUTATION_ERROR.search(str(e))))]
    return [torch.tensor(False)]


@case
def native_mutation_error_inside(scope):  # code that fails without the scope must not pass with it
    def body(a, b):
        x = (a + b).relu()
        x += a
        return x.square().sum()

    try:
        inside(scope, body, *leaves(2)).backward()
    except RuntimeError as e:
        return [torch.tensor(bool(MUTATION_ERROR.search(str(e))))]
    return [torch.tensor(False)]


@case
def raw_pointer_kernel(scope):  # how Triton kernels and C extensions write: unseen by the dispatcher
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            src, out = x * 2, torch.zeros_like(x)
            ctypes.memmove(out.data_ptr(), src.data_ptr(), src.nbytes)
            return out

        @staticmethod
        def backward(ctx, g):
            return g * 2

    return simple(scope, lambda a, b: Double.apply(a + b).sin())


@case
def numpy_write_inside(scope):
    def body(a, b):
        mask = torch.ones(8, 16)
        mask.numpy()[::2] = 0
        return (a * mask + b).sin()

    return simple(scope, body)


# ---- autograd features
@case
def retain_graph_twice(scope):
    m, (x,) = mlp(), leaves(1)
    y = inside(scope, m, x)
    y.square().sum().backward(retain_graph=True)
    return finish(y, m, x)


@case
def double_backward(scope):
    m, (x,) = mlp(), leaves(1)
    (g,) = torch.autograd.grad(inside(scope, m, x).square().sum(), x, create_graph=True)
    return finish(g, m, x)


@case
def autograd_grad_partial(scope):
    a, b, c = leaves()
    u, v = inside(scope, lambda a, b: ((a + 1).sin(), F.dropout(b).cos()), a, b)
    return [*torch.autograd.grad((v * c).sum(), [b, c]), *torch.autograd.grad(u.sum(), a)]


@case
def backward_inside(scope):
    def body(a, b):
        (g,) = torch.autograd.grad(F.dropout(a * b).sin().sum(), a, create_graph=True)
        return (g + F.dropout(b)).cos()

    return simple(scope, body)


@case
def train_steps_inside(scope):
    m, (x,) = mlp(), leaves(1)
    opt = torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9)
    with scope():
        for _ in range(3):
            opt.zero_grad()
            m(x).square().mean().backward()
            opt.step()
    return list(m.parameters())


@case
def custom_function(scope):
    return simple(scope, lambda a, b: Cube.apply(a + b).sin())


@case
def no_grad_inside(scope):
    def body(a, b):
        with torch.no_grad():
            scale = (a + b).abs().amax(0)
        return (a / scale + b.detach() + b).sin()

    return simple(scope, body)


@case
def data_dependent(scope):
    def body(a, b):
        x = a + b
        n = int((x > 0).sum().item()) % 5 + 1
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return (
            x * x[x > 0.5].sin().mean() + x[rows].cos().sum(0) + x.topk(n).values.prod() * torch.tensor([0.1])
        )

    return simple(scope, body)


@case
def autocast_bf16(scope):
    m, (x,) = mlp(), leaves(1)

    def body(x):
        y = m(x)
        with torch.autocast("cpu", enabled=False):
            return (y.float() @ x.T).tanh()

    with torch.autocast("cpu", torch.bfloat16):
        y = inside(scope, body, x) @ m(x)
    return finish(y, m, x)


# ---- structure and lifetime
@case
def nested_and_siblings(scope):
    def outer(a, b):
        x = F.dropout(a + b)
        z = inside(scope, lambda x: F.dropout(x.sin() * b), x)
        return F.dropout(z * x)

    a, b, c = leaves()
    u = inside(scope, outer, a, b)
    v = inside(scope, lambda u: F.dropout(u + c), u)
    return finish(u * v, a, b, c)


@case
def same_model_twice_three_steps(scope):
    m, (x,) = mlp(), leaves(1)
    opt = torch.optim.Adam(m.parameters())
    for _ in range(3):
        opt.zero_grad()
        y = inside(scope, m, x) * inside(scope, m, x + 1)
        out = finish(y, m)
        opt.step()
    return out + list(m.parameters())


@case
def exception_then_reuse(scope):
    def broken(a, b):
        x = (a + b).sin()
        return x @ x

    try:
        simple(scope, broken)
    except RuntimeError as e:
        kept = e  # noqa: F841 (IPython keeps the last traceback too)
    return simple(scope, lambda a, b: F.dropout(a + b))


@case
def backward_on_other_thread(scope):
    m, (x,) = mlp(), leaves(1)
    box, out = [inside(scope, m, x) * x], []
    t = threading.Thread(target=lambda: out.extend(finish(box.pop(), m, x)))
    t.start(), t.join()
    return out + simple(scope, torch.mul)


@case
def torch_checkpoint_inside(scope):
    return simple(
        scope, lambda a, b: checkpoint(lambda x: F.dropout(x).sin(), a + b, use_reentrant=False).cos()
    )


@case
def torch_checkpoint_outside(scope):
    a, b, c = leaves()

    def region(a, b):
        return (inside(scope, lambda: F.dropout(a + b).sin()) * c).cos()

    return finish(checkpoint(region, a, b, use_reentrant=False), a, b, c)


@case
def save_on_cpu_inside(scope):
    def body(a, b):
        with torch.autograd.graph.save_on_cpu():
            x = (a + b).sin()
        return x.cos()

    return simple(scope, body)


@case
def save_on_cpu_outside(scope):
    a, b, c = leaves()
    with torch.autograd.graph.save_on_cpu():
        x = inside(scope, lambda: (a + b).sin())
        y = x * c
    return finish(y * x, a, b, c) + simple(scope, torch.mul)


@case
def func_grad_while_output_alive(scope):
    a, b, c = leaves()
    x = inside(scope, torch.add, a, b)
    g = torch.func.grad(lambda t: t.sin().sum())(c.detach())
    return [g, *finish(x * c, a, b, c)]


def finished_step(scope):
    m = mlp()
    inside(scope, lambda x: m(x).square().mean(), torch.randn(8, 16)).backward()
    gc.collect()
    return [p.grad for p in m.parameters()]


@case
def func_grad_after_finished_step(scope):
    return [*finished_step(scope), torch.func.grad(lambda t: t.sin().sum())(torch.ones(3))]


@case
def torch_checkpoint_after_finished_step(scope):
    out, (a,) = finished_step(scope), leaves(1)
    return out + finish(checkpoint(torch.sin, a, use_reentrant=False), a)


@case
def compile_while_output_alive(scope):
    a, b, c = leaves()
    x = inside(scope, torch.add, a, b)
    torch.compiler.reset()
    return finish(torch.compile(lambda x, c: (x * c).cos(), backend="eager", fullgraph=True)(x, c), a, b, c)


@case
def output_is_an_ordinary_tensor(scope):
    x = inside(scope, lambda: torch.randn(4, 4) + 1)
    f = io.BytesIO()
    torch.save(x, f), f.seek(0)
    return [
        torch.load(f),
        copy.deepcopy(x),
        nn.Parameter(x),
        torch.tensor(list(repr(x).encode())),
        torch.tensor(x.tolist()),
    ]


@case
def no_backward_no_leak(scope):
    m, x = mlp(), torch.randn(8, 16)
    y = inside(scope, m, x).exp()  # exp saves its own output
    refs = watch(x), watch(y)
    del x, y
    gc.collect()
    for ref in refs:
        expect_freed(scope, ref)
    return []


@case
def logged_losses_no_leak(scope):
    m, history, refs = mlp(), [], []
    for _ in range(3):
        x = torch.randn(8, 16)
        loss = inside(scope, lambda x: m(x).square().mean(), x)
        loss.backward()
        history.append(loss)
        refs.append(watch(x))
    gc.collect()
    expect_freed(scope, refs[0])
    return history


@case
def live_graph(scope):
    a, b, c = leaves()
    x = inside(scope, lambda: (a + b).sin())
    return [x, x * c]
