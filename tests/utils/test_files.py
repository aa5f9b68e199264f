import os

import pytest

from circlet.utils.files import open_temporary_file


def test_open_temporary_file_leaves_no_file(tmp_path):
    with open_temporary_file(tmp_path) as file:
        file.write(b"abc")
        file.seek(0)
        assert file.read() == b"abc"
    assert not list(tmp_path.iterdir())


def test_open_temporary_file_does_not_retry_if_denied(tmp_path, monkeypatch):
    paths = []

    def deny_access(path, *_):
        paths.append(path)
        raise PermissionError

    monkeypatch.setattr(os, "open", deny_access)
    with pytest.raises(PermissionError):
        open_temporary_file(tmp_path)
    assert len(paths) == 1
