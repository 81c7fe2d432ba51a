"""Which cell a file name stands for."""


def cell_number(shell: object, filename: str) -> int | None:
    """The public `format_code_name` is missing from IPython 7."""
    numbers: dict[str, int] = getattr(getattr(shell, "compile", None), "_filename_map", {})
    return numbers.get(filename)
