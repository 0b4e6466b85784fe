import sys

import pytest

from dubio.experiments import cli


@pytest.fixture
def dubio_run(tmp_path, monkeypatch, capsys):
    """Runs the command on a config's text, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(text, *options):
        (tmp_path / "study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setattr(sys, "argv", ["dubio", "run", "study.toml", *options])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run
