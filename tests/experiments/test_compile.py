import sys

import pytest

from dubio.agents.pomdp.bounds import sawtooth
from dubio.experiments import cli
from dubio.native import cache


def compiled(monkeypatch, capsys, *parts):
    monkeypatch.setattr(sys, "argv", ["dubio", "compile", *parts])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code, *capsys.readouterr()


@pytest.mark.xdist_group("planning")
def test_a_part_is_compiled_and_the_folder_is_printed(monkeypatch, capsys):
    status, out, _ = compiled(monkeypatch, capsys, "planners")
    assert (status, out) == (0, f"{cache.folder()}\n")
    assert sawtooth.signatures


def test_an_unknown_part_or_a_folder_that_cannot_be_made_is_named(monkeypatch, capsys, tmp_path):
    assert compiled(monkeypatch, capsys, "sampler") == (
        2,
        "",
        "dubio: there is no part called 'sampler'; did you mean 'samplers'?\n",
    )
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUBIO_CACHE", str(tmp_path / "file" / "cache"))
    status, _, message = compiled(monkeypatch, capsys)
    assert status == 2
    assert "set DUBIO_CACHE" in message
