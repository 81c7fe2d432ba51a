"""cuDNN's RNNs keep the state of their dropout to themselves, and seed it from the generator."""

from tests.real_gpu.support import MODES, assert_recovers, assert_same, fail_if_armed, train
from tests.real_gpu.workloads import lstm


def failing_step(at, is_after_forward):
    def step(work, optimizer, number):
        optimizer.zero_grad()
        if number == at and not is_after_forward:
            fail_if_armed()
        loss = work.loss()
        if number == at:
            fail_if_armed()
        loss.backward()
        optimizer.step()

    return step


def check_modes():
    step = failing_step(None, is_after_forward=True)
    plain = train(lstm, step)
    assert_same(plain, train(lstm, step), "plain training, run twice")
    for mode in MODES:
        assert_same(plain, train(lstm, step, checkpoint=mode), mode)


def check_a_retry_of_the_first_step():
    assert_recovers(lstm, failing_step(0, is_after_forward=True))


def check_a_retry_from_before_the_lstm():
    assert_recovers(lstm, failing_step(2, is_after_forward=False))
