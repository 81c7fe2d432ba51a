"""The module calls that a traceback passes through, found from its frames alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import CodeType, FrameType

from torch import nn

from torchdebug._introspect.frames import Frame, frames_of, shown_chain
from torchdebug._introspect.module_paths import (
    ROOT,
    Route,
    class_name,
    forward_code,
    modules_along,
    routes_taken,
    routes_to,
    words_of_call,
)
from torchdebug._introspect.peek import is_a
from torchdebug._introspect.scripted import is_scripted, scripted_path
from torchdebug._introspect.source import is_raising
from torchdebug._torch_private import module_calls as torch_calls
from torchdebug._torch_private.frames import is_graph, traced_call, uncompiled
from torchdebug._torch_private.module_calls import children_of, is_module
from torchdebug._torch_private.module_names import COMPILER
from torchdebug._util.text import plain_message
from torchdebug.errors.graph import FailedBackward
from torchdebug.errors.losses import is_in_loss_function
from torchdebug.errors.variables import Variables

_NOT_CALLS = frozenset({"__getattr__", "__getattribute__", "__setattr__", "__getitem__", "__delattr__"})


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a module's method that was in progress when an error was raised."""

    module: nn.Module
    method: str
    route: Route
    """From the outermost module, or from the model that the calling code took it from."""
    arguments: dict[str, object] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()
    """Those from this call down to the next one. Empty inside compiled or scripted code."""
    caller: Frame | None = None
    other_paths: tuple[str, ...] = ()
    """Where a module is shared, the other routes that the call may have taken."""
    hook: str | None = None
    """`forward hook NAME`, if the error came through one."""

    @property
    def path(self) -> str:
        return self.route.path or ROOT

    @property
    def title(self) -> str:
        """The class and the method, such as `Linear.forward`."""
        return f"{class_name(self.module)}.{self.method}"

    @property
    def first_argument(self) -> object:
        return next(iter(self.arguments.values()), None)

    @property
    def frame(self) -> FrameType | None:
        """The live frame of the method itself; failing that, the innermost one of this call."""
        own = [frame for frame in self.frames if frame.receiver is self.module]
        named = [frame for frame in own if frame.code.co_name == self.method]
        if named:
            return named[0].live
        return own[-1].live if own else None


def failing_module(error: BaseException) -> str | None:
    """The path of the module at fault; in backward, of the one nearest to the failing operation."""
    origin, frames = origin_of(error)
    if calls := calls_in(origin, frames):
        return path_at_fault(calls)
    backward = FailedBackward.of(origin, frames, Variables(frames))
    return backward.location.path if backward and backward.location else None


def failed_in_loss(error: BaseException) -> bool:
    origin, frames = origin_of(error)
    backward = FailedBackward.of(origin, frames, Variables(frames))
    return backward.is_in_loss if backward else is_in_loss_function(frames)


def path_at_fault(calls: Sequence[ModuleCall]) -> str | None:
    """Return the path of the innermost call. A module that is still being built has no path."""
    return next((call.path for call in reversed(calls) if call.method != "__init__"), None)


def module_at_fault(calls: Sequence[ModuleCall]) -> nn.Module | None:
    """Return the module whose path `path_at_fault` gives."""
    return next((call.module for call in reversed(calls) if call.method != "__init__"), None)


def origin_of(error: BaseException) -> tuple[BaseException, list[Frame]]:
    """The error from torch that `error` merely passes on, if any, with every frame that led to it."""
    frames = frames_of(error.__traceback__)
    for cause in shown_chain(error)[1:]:
        inner = frames_of(cause.__traceback__)
        is_passed_on = error.__cause__ is cause or not frames or is_raising(frames[-1])
        is_from_torch = is_a(cause, RuntimeError) or any(frame.library == "torch" for frame in inner)
        if not (inner and is_passed_on and is_from_torch):
            break
        # A cause's own traceback starts at the frame that caught it.
        caught = next((index for index, frame in enumerate(frames) if frame.live is inner[0].live), 0)
        error = cause
        frames = frames[:caught] + inner
    return error, frames


def calls_in(error: BaseException, frames: Sequence[Frame]) -> list[ModuleCall]:
    """Return the module calls that `frames` pass through, outermost first."""
    calls: list[ModuleCall] = []
    known: dict[tuple[int, int], list[Route]] = {}
    for module, start, end in _split(frames):
        own = tuple(frames[start:end])
        method = _method(module, own)
        caller = _caller(frames, start)
        if method == "__init__":  # It gets its name only once it has been built.
            routes = [Route("(being built)")]
        elif not calls or calls[-1].method == "__init__":
            routes = [_outermost_route(module, frames[:start])]
        else:
            routes = _routes(module, calls, known)
            routes = routes_taken(routes, caller) if caller else routes
        arguments = _arguments(module, method, own)
        if len(routes) > 1:
            routes = _in_sequence(routes, calls[-1], arguments)
        hooks = (torch_calls.running_hook(outer.live, inner.live) for outer, inner in pairwise(own))
        others = tuple(route.path for route in routes[1:])
        hook = next(filter(None, hooks), None)
        calls.append(ModuleCall(module, method, routes[0], arguments, own, caller, others, hook))
    if isinstance(error, RecursionError):  # Where the stack happened to run out is of no interest.
        turns = Counter(id(call.module) for call in calls)
        while max(turns.values(), default=0) > 1 and turns[id(calls[-1].module)] == 1:
            calls.pop()
    return [*calls, *_frameless_calls(calls[-1] if calls else None, error, frames)]


