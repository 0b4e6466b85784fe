import io
import re
import sys

from dubio.core import progress


def test_a_log_file_gets_whole_lines_and_nothing_that_erases(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with progress.progress("brief", 2) as bar:
        bar.update()
    assert log.getvalue() == ""
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    with progress.progress("outer", 2, "fold") as outer, progress.progress("inner", None) as inner:
        inner.set_postfix_str("return 3", refresh=False)
        inner.update(5)
        outer.update()
    assert re.fullmatch(r"((outer|inner): [ -~]+\S\n)+", log.getvalue())
    assert re.search(r"inner: 5 steps, [\d:]+, return 3\nouter: 1 of 2 folds, ", log.getvalue())


def test_there_need_be_no_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    with progress.progress("quiet", 2) as bar, progress.waiting("quiet"):
        bar.set_postfix_str("x")
        assert not bar.update()
