"""Each checkpoint mode gives the bits of plain training, with autocast and dropout."""

from tests.real_gpu.support import MODES, assert_same, train
from tests.real_gpu.workloads import gpt2, resnet18


def compare_modes(build):
    plain = train(build)
    assert_same(plain, train(build), "plain training, run twice")
    peaks = {"plain": plain.peak}
    for mode in MODES:
        ours = train(build, checkpoint=mode)
        assert_same(plain, ours, mode)
        peaks[mode] = ours.peak
    assert peaks["all"] < plain.peak, peaks
    # With a whole card to itself, fit recomputes nothing, and the loss by chunks alone meets a loose limit.
    tight = train(build, checkpoint="fit", limit=(3 * plain.peak + 2 * peaks["all"]) // 5)
    assert tight.report.spared, "nothing was recomputed"
    assert_same(plain, tight, "fit, under a limit")
    return {"peak bytes": peaks | {"fit, under a limit": tight.peak}, "retries": len(tight.report.decisions)}


def check_gpt2():
    return compare_modes(gpt2)


def check_resnet18():
    return compare_modes(resnet18)
