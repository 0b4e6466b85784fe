"""The runner of the benchmarks, and the tables that it writes into the docs."""

import re
import subprocess

import pytest

from benchmarks import __main__ as runner
from benchmarks import harness, pages

PAGE = (
    "Before.\n\n<!-- table a:x -->\n\n| n |\n| --- |\n| {} |\n\n<!-- end -->\n\n" + pages.marked("b:x", "| m |") + "\n"
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a stand-in for benchmark "a", and returns the outcome with the page as it then is."""
    (tmp_path / "page.md").write_text(PAGE.format(1))

    def run(status=0, table="a:x", quick=False):
        harness.show(["n"], [[r"\2"]], table)
        finished = subprocess.CompletedProcess([], status, b"chatter\n" + capsys.readouterr().out.encode())
        monkeypatch.setattr(runner.subprocess, "run", lambda *args, **kwargs: finished)
        return runner.run("a", tmp_path / "a", tmp_path, quick, tmp_path), (tmp_path / "page.md").read_text()

    return run


def test_a_full_run_replaces_its_own_table_and_nothing_else(run):
    assert run() == ("done, wrote page.md", PAGE.format(r"\2"))


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [({"quick": True}, "done"), ({"status": 1}, "FAILED"), ({"table": "a:y"}, "FAILED"), ({"status": 77}, "left out")],
)
def test_no_other_run_touches_the_page(run, settings, outcome):
    found, page = run(**settings)
    assert found.startswith(outcome)
    assert page == PAGE.format(1)


def test_a_failure_is_tried_again_and_a_success_is_not(run):
    assert [run(status)[0][:6] for status in (1, 0)] == ["FAILED", "done, "]
    assert run(1)[0] == "done before"


def test_the_run_goes_on_past_failures_and_names_them(monkeypatch):
    monkeypatch.setattr(runner, "run", lambda name, *_: "done" if name == "kalman" else "FAILED")
    monkeypatch.setattr("sys.argv", ["benchmarks", "nist", "kalman", "uci", "--quick"])
    with pytest.raises(SystemExit, match="2 of 3 failed: nist, uci"):
        runner.main()


def test_a_full_run_does_not_resume_from_quick_measurements(tmp_path, monkeypatch):
    found = []
    for quick, value in [(True, 1), (False, 2), (False, 3)]:
        monkeypatch.setattr(harness, "QUICK", quick)
        found.append(harness.Ledger(tmp_path / "kept.json").get("time", lambda value=value: value))
    assert found == [1, 2, 2]


def test_the_pages_mark_once_each_table_that_a_benchmark_names_and_no_other():
    text = "\n".join(page.read_text("utf-8") for page in pages.PAGES.glob("*.md"))
    named = {
        table
        for name, script in runner.scripts().items()
        for table in re.findall(rf'"({name}:\w+)"', script.read_text("utf-8"))
    }
    assert sorted(re.findall(r"<!-- table (\S+)", text)) == sorted(named) == sorted(pages.tables_in(text))
