import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from realizar_jax.errors import FileError
from realizar_jax.formats.atomic import replace_files
from realizar_jax.formats.files import map_file

OLD = {"a": b"old a", "b": b"old b", "stale": b"old"}
NEW = {"a": b"new", "b": b"new"}


def new(file):
    file.write(b"new")


def listing(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    for name, content in OLD.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def save(folder):
    replace_files({folder / "stale": None, folder / "absent": None, folder / "a": new, folder / "b": new})


def test_files_are_replaced_and_removed_from_any_thread(folder):
    with ThreadPoolExecutor() as pool:
        pool.submit(save, folder).result()
    assert listing(folder) == NEW


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(OSError(errno.ENOSPC, "No space"), FileError), (KeyError(), KeyError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_no_trace(folder, failure, expected):
    def fail(file):
        file.write(b"half")
        raise failure

    with pytest.raises(expected):
        replace_files({folder / "stale": None, folder / "a": new, folder / "x/y/z": new, folder / "b": fail})
    assert listing(folder) == OLD


def test_a_disk_that_reports_being_full_only_when_synced(folder, monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(FileError, match="a cannot be written: No space left"):
        save(folder)
    assert listing(folder) == OLD


def test_ctrl_c_waits_for_the_last_rename(folder, monkeypatch):
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            save(folder)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert listing(folder) == NEW


@pytest.mark.parametrize(("during", "expected"), [("os.fsync", OLD), ("Path.replace", NEW)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_fatal_signal_leaves_all_old_files_or_all_new(folder, during, expected, number):
    script = f"""
import os, signal
from pathlib import Path
from realizar_jax.formats.atomic import replace_files
signal.signal({number}, signal.SIG_DFL)
real = {during}
{during} = lambda *args: (real(*args), signal.raise_signal({number}))
new = lambda file: file.write(b"new")
folder = Path({str(folder)!r})
replace_files({{folder / "a": new, folder / "b": new, folder / "stale": None}})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + number
    assert listing(folder) == expected


def test_a_mapped_file_can_be_saved_over_from_its_own_bytes(folder):
    data = map_file(folder / "a")
    replace_files({folder / "a": lambda file: file.write(data[:] * 2)})
    assert (data[:], (folder / "a").read_bytes()) == (b"old a", b"old aold a")


@pytest.mark.parametrize("target", ["a", "absent"])
def test_a_link_is_replaced_and_its_target_kept(folder, target):
    (folder / "link").symlink_to(target)
    replace_files({folder / "link": new})
    assert listing(folder) == OLD | {"link": b"new"}


def test_permissions_follow_the_old_file_or_the_umask(folder):
    (folder / "a").chmod(0o604)
    previous = os.umask(0o027)
    try:
        replace_files({folder / "a": new, folder / "c": new})
    finally:
        os.umask(previous)
    assert [stat.S_IMODE((folder / name).stat().st_mode) for name in "ac"] == [0o604, 0o640]


def test_new_folders_and_the_longest_name(tmp_path):
    path = tmp_path / "мои модели" / "v 1" / ("語" * 85)
    replace_files({path: new})
    assert listing(path.parent) == {path.name: b"new"}


@pytest.mark.parametrize(
    ("name", "message"), [(".", "not a file"), ("b/c", "Not a directory"), ("x/" + "n" * 256, "too long")]
)
def test_a_bad_target_changes_nothing(folder, name, message):
    with pytest.raises(FileError, match=message):
        replace_files({folder / "a": new, folder / name: new})
    assert listing(folder) == OLD
