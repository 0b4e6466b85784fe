"""Local processes and a cluster give the same results, and runs survive kills and a full disk."""

import os
import shutil
import subprocess
import sys
import threading
from itertools import count

import psutil

from dubio.experiments.execution import processes
from tests.checks import python
from tests.experiments.studies import LINEAR, OWN, calling, table, until, write_own_files

# Forks a run that has already paid for its imports, so that each kill lands in the run itself.
KILLER = """
import os, random, signal, time
from dubio import experiments

def attempt(out, seconds):
    if not (child := os.fork()):
        experiments.run("study.toml", out)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    return os.waitpid(child, 0)[1]

experiments.run("study.toml", "warm", seeds=[0])
began = time.monotonic()
assert attempt("whole", None) == 0
whole, kills, folder, rng = time.monotonic() - began, 0, 0, random.Random(0)
while kills < 20:
    while status := attempt(f"broken-{folder}", rng.uniform(0, whole / 2) if kills < 20 else None):
        assert status == signal.SIGKILL, status
        kills += 1
    folder += 1
"""


def test_processes_and_a_cluster_give_the_same_file_and_run_a_lost_workers_trial_again(dubio_run, tmp_path, cluster):
    write_own_files(tmp_path)
    (marker := tmp_path / "died").touch()
    text = OWN + calling("dying", marker=f"'{marker}'", always="false")
    status, expected, _ = dubio_run(text)
    assert (status, table(expected).task.nunique()) == (0, 5)
    for way in (("--jobs", "2"), ("--cluster", cluster[0])):
        marker.unlink()
        assert dubio_run(text, "--out", way[0][2:], *way)[:2] == (0, expected)
        assert (tmp_path / way[0][2:] / "results.csv").read_bytes() == (
            tmp_path / "runs/study/results.csv"
        ).read_bytes()
        assert int(marker.read_text()) != os.getpid()
        (tmp_path / "died-parent").touch()  # next, the trial kills the Dask worker itself
    # Workers outlive a run, and must not go on with the code of the last one.
    (tmp_path / "lab.py").write_text((tmp_path / "lab.py").read_text().replace("return a\n", "return 1234.5\n"))
    text = calling("dying", marker=f"'{marker}'", always="false")
    assert table(dubio_run(text, "--out", "edited", "--cluster", cluster[0])[1]).value.iloc[-1] == 1234.5


def test_a_lost_scheduler_stops_the_run_with_a_message(dubio_run, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("dubio.experiments.execution.cluster._SECONDS_TO_CONNECT", 5)
    write_own_files(tmp_path)
    killing = threading.Thread(target=lambda: until((tmp_path / "waiting").exists) and cluster[1].kill())
    killing.start()
    status, _, message = dubio_run(calling("waiting", marker=f"'{tmp_path / 'waiting'}'"), "--cluster", cluster[0])
    killing.join()
    assert (status, "lost the Dask scheduler" in message) == (2, True)
    assert "cannot reach a Dask scheduler" in dubio_run(LINEAR, "--cluster", cluster[0])[2]


def test_a_trial_that_always_kills_its_process_fails_alone(dubio_run, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "ATTEMPTS", 2)
    write_own_files(tmp_path)
    status, output, _ = dubio_run(LINEAR + calling("dying", marker="'died'", always="true"), "--jobs", "2")
    assert (status, output) == (1, dubio_run(LINEAR, "--out", "sound")[1])
    assert "the process that ran it died each time" in (tmp_path / "runs/study/report.html").read_text()


def test_a_run_that_is_killed_twenty_times_ends_as_an_unbroken_one(tmp_path):
    (tmp_path / "study.toml").write_text(LINEAR.replace("[0, 1]", "{ count = 30 }"))
    finished = python("-c", KILLER, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert finished.returncode == 0, finished.stderr[-2000:]
    results = {path.read_bytes() for path in tmp_path.glob("broken-*/results.csv")}
    assert results == {(tmp_path / "whole/results.csv").read_bytes()}
    assert list(tmp_path.rglob("*.partial")) == []


def test_workers_end_with_a_killed_run_and_leave_its_folder_free(dubio_run, tmp_path):
    write_own_files(tmp_path)
    (tmp_path / "study.toml").write_text(calling("waiting", marker="'waiting'"))
    run = subprocess.Popen(
        [sys.executable, "-m", "dubio", "run", "study.toml", "--jobs", "2"], stderr=subprocess.DEVNULL
    )
    try:
        worker = psutil.Process(
            int(until(lambda: (tmp_path / "waiting").exists() and (tmp_path / "waiting").read_text()))
        )
        assert "another run is using" in dubio_run(LINEAR)[2]
    finally:
        run.kill()
        run.wait()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert dubio_run(LINEAR)[0] == 0


def test_a_disk_that_fills_at_any_write_damages_nothing(dubio_run, tmp_path, monkeypatch):
    expected = dubio_run(LINEAR, "--out", "whole")[1]
    dubio_run(LINEAR, "--out", "begun", "--seeds", "0")
    kept = {
        path.relative_to(tmp_path / "begun"): path.read_bytes() for path in (tmp_path / "begun/trials").rglob("*.*")
    }
    for room in count():
        shutil.copytree(tmp_path / "begun", out := tmp_path / f"room-{room}")

        def fill(descriptor, writes=count(), room=room):  # noqa: B008
            if next(writes) >= room:
                os.ftruncate(descriptor, 10)
                raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fill)
            status, _, message = dubio_run(LINEAR, "--out", out.name)
        if status == 0:
            break
        assert "No space left on device" in message
        assert {name: (out / name).read_bytes() for name in kept} == kept
        assert (out / "results.csv").read_text() in (expected, (tmp_path / "begun/results.csv").read_text())
        assert dubio_run(LINEAR, "--out", out.name)[:2] == (0, expected)
    assert room >= 6
