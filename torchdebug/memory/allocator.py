"""Changing the settings of PyTorch's GPU allocator. It must not import torch: some can only be set before.

Besides mistakes, these are refused: a change of `backend` after torch is imported, which would crash; a
setting newer than torch 2.8 before that, since only torch can check it; `max_split_size_mb` below the size of
a block that is split at that moment; and a setting that would have no effect.
"""

import difflib
import os
import re
import sys
from collections.abc import Callable

from torchdebug._util.exceptions import OptionError, UnavailableError
from torchdebug._util.sizes import MIB
from torchdebug.reports.memory import AllocatorChange

# Where both are set, the first wins outright. Torch 2.8 reads only the first.
_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_NEWER_VARIABLE = "PYTORCH_ALLOC_CONF"
_EXAMPLE = "expandable_segments:True,max_split_size_mb:512"
_COMMA_BETWEEN_SETTINGS = re.compile(r",(?![^\[]*\])")
_SETTING = re.compile(r"(\w+)[:=]([\w.]+|\[[\d:,>]+\])", re.ASCII)


def _is_switch(value: str) -> bool:
    return value in ("True", "False")


def _is_megabytes(value: str) -> bool:
    return value.isdigit() and 20 <= int(value) < 2**31


def _is_power_of_two(value: str, most: int = 2**30) -> bool:
    return value.isdigit() and int(value).bit_count() == 1 and int(value) <= most


def _is_divisions(value: str) -> bool:
    if not value.startswith("["):
        return _is_power_of_two(value)
    pairs = [pair.partition(":") for pair in value[1:-1].split(",")]  # As in [256:1,>:4].
    return all(
        (size == ">" or _is_power_of_two(size)) and (count == "0" or _is_power_of_two(count))
        for size, _, count in pairs
    )


# A mistake in the environment would make torch fail at import or first use, so values are checked here.
_KNOWN: dict[str, tuple[Callable[[str], object], str]] = {
    "backend": (lambda value: value in ("native", "cudaMallocAsync"), "native or cudaMallocAsync"),
    "expandable_segments": (_is_switch, "True or False"),
    "garbage_collection_threshold": (re.compile(r"0?\.0*[1-9]\d*").fullmatch, "a number between 0 and 1"),
    "max_non_split_rounding_mb": (_is_megabytes, "a whole number of megabytes, at least 20"),
    "max_split_size_mb": (_is_megabytes, "a whole number of megabytes, at least 20"),
    "pinned_num_register_threads": (lambda value: _is_power_of_two(value, 128), "a power of two up to 128"),
    "pinned_use_background_threads": (_is_switch, "True or False"),
    "pinned_use_cuda_host_register": (_is_switch, "True or False"),
    "release_lock_on_cudamalloc": (_is_switch, "True or False"),
    "roundup_power2_divisions": (_is_divisions, "a power of two, or a list such as [256:1,>:4]"),
}
_NATIVE_ONLY = _KNOWN.keys() - {"backend"} - {key for key in _KNOWN if key.startswith("pinned")}
_READ_ONCE = frozenset({"per_process_memory_fraction", "throw_on_cudamalloc_oom"})


def configure_allocator(settings: str) -> AllocatorChange:
    """Change settings of the GPU allocator, such as `"expandable_segments:True"`, and keep the others.

    Before torch is imported this sets `PYTORCH_CUDA_ALLOC_CONF`; afterwards it uses torch's run-time
    setter, and updates the variable for child processes. The result says which happened.

    Raises:
        ValueError: A setting is wrong, cannot take effect or would crash the process. Nothing was changed.
    """
    wanted = _parse(settings)
    for key, value in wanted.items():
        if key in _KNOWN:
            is_valid, expected = _KNOWN[key]
            if not is_valid(value):
                raise OptionError(f"{key} cannot be {value!r}: give {expected}")
    is_imported = "torch" in sys.modules
    merged = _set_at_run_time(wanted) if is_imported else _check_before_import(wanted)
    os.environ[_VARIABLE] = _joined(merged)
    if _NEWER_VARIABLE in os.environ:
        os.environ[_NEWER_VARIABLE] = _joined(merged)
    kept = {key: value for key, value in merged.items() if key not in wanted}
    return AllocatorChange(_joined(wanted), _joined(kept), at_run_time=is_imported)


def settings_in_force() -> str:
    """Return the allocator's present settings. Call it only once torch has been imported."""
    from torchdebug._torch_private.cuda import allocator_settings

    current = allocator_settings()
    return _joined(_from_environment() if current is None else _split(current))


