"""A run's report in words. What needs action comes first, and a healthy run takes a few lines."""

from collections.abc import Iterator
from dataclasses import replace

from torchdebug._util.sizes import format_size
from torchdebug._util.text import as_keywords, counted, listed
from torchdebug.reports.parts import Heading, Part, Preformatted, Table, Text
from torchdebug.reports.run import RunReport
from torchdebug.reports.timeline import ACTIVATIONS, DATA, EVALUATION, in_words

_DECISIONS_SHOWN = 6
# Outside these multiples of the batch, an estimate is of no use: nothing changes, or memory is no limit.
_LEAST_SCALE = 1.1
_LARGEST_SCALE = 50
# Waiting for data is mentioned if it takes this share of the steps' time, and this long.
_WAITING_SHARE = 0.5
_WAITING_SECONDS = 1.0
_ENDINGS = {
    "paused": " (paused)",
    "stopped": " (stopped by --max-steps)",
    "interrupted": " (interrupted)",
    "failed": " (failed)",
}
# Smaller differences are within an estimate's error, and smaller kinds are not worth a mention.
_SAME = 1.03
_LEAST_SHARE = 0.03


def summary(report: RunReport, *, lists_findings: bool = True) -> list[Part]:
    """A listener that has printed each finding as it came leaves them out. The rest still allows for them."""
    parts: list[Part] = []
    if lists_findings:
        parts += [Text(str(finding), "warning") for finding in report.findings]
    if report.leak:
        parts.append(Text(str(report.leak), "warning"))
    parts.append(Text(f"{headline(report)} No findings." if _found_nothing(report) else headline(report)))
    is_over = report.ending not in ("running", "paused")
    if is_over:
        for sentences in (_where, _holders, _cost, _waiting, _what_fits, _other_peaks, _resets):
            parts += map(Text, sentences(report))
    if hidden := len(report.decisions[:-_DECISIONS_SHOWN]):
        parts.append(Text(f"{counted(hidden, 'earlier decision')} left out; see report.decisions.", "muted"))
    parts += [Preformatted(str(decision)) for decision in report.decisions[-_DECISIONS_SHOWN:]]
    parts += [Text(note) for note in report.notes]
    if is_over:  # Last, or what followed would seem to belong under their headings.
        parts += _tables(report)
    if not report.is_scripts:
        return parts
    return [
        replace(part, text=as_keywords(part.text)) if isinstance(part, Text | Preformatted) else part
        for part in parts
    ]


def _found_nothing(report: RunReport) -> bool:
    """Return whether the checks saw the run to its end, and there is no fault of any kind to show."""
    has_ended = report.ending in ("finished", "stopped", "interrupted")
    return report.is_checked and has_ended and not (report.findings or report.leak)


def headline(report: RunReport) -> str:
    epochs = f" in {counted(report.epochs, 'epoch')}" if report.epochs > 1 else ""
    of = ""
    if report.limit is not None:
        of = f" of a {format_size(report.limit)} limit"
        if report.peak > report.limit and report.moved:
            of += ", counting what was then moved to the host"
    elif report.device != "cpu":
        of = f" of {format_size(report.capacity)}"
    plain = ""
    if report.plain_peak is not None and (report.checkpoint != "off" or report.moved):
        is_lower = exceeds_peak(report.plain_peak, report)
        plain = f"; about {format_size(report.plain_peak) if is_lower else 'the same'} without torchdebug"
    at_least = "at least " if report.is_peak_sampled else ""
    return (
        f"{counted(report.steps, 'step')}{epochs} on {report.device}, {report.seconds:.1f} s"
        f"{_ENDINGS.get(report.ending, '')}. Peak {at_least}{format_size(report.peak)}{of}{plain}."
    )


def memory_at_failure(report: RunReport) -> Iterator[str]:
    """Yield sentences on where memory went and what would help, for the error that ended the run."""
    if report.limit is not None:
        yield f"The run has a limit of {format_size(report.limit)}."
    yield from _where(report)
    if not report.leak:
        for advice in report.advice:
            yield f"To free about {format_size(advice.nbytes)}, {advice.action}."


def exceeds_peak(size: int, report: RunReport) -> bool:
    return size > _SAME * report.peak


def includes_host(total: int, report: RunReport) -> bool:
    """Return whether a step's total is above the peak because it counts what had been moved."""
    return report.moved > 0 and exceeds_peak(total, report)


def _has_other_error(report: RunReport) -> bool:
    """Return whether the run failed with memory to spare, so that lines on memory would be in the way."""
    return report.ending == "failed" and not (report.is_short or report.resuming)


def _where(report: RunReport) -> Iterator[str]:
    if report.peak_place is None or report.timeline is None or _has_other_error(report):
        return
    total = sum(report.breakdown.values())
    has_failed = report.timeline.wanted is not None
    ranked = sorted(report.breakdown.items(), key=lambda pair: -pair[1])
    kinds = ", ".join(f"{kind} {format_size(size)}" for kind, size in ranked if size > _LEAST_SHARE * total)
    on_host = ", counting what was on the host" if includes_host(total, report) else ""
    start = "In use when memory ran out" if has_failed else f"The peak is {in_words(*report.peak_place)}"
    yield f"{start}{on_host}: {kinds}."


