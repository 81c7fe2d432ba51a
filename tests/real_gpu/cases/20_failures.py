"""After the real allocator has failed, a run ends with the bits of plain training, or refuses to retry."""

import torch

from tests.real_gpu.support import arm, assert_recovers, assert_same, fail_if_armed, ordinary_step, train
from tests.real_gpu.workloads import gpt2


def failing_in(phase):
    def step(work, optimizer, number):
        def in_block(module, args, output):
            if phase == "forward":
                fail_if_armed()
            elif phase == "backward":
                output.register_hook(fail_if_armed)

        optimizer.zero_grad()
        with work.blocks[1].mlp.register_forward_hook(in_block if number == 2 else lambda *_: None):
            with torch.autocast("cuda"):
                loss = work.loss()
            loss.backward()
        with optimizer.register_step_post_hook(fail_if_armed if number == 2 else lambda *_: None):
            optimizer.step()

    return step


def check_forward():
    assert_recovers(gpt2, failing_in("forward"))


def check_backward():
    assert_recovers(gpt2, failing_in("backward"))


def check_foreach_update():
    assert_recovers(gpt2, failing_in("update"), snapshot="step")


def check_fused_update():
    assert_recovers(gpt2, failing_in("update"), snapshot="step", fused=True)


def check_a_card_that_shrinks():
    """Memory goes away in the middle of a step that `fit` had room for, so an ordinary operator fails."""
    plain, least = train(gpt2), train(gpt2, checkpoint="all")
    share = (3 * plain.peak + least.peak) / 4 / torch.cuda.mem_get_info()[1]

    def shrink(*_):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(share)

    def step(work, optimizer, number):
        with work.blocks[0].register_forward_pre_hook(shrink if number == 3 else lambda *_: None):
            ordinary_step(work, optimizer, number)

    ours = train(gpt2, step, checkpoint="fit")
    assert any(decision.retried for decision in ours.report.decisions), ours.report
    assert_same(plain, ours, "after a retry")
    return {"decisions": list(map(str, ours.report.decisions))}


def exact_or_refused(step):
    plain = train(gpt2, step)
    arm()
    try:
        ours = train(gpt2, step, checkpoint="all")
    except torch.OutOfMemoryError:
        return {"retried": False}
    assert ours.report.decisions, "nothing failed"
    assert_same(plain, ours, "after a retry")
    return {"retried": True}


def accumulating(change_gradients):
    """A foreach kernel writes to gradients that an earlier step has left, and then memory runs out."""

    def step(work, optimizer, number):
        work.loss().backward()
        if number % 2:
            change_gradients(work.model, optimizer)
            fail_if_armed()
            optimizer.step()
            optimizer.zero_grad()

    return step


def check_foreach_clipping():
    return exact_or_refused(
        accumulating(lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    )


def check_foreach_unscaling():
    def unscale(model, optimizer):
        scaler = torch.amp.GradScaler(init_scale=4.0)
        scaler.scale(torch.ones((), device="cuda"))
        scaler.unscale_(optimizer)

    return exact_or_refused(accumulating(unscale))


def check_foreach_zeroing():
    def step(work, optimizer, number):
        """The gradients of the step before are read, and then zeroed by one kernel."""
        if number:
            gradients = [weight.grad for weight in work.model.parameters()]
            norm = torch.nn.utils.get_total_norm(gradients)
            torch._foreach_zero_(gradients)
            fail_if_armed()
        (work.loss() / (1 + norm if number else 1)).backward()
        optimizer.step()

    return exact_or_refused(step)
