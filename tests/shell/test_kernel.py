"""One real kernel, driven as a front end drives it."""

from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

from tests.shell.sample import MODEL
from tests.support import ANSI

WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class Reply:
    status: str
    messages: list

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def bundles(self):
        return [each["data"] for each in self.of("display_data", "update_display_data", "execute_result")]

    @property
    def text(self):
        pieces = [each["text"] for each in self.of("stream")] + [each["text/plain"] for each in self.bundles]
        return ANSI.sub(
            "", "\n".join(pieces + [line for each in self.of("error") for line in each["traceback"]])
        )


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source, answers=None):
        """Without `answers`, stdin is refused, as nbclient refuses it."""
        messages, left = [], list(answers or [])
        reply = self.client.execute_interactive(
            source,
            allow_stdin=answers is not None,
            stop_on_error=False,
            stdin_hook=lambda request: self.client.input(left.pop(0)),
            output_hook=messages.append,
            timeout=120,
        )
        assert not left
        return Reply(reply["content"]["status"], messages)

    def click(self, widget, index):
        """Pick an option of a list, and return what the kernel sends because of it."""
        update = {"method": "update", "state": {"index": index}, "buffer_paths": []}
        request = self.client.session.msg("comm_msg", {"comm_id": widget, "data": update})
        self.client.shell_channel.send(request)
        messages = []
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            message = self.client.get_iopub_msg(timeout=60)
            messages += [message] * (message["parent_header"].get("msg_id") == request["header"]["msg_id"])
        return Reply("ok", messages)


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(kernel_name="python3")
    kernel = Kernel(client)
    assert kernel.run(f"%load_ext torchdebug\nimport torchdebug, sys, gc\n{MODEL}").status == "ok"
    yield kernel
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def lists_in(reply):
    opened = {each["data"]["state"].get("description"): each["comm_id"] for each in reply.of("comm_open")}
    return opened["Frame"], opened["Tensor"]


def test_the_prompt_has_rich_output_and_reaches_the_live_frame(kernel):
    kernel.run("def step(x, scale):\n    torchdebug.debug_shell()\n    return scale")
    answers = [
        "[(lambda: scale * i)() for i in range(3)]",
        "typo",
        "for i in range(2):",
        "    scale += 20",
        "",
        "debug.plot(x)",
        "import matplotlib.pyplot as plt; plt.plot(x[0, 0, 0]);",
        "%time scale",
        "step?",
        "exit()",
    ]
    reply = kernel.run("step(images, 2)", answers)
    assert reply.status == "ok" and not reply.of("error")
    assert "float32[4, 1, 32, 32] cpu" in reply.bundles[0]["text/html"]
    assert "[0, 2, 4]" in reply.text and "NameError: name 'typo'" in reply.text and "Signature" in reply.text
    assert sum("image/png" in bundle for bundle in reply.bundles) == 2
    assert reply.of("execute_result")[0]["data"]["text/plain"] == "42"
    assert kernel.run("'scale' in dir(), 'debug' in dir(), 'plt' in dir()").text == "(False, False, False)"


@pytest.mark.parametrize("leave", ["quit", "\x04", "exit(0)", "if True: quit()\n", "sys.exit(3)"])
def test_leaving_never_ends_the_kernel(kernel, leave):
    assert kernel.run("count = 1; torchdebug.debug_shell()", ["count += 1", leave]).status == "ok"
    assert kernel.run("count, type(exit).__name__").text == "(2, 'ZMQExitAutocall')"


def test_without_stdin_it_prints_the_table_and_goes_on(kernel):
    reply = kernel.run("torchdebug.debug_shell(); print('went on')")
    assert reply.status == "ok" and "float32[4, 1, 32, 32] cpu" in reply.text and "went on" in reply.text


@pytest.mark.parametrize("answers", [None, ["exit"]])
def test_exit_afterwards_stops_the_cell_alone(kernel, answers):
    reply = kernel.run("torchdebug.debug_shell(exit_afterwards=True); print('went', 'on')", answers)
    assert reply.status == "error" and "went on" not in reply.text and "To exit" not in reply.text
    assert kernel.run("1 + 1").text == "2"


def test_post_mortem_prompts_over_stdin(kernel):
    kernel.run("model(images)")
    reply = kernel.run("torchdebug.post_mortem()", ["up 2", "hidden.shape", "self(hidden)", "exit"])
    assert reply.status == "ok" and "torch.Size([4, 8, 8, 8])" in reply.text
    assert "features is Conv2d(in_channels=1, out_channels=8) but got 8 channels" in reply.text