def _holders(report: RunReport) -> Iterator[str]:
    if names := [f"{name} ({format_size(size)})" for name, size in report.holders]:
        yield f"Besides what is trained, memory was held by {listed(names)}."


def _waiting(report: RunReport) -> Iterator[str]:
    seconds = {label: time for label, time in report.times if label != EVALUATION}
    waiting = seconds.get(DATA, 0)
    total = sum(seconds.values())
    if waiting >= max(_WAITING_SECONDS, _WAITING_SHARE * total):
        yield (
            f"Waiting for data takes {waiting / total:.0%} of a step. Load it in parallel, with a higher "
            "`num_workers` in a DataLoader, or prepare it beforehand."
        )


def _resets(report: RunReport) -> Iterator[str]:
    if not report.reset_history or _has_other_error(report):
        return
    largest = max(reversed(report.reset_history), key=lambda each: each.before.reserved - each.after.reserved)
    resets = counted(report.resets, "cache reset")
    reserved = "resident" if report.device == "cpu" else "reserved"
    before = largest.before
    after = largest.after
    if after.reserved >= before.reserved and after.allocated >= before.allocated:
        yield f"{resets} freed nothing, at {format_size(after.reserved)} {reserved}."
        return
    which = "; the largest" if report.resets > 1 else ""
    allocated = f"with {format_size(after.allocated)} allocated"
    if format_size(before.allocated) != format_size(after.allocated):
        allocated = f"and allocated from {format_size(before.allocated)} to {format_size(after.allocated)}"
    yield (
        f"{resets}{which} took {reserved} memory from {format_size(before.reserved)} to "
        f"{format_size(after.reserved)}, {allocated}."
    )


def _cost(report: RunReport) -> Iterator[str]:
    resuming = report.resuming
    if resuming is None:
        return
    steps = resuming.steps
    if report.ending != "failed":  # The last evaluation counts toward a step that never came.
        steps = min(steps, max(report.steps, 1))
    line = f"Memory ran out in {counted(steps, 'step')}."
    if report.moved:
        line += f" Up to {format_size(report.moved)} was on the host: {', '.join(resuming.kinds_moved)}."
    share = resuming.seconds / report.seconds
    yield f"{line} Making room took {resuming.seconds:.1f} s, {share:.0%} of the run."


def _what_fits(report: RunReport) -> Iterator[str]:
    has_other_trouble = report.findings and not report.is_short
    if report.ending == "failed" or report.leak or has_other_trouble:
        return
    sentences = list(_batch_estimate(report))
    if report.could_be_faster and not report.is_short:
        sentences.append("There is room, so --checkpoint fit would be faster.")
    if sentences:
        yield " ".join(sentences)


def _batch_estimate(report: RunReport) -> Iterator[str]:
    if report.batch is None and report.batch_scale is None:
        return
    scale = report.batch_scale or (report.largest_batch or 0) / (report.batch or 1)
    has_fitted = not (report.decisions or report.resuming)
    if 1 <= scale < _LEAST_SCALE or scale > _LARGEST_SCALE:
        return
    if scale < 1 and has_fitted and report.is_batch_lower_bound:  # The run itself has shown more.
        return
    batch = "A training batch" if report.evaluations else "A batch"
    about = "at least" if report.is_batch_lower_bound else "about"
    fits = "would fit with nothing moved" if report.moved else "would fit"
    if scale < 1 and has_fitted:
        fits = "would leave room to spare"
    if report.largest_batch is not None:
        yield f"{batch} of {about} {report.largest_batch:,} (now {report.batch:,}) {fits}."
    elif report.batch_scale is not None:
        yield f"{batch} {about} {scale:.2g} times this size {fits}."
    elif not report.is_batch_lower_bound:
        yield "Not even a batch of 1 would fit with room to spare."


def _other_peaks(report: RunReport) -> Iterator[str]:
    if others := [f"{name} {format_size(peak)}" for name, peak in report.other_peaks]:
        yield f"Peaks: {', '.join(others)}."


def _tables(report: RunReport) -> Iterator[Part]:
    if report.advice:
        yield Heading("What else would lower the peak")
        for advice in report.advice:
            yield Text(f"{format_size(advice.nbytes)}: {advice.action}.")
    if report.comparison:
        rows = []
        for trial in report.comparison:
            if trial.peak is None or trial.seconds is None:
                rows.append([trial.checkpoint, "out of memory", ""])
            else:
                rows.append([trial.checkpoint, format_size(trial.peak), f"{trial.seconds * 1000:,.0f} ms"])
        yield Heading("The first forward and backward in each mode")
        yield Table(("mode", "peak", "time"), rows, right_aligned=("peak", "time"))
    is_training = report.peak_place is not None and report.peak_place[0] != EVALUATION
    are_large = is_training and report.breakdown.get(ACTIVATIONS, 0) > report.peak / 4
    if report.activations and report.is_short and are_large:
        rows = []
        for each in report.activations:
            name = f"{each.module} and {each.layers - 1} like it" if each.layers > 1 else each.module
            rows.append([name, format_size(each.nbytes)])
        title = "Largest activations in step 1, before checkpointing"
        yield Table((title, "size"), rows, right_aligned=("size",))
