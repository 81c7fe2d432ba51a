"""Finds a leak during a run: a `Trend` shows growth, and comparing what variables hold shows where."""

import ast
import dis
import math
import re
import sys
import traceback
from collections import ChainMap, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from torch import nn

from torchdebug._introspect.layer_names import as_expression
from torchdebug._introspect.peek import is_a, peek
from torchdebug._introspect.source import source_of
from torchdebug._torch_private.graph import next_number
from torchdebug._util.interpreter import is_library_file, read_locals
from torchdebug._util.oom import out_of_memory
from torchdebug._util.sizes import KIB
from torchdebug.memory.census import Deadline
from torchdebug.memory.holders import Attribution
from torchdebug.memory.meter import CpuMeter, Meter
from torchdebug.memory.scopes import RootSet, locals_of, scopes_of
from torchdebug.memory.trend import Rise, StepEnd, Trend
from torchdebug.reports.finding import Leak
from torchdebug.reports.memory import Role

_SURVEY_SECONDS = 1.0
_LEAST_RATE = KIB
_LEAST_UNEXPLAINED_RATE = 64 * KIB
_LEAST_UNEXPLAINED_SAMPLES = 16
_SCALAR = 64  # A tensor of up to this many bytes counts as a number, such as a loss.
_BLOCK = 512  # What a GPU's allocator gives even to a scalar.
_NODE = 540  # The host memory of an autograd node, measured as an average over a transformer layer.
_LEAST_SAMPLES_IF_CUT_SHORT = 8
_CAPACITY = re.compile(r"_?(?:capacity|max_?(?:len|length|size)|buffer_size)")
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate", "hstack", "vstack"})


class _Variable(NamedTuple):
    name: str
    function: str


@dataclass
class _Held:
    size: int = 0
    storages: int = 0
    nodes: list[int] = field(default_factory=list)
    """The sequence numbers of the autograd nodes that it keeps alive."""


class _Suspect(NamedTuple):
    variable: _Variable
    kind: Literal["graphs", "nodes", "tensors", "unknown"]
    host_rate: float = 0
    is_bounded: bool = False


