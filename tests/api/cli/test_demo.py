import signal

from tests.api.cli.command import callboard, read_until, started


def test_the_demo_shows_a_retry_in_plain_text_and_leaves_nothing(tmp_path):
    result = callboard("demo", "--fast", cwd=tmp_path, TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert "retrying: ConnectionError" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("order completed")
    assert "\x1b" not in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_stopped_demo_leaves_nothing(tmp_path):
    with started("demo", cwd=tmp_path, TMPDIR=str(tmp_path)) as process:
        read_until(process.stdout, "running")
        process.send_signal(signal.SIGTERM)
        assert (process.wait(30), process.stderr.read()) == (143, "Error: interrupted\n")
    assert not list(tmp_path.iterdir())
