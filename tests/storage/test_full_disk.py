"""A full disk is rejected before any computation, and a later failure loses no finished work."""

import errno
import os
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc import cli
from jaxsmc.storage import checkpoint as checkpoint_module
from jaxsmc.storage.checkpoint import Automatic, Checkpoint

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.quick
REASON = os.strerror(errno.EFBIG)
SETTINGS = {"key": 0}, {}


@contextmanager
def limit_file_size(max_bytes):
    """Make the kernel fail every write beyond `max_bytes` of a file, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # a lazy import must not truncate a .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_sweep(key, **options):
    return smc.sweep(key, smc.psk(2), smc.AWGN, {"snr_db": [0, 3]}, progress=False, **options)


def read_notes(directory, owner):
    return [note for note, _ in Checkpoint(directory, *SETTINGS).take(owner)]


@pytest.mark.parametrize(
    ("function_name", "file_name"),
    [
        ("save", "table.npz"),
        ("save_csv", "table.csv"),
        ("save_constellation", "points.csv"),
        ("save_constellation", "points.mat"),
    ],
)
def test_failed_write_names_the_file_and_keeps_the_old_one(function_name, file_name, key, tmp_path):
    save = getattr(smc, function_name)
    value = smc.qam(16) if function_name == "save_constellation" else run_sweep(key)
    (path := tmp_path / file_name).write_text("old")
    with pytest.raises(OSError, match=REASON) as raised, limit_file_size(20):
        save(value, path)
    assert raised.value.filename == str(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_missing_directory_error_names_the_requested_file(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        smc.save_constellation(smc.psk(2), path := tmp_path / "missing" / "points.csv")
    assert raised.value.filename == str(path)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_explicit_checkpoint_on_a_full_disk_is_rejected(is_resumed, key, tmp_path):
    if is_resumed:
        run_sweep(key, checkpoint=tmp_path)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(ValueError) as raised, limit_file_size(0):
        run_sweep(key, checkpoint=tmp_path)
    assert str(raised.value).startswith(f"checkpoint {tmp_path} cannot be written ({REASON})")
    assert sorted(tmp_path.iterdir()) == files


def test_checkpoint_is_rejected_if_its_settings_do_not_fit(tmp_path):
    with pytest.raises(ValueError, match=r"checkpoint .* cannot be written"), limit_file_size(8000):
        Checkpoint(tmp_path, {"source": "x" * 10_000}, {})


def test_automatic_checkpoint_resumes_on_a_full_disk(tmp_path):
    automatic = Automatic(tmp_path, "purpose", lambda path: None)
    with Checkpoint(automatic, *SETTINGS) as checkpoint:
        checkpoint.add("result", 1)
    with limit_file_size(0):
        resumed = Checkpoint(automatic, *SETTINGS)
    assert [note for note, _ in resumed.take("result")] == [1]


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        ("rate", "--out", "table.csv"),
        ("rate", "--save", "table.npz"),
        ("rate", "--plot", "table.png"),
        ("rate", "--checkpoint", "work"),
        ("optimize", "--out", "points.csv"),
    ],
)
def test_command_rejects_an_output_on_a_full_disk(command, option, name, tmp_path, capsys):
    arguments = [command, "awgn", "--input", "bpsk", "--snr-db", "0", option, str(tmp_path / name)]
    with limit_file_size(0):
        status = cli.run(arguments)
    output = capsys.readouterr()
    assert status == 2 and not output.out
    assert f"error: {option} {tmp_path / name} cannot be written ({REASON})" in output.err


def test_failed_records_are_retried_in_order_with_one_warning(tmp_path):
    checkpoint = Checkpoint(tmp_path, *SETTINGS)
    with warnings.catch_warnings(record=True, action="always") as caught, limit_file_size(0):
        for number in 0, 1:
            checkpoint.add("result", number, np.full(3, number))
            checkpoint.save()
    assert len(caught) == 1 and f"{tmp_path} cannot be written" in str(caught[0].message)
    assert read_notes(tmp_path, "result") == []
    checkpoint.add("result", 2, np.full(3, 2))
    checkpoint.save()
    records = Checkpoint(tmp_path, *SETTINGS).take("result")
    assert [(note, values.tolist()) for note, values in records] == [(n, [n] * 3) for n in range(3)]


def test_results_are_saved_when_samples_do_not_fit(tmp_path):
    checkpoint = Checkpoint(tmp_path, *SETTINGS)
    checkpoint.add("sample", 0, np.zeros(10_000), is_sample=True)
    checkpoint.add("result", 1)
    with pytest.warns(UserWarning, match=REASON), limit_file_size(8000):
        checkpoint.save()
    assert (read_notes(tmp_path, "sample"), read_notes(tmp_path, "result")) == ([], [1])
    checkpoint.save()
    assert (read_notes(tmp_path, "sample"), read_notes(tmp_path, "result")) == ([0], [1])


def test_backlog_waits_for_the_interval_and_is_split_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_FILE_BYTES", 1000)
    monkeypatch.setattr(checkpoint_module, "_INTERVALS", (3600, 3600))
    checkpoint = Checkpoint(tmp_path, *SETTINGS)
    for number in range(7):
        checkpoint.add("sample", number, np.zeros(100), is_sample=True)
    with pytest.warns(UserWarning, match=REASON), limit_file_size(0):
        checkpoint.save_if_due()
    checkpoint.save_if_due()
    assert read_notes(tmp_path, "sample") == []
    checkpoint.save()
    assert read_notes(tmp_path, "sample") == list(range(7))
    assert len(list(tmp_path.glob("work-*"))) == 3
