import json
import os
from pathlib import Path

import pytest
from callboard.cli import main
from click.testing import CliRunner

from tests.serving import API_KEY, ServerProcess


class Shell:
    """Calls a command in this process, and requires its exit code."""

    def __init__(self, **variables):
        inherited = [name for name in os.environ if name.startswith(("CALLBOARD_", "FORCE_COLOR", "TTY_"))]
        self.variables = dict.fromkeys(inherited) | variables

    def __call__(self, *arguments, code=0, input=None, charset="utf-8", **variables):
        runner = CliRunner(charset, self.variables | variables, catch_exceptions=False)
        result = runner.invoke(main, list(map(str, arguments)), input, prog_name="callboard")
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments, **keywords):
        return json.loads(self(*arguments, "--json", **keywords).stdout)

    def refusal(self, *arguments, code=2, **keywords):
        result = self(*arguments, code=code, **keywords)
        assert (result.stdout, result.stderr.count("\n")) == ("", 1), result.output
        return result.stderr

    def start(self, *steps, name="w", **context):
        flow = json.dumps({"name": name, "steps": steps, "context": context})
        return self("workflow", "create", "--file", "-", input=flow).stdout.strip()


@pytest.fixture(scope="session")
def shop_server(tmp_path_factory):
    app = Path(__file__).with_name("shop_tasks.py")
    keys = f"{API_KEY}:default,only-reads:default:ro"
    with ServerProcess(tmp_path_factory.mktemp("shop"), "--app", app, "--api-keys", keys) as server:
        yield server


@pytest.fixture
def remote(shop_server):
    return Shell(CALLBOARD_URL=shop_server.url, CALLBOARD_TOKEN=API_KEY)


@pytest.fixture
def local(tmp_path, monkeypatch):
    """In an empty folder, with no server named."""
    monkeypatch.chdir(tmp_path)
    return Shell()
