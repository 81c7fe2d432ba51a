"""What was done about allocator settings."""

from dataclasses import dataclass

from torchdebug.reports.parts import Part, Report, Text


@dataclass(frozen=True)
class AllocatorChange(Report):
    changed: str
    kept: str
    at_run_time: bool
    """Whether torch's setter was used, rather than the environment alone."""

    def parts(self) -> list[Part]:
        if self.at_run_time:
            what = (
                f"Set {self.changed} with torch's run-time setter. It applies to new allocations from now on."
            )
        else:
            what = (
                f"Set {self.changed} in the environment (PYTORCH_CUDA_ALLOC_CONF). "
                "It takes effect when torch is imported."
            )
        return [Text(what + f" Kept {self.kept}." * bool(self.kept))]