class LeakWatch:
    """Call `record` at the end of steps, from the thread that trains, and `verdict` when the run is over.

    A survey finds what each variable holds. One is made at the first and eighth records and at the end. While
    memory grows, also each time the count doubles, to catch the locals of a function before it returns.
    """

    def __init__(self, namespace: Mapping[str, Any], meter: Meter) -> None:
        self._namespace = namespace
        self._meter = meter
        self._trend = Trend()
        self._first = StepEnd(0, 0, 0)
        self._last = self._first
        self._baseline: dict[_Variable, _Held] = {}
        self._suspect: _Suspect | None = None
        self._extended: set[str] = set()
        self._has_fallen = False
        self._before_fall: tuple[StepEnd, Rise | None] | None = None

    def record(self, step: int, allocated: int) -> None:
        """Note the memory at the end of a step. Steps count from 1, and some may be skipped."""
        # A leak in a function's local vanishes on return, before its last step ends. Remember the trend from
        # before that fall. A second fall means that the function is an epoch, which cleans up after itself.
        halfway_up = (self._first.allocated + self._last.allocated) / 2
        has_fallen = self._suspects_a_local() and allocated < halfway_up
        self._before_fall = (self._last, self._rise()) if has_fallen and not self._has_fallen else None
        self._has_fallen |= has_fallen
        self._last = StepEnd(step, allocated, next_number())
        self._trend.add(self._last)
        count = self._trend.count
        is_power_of_two = count.bit_count() == 1
        if count == 1:
            self._first = self._last
            self._baseline = self._survey(None, Deadline(_SURVEY_SECONDS))
            self._extended = {name for frame in _stack() for name in _extended_in(frame.f_code)}
        elif is_power_of_two and (count == 8 or self._suspect or self._rise()):
            self._investigate(None, keep_suspect=False)

    def verdict(
        self, *, limit: int | None = None, transient: int = 0, error: BaseException | None = None
    ) -> Leak | None:
        """The leak, if there is one.

        `transient` is how far a step's peak lies above its end. `error` is what ended the run, if anything
        did: the variable may be a local of one of its frames.
        """
        has_run_out = error is not None and out_of_memory(error) is not None
        # A step that was cut short holds its activations, which in a short run would pass for growth.
        is_cut_short = error is not None and not has_run_out
        if self._trend.count < (_LEAST_SAMPLES_IF_CUT_SHORT if is_cut_short else 3):
            return None
        self._investigate(error, keep_suspect=self._suspects_a_local())
        if self._suspect is None or (self._suspect.is_bounded and not has_run_out):
            return None
        variable, kind, rate, _ = self._suspect
        last = self._last
        rise = self._rise()
        if self._before_fall and next_number() == last.next_node:  # No unrecorded step came after it.
            last, rise = self._before_fall
        meter = self._meter
        used = last.allocated + transient
        if kind == "nodes":
            meter = CpuMeter()
            limit = None
            used = meter.resident_size()
        elif rise:
            rate = rise.rate
        else:
            return None
        capacity = limit or meter.capacity() - meter.other_processes()
        # This step may have passed already, if tensors have been moved to the host.
        full_at_step = max(1, last.step + math.floor((capacity - used) / rate) + 1)
        return Leak(meter.name, round(rate), kind, variable.name, variable.function, capacity, full_at_step)

    def _suspects_a_local(self) -> bool:
        return self._suspect is not None and bool(self._suspect.variable.function)

    def _rise(self) -> Rise | None:
        rise = self._trend.rise()
        return rise if rise and rise.rate >= _LEAST_RATE else None

    def _steps_watched(self) -> float:
        """Count the steps since the first record. Unrecorded last ones are inferred from their nodes."""
        recorded = self._last.step - self._first.step
        nodes = self._last.next_node - self._first.next_node
        nodes_by_now = next_number() - self._first.next_node
        return recorded * max(1, nodes_by_now / nodes) if nodes else recorded

    def _investigate(self, error: BaseException | None, keep_suspect: bool) -> None:
        """Survey the variables and choose the suspect. With `keep_suspect`, finding none keeps the last."""
        deadline = Deadline(_SURVEY_SECONDS)
        survey = self._survey(error, deadline)
        rise = self._rise()
        earlier = self._suspect
        found = (rise and self._grower(survey, rise)) or self._graph_keeper(survey)
        if found and found.kind == "tensors":
            # The code that trims a buffer is on the stack only while its loop runs, so that is remembered.
            was_bounded = earlier is not None and earlier.variable == found.variable and earlier.is_bounded
            found = found._replace(is_bounded=was_bounded or _is_bounded(found.variable, self._namespace))
        if found:
            self._suspect = found
        elif not keep_suspect and not (earlier and deadline.was_hit):
            self._suspect = self._unexplained(survey, rise) if rise else None

    def _survey(self, error: BaseException | None, deadline: Deadline) -> dict[_Variable, _Held]:
        failed = traceback.walk_tb(None if error is None else error.__traceback__)
        frames = dict.fromkeys([*_stack(), *(frame for frame, _ in failed)])
        scopes = [*scopes_of(self._namespace), *locals_of(frames), RootSet({}, barred=(error,))]
        # In `hidden = f(hidden); loss = g(hidden)` it is the earlier tensor that carries the graph along.
        attribution = Attribution(scopes, deadline, earliest_graph_first=True)
        survey: defaultdict[_Variable, _Held] = defaultdict(_Held)
        for (who, device), holding in attribution.holdings.items():
            if device == self._meter.name:
                for name in {who.name, who.variable}:
                    held = survey[_Variable(name, who.function)]
                    held.size += holding.sizes[Role.GRAPHS] + holding.sizes[Role.OTHER]
                    held.storages += holding.storages
        for who, graph in attribution.graphs.items():
            for name in {who.name, who.variable}:
                survey[_Variable(name, who.function)].nodes += graph.numbers
        return dict(survey)

    def _grower(self, survey: dict[_Variable, _Held], rise: Rise) -> _Suspect | None:
        """The variable that accumulates at the rate closest to the device's, under its most specific name."""
        steps = self._steps_watched()
        scores = {}
        for variable, held in survey.items():
            before = self._baseline.get(variable, _Held())
            growth = held.size - before.size
            added = held.storages - before.storages
            if held.nodes and min(held.nodes) >= self._last.next_node:
                continue  # It is from the step that was cut short, and has outlived nothing.
            if added >= 2:
                accumulates = growth > _SCALAR * added
            else:  # One tensor that got larger: either `torch.cat` extends it, or it is only a batch.
                # Has it grown about as fast as the number of steps, or faster?
                in_proportion = 0 < before.size * self._last.step <= 1.2 * held.size * self._first.step
                # An attribute may be extended by a method, whose code is not on the stack.
                # It is taken for a long batch if it has grown much faster.
                has_jumped = held.size > 2 * before.size * (1 + steps / self._first.step)
                may_be_extended = "." in variable.name and not has_jumped
                words = re.findall(r"\w+", variable.name)
                is_extended = may_be_extended or not self._extended.isdisjoint(words)
                accumulates = in_proportion and is_extended
            if accumulates and 4 * growth >= rise.size:
                mismatch = abs(math.log(growth / (rise.rate * steps)))
                scores[variable] = mismatch - _preference(variable)
        if not scores:
            return None
        variable = min(scores, key=scores.__getitem__)
        return _Suspect(variable, "graphs" if survey[variable].nodes else "tensors")

    def _graph_keeper(self, survey: dict[_Variable, _Held]) -> _Suspect | None:
        """The variable with the most nodes among those whose graphs span the run. No meter sees nodes."""
        samples = self._trend.samples
        if len(samples) < 4:
            return None
        early = samples[len(samples) // 4].next_node
        late = samples[len(samples) * 3 // 4 - 1].next_node
        keepers = {
            variable: len(held.nodes) - len(self._baseline.get(variable, _Held()).nodes)
            for variable, held in survey.items()
            if held.nodes and min(held.nodes) < early < late <= max(held.nodes)
        }
        steps = self._steps_watched()
        variable = max(keepers, key=lambda each: keepers[each] * (1 + _preference(each)), default=None)
        if variable is None or 2 * keepers[variable] < steps:
            return None
        return _Suspect(variable, "nodes", keepers[variable] * _NODE / steps)

    def _unexplained(self, survey: dict[_Variable, _Held], rise: Rise) -> _Suspect | None:
        """Report growth that no variable accounts for, if it is large, long and steady."""
        if rise.rate < _LEAST_UNEXPLAINED_RATE or self._trend.count < _LEAST_UNEXPLAINED_SAMPLES:
            return None
        lows = [sample.allocated for sample in self._trend.samples]
        is_steady = max(lows[len(lows) // 4 : len(lows) // 2]) < min(lows[len(lows) * 3 // 4 :])
        explained = _footprint(survey) - _footprint(self._baseline)
        return _Suspect(_Variable("", ""), "unknown") if is_steady and 2 * explained < rise.size else None


def _is_bounded(variable: _Variable, namespace: Mapping[str, Any]) -> bool:
    """Return whether it is a buffer that is still filling: one with a capacity, or that code trims."""
    frames = _stack()
    function_locals = [read_locals(each) for each in frames if each.f_code.co_name == variable.function]
    scope = ChainMap(*function_locals, {**namespace})
    code = as_expression(variable.name)
    try:
        expression = ast.parse(code, mode="eval")
        path = [node for node in ast.walk(expression) if isinstance(node, ast.expr)]
    except SyntaxError:  # Such as a name with an ellipsis for many items.
        path = [ast.Name(re.split(r"\W", variable.name)[0])]
    for value in (peek(node, scope) for node in path):
        parts = getattr(value, "__dict__", {}) if not is_a(value, nn.Module) else {}
        if any(is_a(each, deque) and each.maxlen for each in (value, *parts.values())):
            return True
        if any(_CAPACITY.fullmatch(name) and type(size) is int for name, size in parts.items()):
            return True
    name = re.escape(code)
    trimming = re.compile(rf"\b{name}\.pop(?:left)?\(|del {name}\[|\b{name} = {name}\[-")
    return any(trimming.search(source_of(each.f_code)) for each in frames)


def _preference(variable: _Variable) -> float:
    """A small bonus for naming a part of a variable, so that `history['train']` wins over `history`."""
    return 0 if variable.name.isidentifier() else 0.1


def _footprint(survey: dict[_Variable, _Held]) -> int:
    """Return the bytes that whole variables hold. Parts such as `history[0]` would count twice."""
    whole = (held for variable, held in survey.items() if variable.name.isidentifier())
    return sum(held.size + _BLOCK * held.storages for held in whole)


def _extended_in(code: CodeType) -> set[str]:
    """The names and keys that are on both sides of a statement such as `x = torch.cat([x, more])`."""
    if _CONCATENATIONS.isdisjoint(code.co_names):
        return set()
    extended: set[str] = set()
    value: set[str] = set()  # The words of the statement up to its last call.
    target: set[str] = set()  # Those since.
    for instruction in dis.get_instructions(code):
        # From Python 3.13 one instruction can have two names.
        words = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        target.update(word for word in words if type(word) is str)
        if instruction.opname.startswith("CALL"):
            value = value | target
            target = set()
        elif instruction.opname.startswith(("STORE_", "POP_TOP")):
            if _CONCATENATIONS & value:
                extended |= value & target
            value = set()
            target = set()
    return extended


def _stack() -> list[FrameType]:
    """The user's frames. One of ours, kept in its own locals, would hold a survey's tensors in a cycle."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if not is_library_file(frame.f_code.co_filename)]