def test_the_inspector_does_not_block_and_answers_clicks(kernel):
    kernel.run("model(images)")
    reply = kernel.run("%debug_shell", answers=[])
    assert any(WIDGET in bundle for bundle in reply.bundles)
    assert all("float32[4, 512] cpu" in reply.bundles[-1][kind] for kind in ("text/plain", "text/html"))
    frames, tensors = lists_in(reply)
    assert "float32[4, 8, 8, 8] cpu" in str(kernel.click(frames, 1).of("comm_msg"))
    assert "data:image/png" in str(kernel.click(tensors, 1).of("comm_msg"))
    assert kernel.run("%%debug_shell\nhidden.shape").text == "torch.Size([4, 8, 8, 8])"

    kernel.run("%%debug_shell\nimport weakref\nsys.watched = weakref.ref(hidden)\nhidden")
    assert "no longer the last error" in str(kernel.run("1 / 0").of("comm_msg"))
    assert kernel.run("gc.collect(); sys.watched() is None").text == "True"


def test_the_inspector_of_a_pause_opens_modules_and_says_when_the_run_has_gone_on(kernel):
    reply = kernel.run(
        "%%train_step --break 1\nnet = nn.Sequential(nn.Linear(2, 2))\nnet(torch.ones(2)).sum().backward()\n"
        "torch.optim.SGD(net.parameters()).step()"
    )
    assert "Paused in step 1" in reply.text
    reply = kernel.run("%debug_shell")
    _, tensors = lists_in(reply)
    states = [each["data"].get("state", {}) for each in reply.of("comm_msg") if each["comm_id"] == tensors]
    [labels] = [state["_options_labels"] for state in states if "_options_labels" in state]
    assert "net.0: Linear" in str(
        kernel.click(tensors, labels.index("▸ net: Sequential, 2 tensors")).messages
    )
    assert "net.0.weight.grad" in str(kernel.click(tensors, 1).of("comm_msg"))
    assert "net.0: Linear" in str(kernel.click(tensors, 0).of("comm_msg"))
    text = str(kernel.run("%resume").of("comm_msg"))
    assert "no longer paused here" in text and "last error" not in text


def test_the_inspector_outlives_a_release(kernel):
    kernel.run("model(images)")
    frames, _ = lists_in(kernel.run("%debug_shell"))
    kernel.run("%%debug_shell root\nimport weakref\nsys.watched = weakref.ref(hidden)")
    kernel.run("%memory --release")
    assert kernel.run("gc.collect(); sys.watched() is None").text == "True"
    text = str(kernel.click(frames, 1).of("comm_msg"))
    assert "were released" in text and "float32[4, 8, 8, 8] cpu" in text


def test_a_cell_in_a_frame_has_plots_and_completion(kernel):
    kernel.run("import matplotlib.pyplot as plt\nmodel(images)")
    reply = kernel.run("%%debug_shell head.1\nplt.imshow(input.detach());")
    assert reply.status == "ok" and [set(bundle) for bundle in reply.bundles] == [{"text/plain", "image/png"}]
    for text, wanted in [("%%debug_shell root\nhid", "hidden"), ("%%debug_shell\nself.in_f", "in_features")]:
        matches = kernel.client.complete(text, reply=True, timeout=120)["content"]["matches"]
        assert any(match.endswith(wanted) for match in matches)


def test_an_editors_own_request_does_not_release_the_frames(kernel):
    kernel.run("def fail(x):\n    torch.empty(1 << 50)\nfail(torch.ones(3))")
    kernel.client.execute_interactive("pass", store_history=False, timeout=120)
    assert kernel.run("%%debug_shell\nx.shape").text == "torch.Size([3])"


def test_a_function_sees_an_assignment_at_once_and_stop_ends_a_loop(kernel):
    source = "rate = 1\ndef twice(): return 2 * rate\nfor turn in range(3): torchdebug.debug_shell()"
    reply = kernel.run(source, ["rate = 617; twice()", "stop"])
    assert "1234" in reply.text and reply.status == "error" and kernel.run("turn").text == "0"
    reply = kernel.run("stop = False\ntorchdebug.debug_shell()", ["%stop"])
    kernel.run("del stop")
    assert "type %stop" in reply.text and reply.status == "error"


def test_an_assignment_to_a_copy_of_the_locals_is_called_out(kernel):
    reply = kernel.run("def f(x):\n    torchdebug.debug_shell(locals(), globals())\nf(1)", ["x = 2", "exit"])
    assert "only a copy" in reply.text


def test_a_lambda_keeps_only_what_it_uses_and_memory_lists_nothing_of_ours(kernel):
    source = (
        "import weakref\nbig, n = torch.ones(2**20), 7\nseen = weakref.ref(big)\ntorchdebug.debug_shell()"
    )
    reply = kernel.run(source, ["f = lambda: n", "%memory", "exit"])
    assert "big" in reply.bundles[-1]["text/plain"] and "debug" not in reply.bundles[-1]["text/plain"]
    assert kernel.run("del big; gc.collect(); seen(), f()").text == "(None, 7)"


def test_a_training_cell_can_await(kernel):
    loop = "for _ in range(2):\n    model.features(await asyncio.sleep(0, images)).sum().backward()"
    reply = kernel.run(f"%%train_step -o report\nimport asyncio\n{loop}\nawait asyncio.sleep(0, 1234)")
    assert reply.status == "ok" and "2 steps" in reply.text
    assert reply.of("execute_result")[0]["data"]["text/plain"] == "1234"