def _split(frames: Sequence[Frame]) -> list[tuple[nn.Module, int, int]]:
    """Return each called module, with the indices of its call's first frame and of the next call's."""
    starts: list[tuple[nn.Module, int]] = []
    has_begun = False  # Whether the latest call is past torch's wrappers, so that more start a new call.
    is_compiled = False
    for index, frame in enumerate(frames):
        module = frame.receiver
        is_compiled = is_compiled or frame.runs(COMPILER)
        if not is_module(module) or frame.code.co_name in _NOT_CALLS or (is_compiled and is_graph(module)):
            continue
        is_plumbing = torch_calls.is_plumbing(frame.live)
        is_new = not starts or module is not starts[-1][0]
        if is_new or (has_begun and is_plumbing and not torch_calls.runs_hooks(frame.live)):
            starts.append((module, index))
            has_begun = False
        has_begun = has_begun or not is_plumbing or torch_calls.is_call(frame.live)
    ends = [start for _, start in starts[1:]] + [len(frames)]
    return [(module, start, end) for (module, start), end in zip(starts, ends, strict=False)]


def _method(module: nn.Module, frames: Sequence[Frame]) -> str:
    if any(torch_calls.is_call(frame.live) for frame in frames):
        return "forward"
    codes = [frame.code for frame in frames if frame.receiver is module]
    # A decorator's wrapper has `self` too, but it is a nested function.
    methods = (code for code in codes if f"<locals>.{code.co_name}" not in code.co_qualname)
    return next(methods, codes[0]).co_name


def _caller(frames: Sequence[Frame], start: int) -> Frame | None:
    """The frame whose code names the module. Wrappers such as `checkpoint` are passed over."""
    before = (frames[index] for index in range(start - 1, -1, -1))
    return next((frame for frame in before if frame.library != "torch" or is_module(frame.receiver)), None)


def _outermost_route(module: nn.Module, before: Sequence[Frame]) -> Route:
    """Return the outermost called module's route in a larger model, or else the empty route.

    It has one if the code says `model.encoder(x)`, or if backward is recomputing a checkpointed block.
    """
    caller = _caller(before, len(before))
    is_recomputed = any(frame.runs("torch.autograd") for frame in before)
    words = words_of_call(caller) if caller else set()
    if caller is None or not (is_recomputed or len(words) > 1):
        return Route("")
    for name, model in Variables(before).names.models.items():
        if (is_recomputed or name.rpartition(".")[2] in words) and (routes := routes_to(module, model)):
            return routes_taken(routes, caller)[0]
    return Route("")


def _routes(
    module: nn.Module, outer: Sequence[ModuleCall], known: dict[tuple[int, int], list[Route]]
) -> list[Route]:
    """Return the routes to `module` through the innermost of the `outer` calls that holds it."""
    if again := next((call for call in outer if call.module is module), None):
        return [again.route]
    for call in reversed(outer):
        key = id(call.module), id(module)
        if key not in known:
            known[key] = routes_to(module, call.module)
        if known[key]:
            return [call.route.then(route) for route in known[key]]
    return [outer[-1].route.then(Route(f"<{class_name(module)}>", registered=False))]


def _in_sequence(routes: list[Route], parent: ModuleCall, arguments: dict[str, object]) -> list[Route]:
    """Narrow a shared module's routes in a `Sequential`, where only the first gets the parent's own input."""
    if not is_a(parent.module, nn.Sequential) or not arguments or not parent.arguments:
        return routes
    direct = [parent.route.then(Route(name)) for name in children_of(parent.module)]
    is_first = next(iter(arguments.values())) is parent.first_argument
    possible = direct[:1] if is_first else direct[1:]
    return [route for route in routes if route in possible] or routes


def _arguments(module: nn.Module, method: str, frames: Sequence[Frame]) -> dict[str, object]:
    own = (frame for frame in frames if frame.code.co_name == method and frame.receiver is module)
    body = next(own, None)
    call = next((frame for frame in frames if torch_calls.is_call(frame.live)), None)
    if call:
        positional, keywords = torch_calls.call_arguments(call.live)
        return _named(body.code if body else forward_code(module), positional) | keywords
    if body is None:
        return {}
    count = body.code.co_argcount + body.code.co_kwonlyargcount
    return {name: body.locals[name] for name in body.code.co_varnames[1:count] if name in body.locals}


def _named(code: CodeType | None, values: Sequence[object]) -> dict[str, object]:
    """Key a method's positional arguments by the names of its parameters."""
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return {
        names[index] if index < len(names) else f"args[{index}]": value for index, value in enumerate(values)
    }


def _frameless_calls(
    last: ModuleCall | None, error: BaseException, frames: Sequence[Frame]
) -> list[ModuleCall]:
    """The calls inside compiled or scripted code, which leave no frames."""
    if last and is_scripted(last.module):
        path = scripted_path(last.module, plain_message(error))
        along = modules_along(last.module, path)
        return [ModuleCall(module, "forward", last.route.then(Route(inner))) for inner, module in along]
    inner_frames = last.frames if last else frames
    traced = traced_call([(frame.live, frame.line) for frame in inner_frames])
    if traced is None:
        return []
    # A compiled function that is no module's `forward` gets its model from a variable.
    roots = [last.module] if last else Variables(frames).names.models.values()
    for root in roots:
        path = Route(uncompiled(root)[0]).then(Route(traced.path)).path
        parts = [] if last else [("", root)]
        parts += modules_along(root, path)
        if parts and parts[-1][0] == path and is_a(parts[-1][1], traced.kind):
            start = last.route if last else Route("")
            *outer, call = [ModuleCall(part, "forward", start.then(Route(inner))) for inner, part in parts]
            # The operation's first operand is the module's input only in a layer of torch's own.
            inputs = traced.operands[:1] if traced.kind.__module__.startswith("torch.nn.") else ()
            return [*outer, replace(call, arguments=_named(forward_code(call.module), inputs))]
    return []
