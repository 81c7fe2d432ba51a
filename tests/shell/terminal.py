"""Programs under a real pseudo-terminal."""

import os
import sys

import pytest

from tests.support import ANSI


class Terminal:
    def __init__(self, *arguments, home, **environment):
        pexpect = pytest.importorskip("pexpect")
        settings = {"TERM": "xterm", "IPYTHONDIR": str(home), "PROMPT_TOOLKIT_NO_CPR": "1", **environment}
        self.child = pexpect.spawn(
            sys.executable,
            [str(argument) for argument in arguments],
            env=os.environ | settings,
            cwd=home,
            encoding="utf-8",
            dimensions=(50, 160),
            timeout=120,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.child.terminate(force=True)

    def wait_for(self, text):
        """Everything up to and including `text`, without colours."""
        self.child.expect_exact(text)
        return ANSI.sub("", self.child.before + text)

    def wait_for_prompt(self):
        return self.wait_for("\x1b[?2004h")  # A prompt turns bracketed paste on.

    def type(self, line):
        """Enter `line`, and return what was printed before the next prompt."""
        self.child.send(line + "\r")
        self.wait_for("\x1b[?2004l")
        return self.wait_for_prompt()

    def finish(self, keys=""):
        """What is left of the output, and the exit status."""
        self.child.send(keys)
        rest = ANSI.sub("", self.child.read())
        return rest, self.child.wait()
