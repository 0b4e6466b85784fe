import subprocess
import sys

import psutil
import pytest

from dubio.experiments import cli
from tests.experiments.studies import until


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


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler and two workers, in a folder and processes of their own. Gives its address and its process."""
    home = tmp_path_factory.mktemp("cluster")
    shared = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--memory-limit", "0"]] * 2]
    with (home / "log").open("w") as log:
        started = [
            subprocess.Popen([sys.executable, "-m", "dask", *command, *shared], cwd=home, stderr=log)
            for command in commands
        ]
    try:
        until(lambda: (home / "log").read_text().count("Registered to") == 2)
        yield (home / "scheduler.json").read_text().split('"address": "')[1].split('"')[0], started[0]
    finally:
        for process in started:
            if process.poll() is None:
                for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                    member.kill()
            process.wait()