def _check_before_import(wanted: dict[str, str]) -> dict[str, str]:
    if unknown := wanted.keys() - _KNOWN.keys():
        advice = "if it is new in your torch, import torch first so that it can check"
        raise OptionError(_unknown(min(unknown), advice))
    merged = _from_environment() | wanted
    _check_effect(wanted, merged.get("backend", "native"))
    return merged


def _set_at_run_time(wanted: dict[str, str]) -> dict[str, str]:
    import torch

    from torchdebug._torch_private.cuda import set_allocator_settings

    backend = torch.cuda.get_allocator_backend() if torch.backends.cuda.is_built() else "native"
    restart = "restart the process, and set it before `import torch` (for torchrun, in its environment)"
    if wanted.get("backend", backend) != backend:
        raise OptionError(
            f"the backend cannot change after torch is imported, as that would crash; {restart}"
        )
    if _from_environment().get("backend", backend) != backend:
        raise OptionError(f"{_VARIABLE} names a backend that torch was not imported with; {restart}")
    if not (torch.cuda.is_available() or torch.xpu.is_available()):
        raise OptionError("no CUDA device is available, so allocator settings would have no effect")
    late = wanted.keys() & _READ_ONCE
    if late and torch.cuda.is_initialized():
        raise OptionError(f"{min(late)} is read only when CUDA starts; restart, and set it before first use")
    _check_effect(wanted, backend)
    size = wanted.get("max_split_size_mb")
    if size and torch.cuda.is_initialized():
        # Short of memory, torch would take a part of such a segment for a whole one, and fail to free it.
        segments = (each for each in torch.cuda.memory_snapshot() if not each["is_expandable"])
        if any(each["total_size"] >= int(size) * MIB and len(each["blocks"]) > 1 for each in segments):
            raise OptionError(f"a larger block has been split already, so this could crash; {restart}")
    previous = _split(settings_in_force())
    # Torch applies settings up to the first that it rejects, so those that we could not check go first.
    merged = {key: wanted[key] for key in wanted.keys() - _KNOWN.keys()} | previous | wanted
    try:
        set_allocator_settings(_joined(merged))
    except UnavailableError as error:
        raise OptionError(f"{error} To change them, {restart}") from None
    except (ValueError, RuntimeError, IndexError) as error:
        set_allocator_settings(_joined(previous))
        raise OptionError(_explain_refusal(error, wanted)) from None
    return merged


def _explain_refusal(error: Exception, wanted: dict[str, str]) -> str:
    reason = str(error).partition("\n")[0].rstrip(".")
    misspelt = [key for key in wanted if key not in _KNOWN and key in reason]
    if misspelt and "unrecognized" in reason.lower():
        return _unknown(misspelt[0], f"the usual ones are {', '.join(_KNOWN)}")
    return f"torch refused it: {reason}"


def _check_effect(wanted: dict[str, str], backend: str) -> None:
    ignored = wanted.keys() & _NATIVE_ONLY
    if ignored and backend != "native":
        raise OptionError(f"{min(ignored)} has no effect with backend:{backend}; it needs backend:native")
    if wanted.get("expandable_segments") == "True" and sys.platform == "win32":
        raise OptionError("expandable_segments has no effect on Windows; try max_split_size_mb:512")


def _unknown(key: str, otherwise: str) -> str:
    close = difflib.get_close_matches(key, _KNOWN, n=1)
    advice = f"did you mean {close[0]}?" if close else otherwise
    return f"unknown allocator setting {key!r}; {advice}"


def _parse(typed: str) -> dict[str, str]:
    """Forgives spaces, `=`, lower-case `true`, and the variable's name pasted from torch's own advice."""
    text = re.sub(r"\s*([:=,\[\]])\s*", r"\1", str(typed).strip())
    text = re.sub(r"^PYTORCH_\w+=", "", text).strip("'\"")
    text = re.sub(r"\s+", ",", text)
    matches = [_SETTING.fullmatch(part) for part in _COMMA_BETWEEN_SETTINGS.split(text.rstrip(","))]
    if not all(matches):
        raise OptionError(f"{typed!r} is not a list of allocator settings: write it like {_EXAMPLE}")
    switches = {"true": "True", "false": "False"}
    return {match[1].lower(): switches.get(match[2].lower(), match[2]) for match in matches if match}


def _from_environment() -> dict[str, str]:
    return _split(os.environ.get(_VARIABLE, os.environ.get(_NEWER_VARIABLE, "")))


def _split(settings: str) -> dict[str, str]:
    parts = (part.partition(":") for part in _COMMA_BETWEEN_SETTINGS.split(settings.replace(" ", "")))
    return {key: value for key, _, value in parts if key}


def _joined(settings: dict[str, str]) -> str:
    return ",".join(f"{key}:{value}" for key, value in settings.items())
