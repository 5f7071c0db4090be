"""Runs `callboard` as a user would."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress


def environment(**variables):
    ours = ("CALLBOARD_", "FORCE_COLOR", "TTY_", "NO_COLOR")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables


@contextmanager
def started(*arguments, cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables):
    command = [sys.executable, "-m", "callboard", *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
    with subprocess.Popen(command, cwd=cwd, env=environment(**variables), text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def callboard(*arguments, cwd, **variables):
    with started(*arguments, cwd=cwd, **variables) as process:
        output, errors = process.communicate(timeout=60)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def on_a_terminal(*arguments, cwd, **variables):
    """Gives the exit code and all that was written."""
    import pty

    ours, theirs = pty.openpty()
    written = b""
    with started(*arguments, cwd=cwd, stdout=theirs, stderr=theirs, TERM="xterm", **variables) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                written += chunk
        os.close(ours)
        return process.wait(), written.decode()


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"the output ended without {text!r}")
