"""What a cell is about to do, judged from its text: only look at things, or replace some variables."""

import ast
import builtins
import re
import warnings

from IPython.core.interactiveshell import InteractiveShell

_MAGICS = re.compile(
    r"debug|debug_shell|replay|memory|tb|config|xmode|pdb|who|whos|who_ls|history|lsmagic|ls|pwd"
    r"|pinfo2?|pdef|pdoc|psource|matplotlib"
)
# Not every command: `!python train.py` needs the device's memory.
_COMMANDS = re.compile(r"\s*(nvidia-smi|free|df|du|ls|cat|head|tail|ps)\b[^;&]*")
_FUNCTIONS = re.compile(
    r"print|display|help|repr|str|format|type|len|dir|vars|isinstance|getattr|hasattr|post_mortem"
    r"|int|float|bool|list|tuple|set|dict|sorted|enumerate|zip|range|iter|next|sum|min|max|abs|round|any|all"
)
_METHODS = re.compile(
    r"size|dim|numel|element_size|stride|item|tolist|detach|cpu|numpy|unique|argmax"
    r"|min|max|mean|std|sum|norm|abs|any|all|isnan|isinf|isfinite"
    r"|keys|values|items|get|format|join|head|tail|describe|decode|batch_decode|DataFrame"
    r"|(named_)?(parameters|buffers|modules|children)|state_dict"
    r"|(max_)?memory_(allocated|reserved)|memory_summary|mem_get_info|is_available|get_device_name"
    r"|memory_report|post_mortem|explain|paused|records|grad_norms|nonfinite"
    r"|figure|subplots|plot|imshow|hist|show|title|[xy]label|legend"
)
_STATEMENTS = (ast.Expr, ast.Assign, ast.For, ast.If, ast.Import, ast.ImportFrom)


def only_looks(cell: str, shell: InteractiveShell) -> bool:
    """Return whether the cell cannot run, or calls only what is known to read values and show them."""
    tree = _parse(cell, shell)
    if tree is None:
        return True
    known = {*shell.user_ns, *vars(builtins), *_bound_in(tree)}
    for statement in tree.body:
        if _is_unknown_magic(statement, shell):
            return True  # The cell stops here.
        if not all(_is_harmless(node, known) for node in ast.walk(statement)):
            return False
    return True


def replaced_by(cell: str, shell: InteractiveShell) -> set[str]:
    """Return the names that the cell assigns or deletes, also below a cell magic."""
    while cell.lstrip().startswith("%%"):
        cell = cell.lstrip().partition("\n")[2]
    tree = _parse(cell, shell)
    return set() if tree is None else _bound_in(tree)


def _parse(cell: str, shell: InteractiveShell) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # IPython shows them when it runs the cell.
            source: str = shell.transform_cell(cell)
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _bound_in(tree: ast.Module) -> set[str]:
    names = set()
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return names


def _is_harmless(node: ast.AST, known: set[str]) -> bool:
    match node:
        case ast.Assign(value=ast.Constant()):  # `batch_size = 8` or `model = None`.
            return False
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.alias(name="*"):
            return False
        case ast.stmt():
            return isinstance(node, _STATEMENTS)
        case ast.Call():
            return _is_harmless_call(node, known)
    return True


def _is_harmless_call(call: ast.Call, known: set[str]) -> bool:
    owner = call.func
    while isinstance(owner, ast.Attribute):
        owner = owner.value
    if isinstance(owner, ast.Name) and owner.id not in known:
        return True  # It raises NameError.
    match call:
        case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [ast.Constant(str(name)), *_]):
            return bool(_MAGICS.fullmatch(name))
        case ast.Call(ast.Attribute(attr="system" | "getoutput"), [ast.Constant(str(command))]):
            return bool(_COMMANDS.fullmatch(command))
        case ast.Call(ast.Attribute(attr=name)):
            return bool(_METHODS.fullmatch(name))
        case ast.Call(ast.Name(name)):
            return name == "get_ipython" or bool(_FUNCTIONS.fullmatch(name))
    return False


def _is_unknown_magic(statement: ast.stmt, shell: InteractiveShell) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=method), [ast.Constant(str(name)), *_])):
            manager = shell.magics_manager
            if manager is None or name in getattr(manager, "lazy_magics", ()):
                return False
            if method == "run_line_magic":
                # We register `%%name` as a line magic too, only to say that it must come first.
                return name.startswith("%") or name not in manager.magics["line"]
            return method == "run_cell_magic" and name not in manager.magics["cell"]
    return False
