import subprocess
import sys

import click
import pytest
from callboard.cli import COMMANDS, main
from callboard.cli.options import duration
from click.testing import CliRunner

APP = "from callboard import App\napp = App()\n"
GATE = '{"name": "w", "steps": [{"name": "a", "task_name": "missing"}]}'


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Runs a command that must end with one line, and gives that line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "flow.json").write_text(GATE)

    def run(*arguments, code=2, **keywords):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False, **keywords)
        assert (result.exit_code, result.stderr.count("\n")) == (code, 1), result.output
        return result.stderr

    yield run
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def test_help_lists_every_command_and_loads_no_engine():
    code = "import sys, callboard.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert set(COMMANDS) <= set(words)
    assert not {"asyncio", "pydantic", "rich", "aiohttp", "apsw", "callboard.engine"} & set(words)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name):
    result = CliRunner().invoke(main, [name, "--help"])
    assert (result.exit_code, result.stdout.startswith("Usage:")) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rnu", "did you mean 'run'"),
        ("--colour", "No such option"),
        ("run", "give a workflow's FILE"),
        ("run absent.json", "cannot read absent.json: No such file"),
        ("run .", "cannot read ."),
        ("run flow.json --context {", "'--context'"),
        ("run flow.json --context [1]", "must be a JSON object"),
        ("run flow.json --timeout soon", "not a length of time"),
        ("run flow.json", "no task 'missing', which step 'a' needs; name an app"),
        ("run flow.json --approve a", "has no gate 'a'"),
        ("run flow.json --concurrency 0", "nothing could run the tasks"),
        ("run flow.json --app .", "there is no file"),
        ("run flow.json --app /", "there is no file"),
        ("job enqueue t --db new.db --timeout 5", "add --wait, or limit each attempt with --attempt-timeout"),
        ("workflow create -f flow.json --db new.db --timeout 5", "add --wait"),
        ("workflow retry 1 --db new.db --timeout 5", "add --wait"),
        ("job enqueue t --db new.db --tenant=", "tenant must not be blank"),
        ("store backup - --db flow.json", "cannot go to standard output"),
        ("serve --queues= --tls-key flow.json", "name at least one"),
        ("worker user_app --url u --token t --queues ,", "name at least one"),
        ("run --resume 1", "--resume needs --db"),
        ("run --resume 1 --db absent.db", "--resume needs --db"),
    ],
)
def test_a_mistake_gets_one_line(refused, arguments, message):
    assert message in refused(*arguments.split())


def test_a_file_can_come_from_standard_input(refused):
    assert "standard input: " in refused("run", "-", input='{"name": "w"}')


def test_options_are_read_from_variables(refused):
    assert "no module 'user_absent'" in refused("run", "flow.json", env={"CALLBOARD_APP": "user_absent:app"})


@pytest.mark.parametrize(
    ("source", "address", "message"),
    [
        (APP, "user_app:ap", "user_app has no 'ap'; use user_app:app"),
        (APP, "user_app:App", "is a type, not an App"),
        (APP, "user_ap:app", "there is no module 'user_ap'"),
        (APP, "user_ap.py", "there is no file"),
        (APP, ":app", "expected MODULE:APP"),
        (APP + "other = App()", "user_app", "use user_app:app or user_app:other"),
        ("", "user_app", "it defines no callboard.App"),
        ("\nimport user_absent", "user_app:app", "No module named 'user_absent' ("),
        ("\n\n1 / 0", "user_app:app", "user_app.py, line 3)"),
        ("def (", "user_app:app", "SyntaxError"),
        ("raise SystemExit(0)", "user_app:app", "raised SystemExit"),
        ("raise ValueError('a\\n\\x1b[2J')", "user_app:app", r"a\n\x1b[2J"),
        *((APP, found, "no task 'missing'") for found in ("user_app", "user_app.py", "./user_app.py:app")),
    ],
)
def test_an_app_is_found_or_the_cause_is_named(refused, tmp_path, source, address, message):
    (tmp_path / "user_app.py").write_text(source)
    assert message in refused("run", "flow.json", "--app", address)


@pytest.mark.parametrize("address", ["user_shop/", "./user_shop:app", "user_shop/__init__.py"])
def test_a_package_is_found_by_its_path_and_imported_once(refused, tmp_path, address):
    (tmp_path / "user_shop").mkdir()
    (tmp_path / "user_shop/__init__.py").write_text(APP + "assert __name__ == 'user_shop'")
    assert "no task 'missing'" in refused("run", "flow.json", "--app", address)


def test_an_app_named_after_a_loaded_module_is_told_so(refused, tmp_path):
    (tmp_path / "queue.py").write_text(APP)
    assert "rename it" in refused("run", "flow.json", "--app", "queue:app")


def test_a_file_that_is_no_store_is_refused_untouched(refused, tmp_path):
    (tmp_path / "gate.yaml").write_text("name: w\nsteps:\n  - {name: ask, gate: {}}\n")
    assert "flow.json" in refused("run", "gate.yaml", "--db", "flow.json", code=5)
    assert (tmp_path / "flow.json").read_text() == GATE


def test_durations_take_units():
    assert [duration(text) for text in ("90", "1.5", "500ms", "5m", "2 h", "1d")] == [
        90,
        1.5,
        0.5,
        300,
        7200,
        86400,
    ]
    for text in ("-1", "nan", "5 weeks", "", "9" * 400):
        with pytest.raises(click.BadParameter):
            duration(text)
