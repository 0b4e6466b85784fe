from pathlib import Path

import pytest

from dubio.core import files


@pytest.mark.parametrize("refusals", [2, 3])
def test_a_file_that_windows_finds_open_is_tried_again_for_a_while(tmp_path, monkeypatch, refusals):
    (path := tmp_path / "result").write_bytes(b"old")
    replace, tries = Path.replace, []

    def busy(source, target):
        tries.append(source)
        if len(tries) <= refusals:
            raise PermissionError("in use")
        return replace(source, target)

    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    monkeypatch.setattr(Path, "replace", busy)
    if refusals == 2:
        files.write_whole(path, b"new")
    else:
        with pytest.raises(PermissionError):
            files.write_whole(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new" if refusals == 2 else b"old"]
