"""Random programs of views, in-place writes, randomness and scopes: the same bits, or a clear error."""

import contextlib

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recompute.test_scope import raw
from torchdebug import gradient_checkpoint_scope
from torchdebug.recompute.planner import CallShape, Planner
from torchdebug.recompute.policy import Policy
from torchdebug.recompute.scope import open_scope

SIZE = 8


def quietly(write):
    def run(a, b):
        with torch.no_grad():
            write(a, b)
        return a

    return run


def write_row(a, b):
    a[1] = b[2] * 2
    return a


OPERATIONS = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "matmul": lambda a, b: (a @ b) / SIZE,
    "sin": lambda a, b: a.sin(),
    "tanh": lambda a, b: a.tanh(),
    "norm": lambda a, b: F.layer_norm(a, [SIZE]),
    "cat": lambda a, b: torch.cat([a[:3], b[3:]]),
    "transpose": lambda a, b: a.t(),
    "expand": lambda a, b: a[2].expand(SIZE, SIZE),
    "reshape": lambda a, b: a.reshape(-1).view(SIZE, SIZE),
    "detach": lambda a, b: a.detach(),
    "double": lambda a, b: a.double().cos().float(),
    "dropout": lambda a, b: F.dropout(a, 0.3),
    "rrelu": lambda a, b: F.rrelu(a, training=True),
    "noise": lambda a, b: a + torch.randn_like(a),
    "fresh": lambda a, b: torch.rand(SIZE, SIZE),
    "add_": lambda a, b: a.add_(b * 0.5),
    "relu_": lambda a, b: a.relu_(),
    "t_": lambda a, b: (a * 1).t_(),
    "scale a slice": lambda a, b: a[:, :3].mul_(2).sum() + a,
    "write a row": write_row,
    "dropout_": lambda a, b: F.dropout(a, 0.3, inplace=True),
    "out=": lambda a, b: torch.add(a.detach(), 1, out=torch.empty(SIZE, SIZE)),
    "no_grad write": quietly(lambda a, b: a.mul_(1.5)),
    "data write": lambda a, b: (a.data.mul_(0.5), a)[1],
    "numpy write": lambda a, b: (a.detach().numpy().__imul__(0.5), a.cos())[1],
}

instructions = st.tuples(
    st.sampled_from(sorted(OPERATIONS)), st.integers(0, 4), st.integers(0, 4), st.integers(0, 4)
)
programs = st.lists(
    st.tuples(st.booleans(), st.lists(instructions, min_size=1, max_size=14)), min_size=1, max_size=4
)


def execute(program, scope):
    torch.manual_seed(0)
    leaves = [torch.randn(SIZE, SIZE, requires_grad=True) for _ in range(3)]
    outer = [torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)]
    registers = [leaf * 1 for leaf in leaves] + outer
    for is_scoped, block in program:
        with scope() if is_scoped else contextlib.nullcontext():
            for name, first, second, target in block:
                registers[target] = OPERATIONS[name](registers[first], registers[second])
    loss = sum(register.sum() for register in registers) + sum(leaf.sum() for leaf in leaves)
    del registers
    loss.backward()
    return [raw(tensor) for tensor in (loss, *outer, *(leaf.grad for leaf in leaves), torch.get_rng_state())]


def outcome(program, scope):
    try:
        return execute(program, scope)
    except RuntimeError as error:
        return str(error)


def planned_scope():
    """A plan under pressure at every other look, so that some results are kept and some dropped."""
    looks = iter(range(10**9))
    planner = Planner(lambda: 2**20 * (next(looks) % 5 == 4), lambda _: 2**19, lambda: None)
    call = CallShape("any", ())
    planner.wants_scope(call, lambda: 0)
    planner.learn(2**21, 0)

    def scope():
        planner.wants_scope(call, lambda: 0)
        return open_scope(planner)

    return scope


@settings(max_examples=400)
@given(programs, st.sampled_from(["public", "all", "fit"]))
def test_bit_identical_or_a_clear_error(program, kind):
    scope = {
        "public": gradient_checkpoint_scope,
        "all": lambda: open_scope(Policy()),
        "fit": planned_scope(),
    }[kind]
    expected, actual = outcome(program, contextlib.nullcontext), outcome(program, scope)
    if isinstance(expected, str):
        assert isinstance(actual, str), expected
    elif isinstance(actual, str):
        assert "--checkpoint off" in actual
    else:
        assert actual == expected
