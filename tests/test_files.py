"""Files stay whole, and the exit status says what happened, however a command ends."""

import os
import re
import signal
import stat
import subprocess
import sys

import pytest

from benches.synthetic import TREE, cross_validation, nixtla_hierarchy
from cohercast._files import replacing
from cohercast.cli import main
from cohercast.io import reading


def write(path, text):
    with replacing(path) as scratch:
        scratch.write_text(text)


@pytest.mark.parametrize("mode", [0o664, 0o600, 0o444])
def test_a_replaced_file_keeps_its_mode(mode, tmp_path):
    write(path := tmp_path / "file", "old")
    path.chmod(mode)
    write(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_a_folder_that_cannot_be_synced_is_written_to(tmp_path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError("Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_files_only)
    write(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "new"


def test_only_abandoned_scratch_files_are_cleared(tmp_path):
    for name in (".a[1].0123456789ab.tmp", ".a[1].mine.tmp"):
        (tmp_path / name).touch()
    with replacing(tmp_path / "a[1]") as in_use:
        in_use.write_text("first")
        write(tmp_path / "a[1]", "second")
    assert (tmp_path / "a[1]").read_text() == "first"
    assert sorted(os.listdir(tmp_path)) == [".a[1].mine.tmp", "a[1]"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cross_validation(TREE, 200, 3)[0].to_csv("cv.csv", index=False)
    nixtla_hierarchy(TREE)[0].to_csv("S.csv", index=False)
    return ["reconcile", "cv.csv", "--hierarchy", "S.csv", "--state", "state"]


def test_a_closed_pipe_gives_its_usual_status_and_saves_no_state(command):
    with subprocess.Popen(
        [sys.executable, "-m", "cohercast", *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGPIPE, b"")
    assert not os.path.exists("state")


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_inside_the_csv_reader_gives_its_usual_status(command, monkeypatch):
    monkeypatch.setattr(reading, "_under_header", lambda *_: signal.raise_signal(signal.SIGINT))
    assert main(command) == 128 + signal.SIGINT


def test_progress_shows_on_a_terminal_and_nowhere_else(command):
    command = [sys.executable, "-m", "cohercast", *command, "-o", "out.csv"]
    screen, terminal = os.openpty()
    subprocess.run(command, stderr=terminal, check=True)
    assert re.search(rb"Reading.*Reconciling.*100%", os.read(screen, 2**16), re.DOTALL)
    os.close(screen)
    os.close(terminal)
    assert b"%" not in subprocess.run(command, capture_output=True, check=True).stderr
