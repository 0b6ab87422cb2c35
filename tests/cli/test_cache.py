import os
import signal
import time
from collections import defaultdict
from pathlib import Path

import pytest

import jaxsmc as smc
from jaxsmc import cli
from jaxsmc.cli import cache
from jaxsmc.storage import checkpoint as storage
from tests.processes import start_process, wait_for_processes


def test_full_or_unwritable_cache_does_not_stop_a_command(key, tmp_path, monkeypatch):
    def raise_disk_full(file, tree):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(storage, "_write", raise_disk_full)
    (blocked := tmp_path / "file").touch()
    for directory, message in (tmp_path, "No space left"), (blocked, "could not resume"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
        with pytest.warns(UserWarning, match=message), cache.resumable(None, None) as checkpoint:
            assert smc.sweep(
                key, smc.psk(4), smc.AWGN, {"snr_db": [0, 1]}, checkpoint=checkpoint
            ).converged.all()


@pytest.fixture
def environment(monkeypatch):
    """A copy of the environment, without JAX's settings."""
    variables = {name: text for name, text in os.environ.items() if not name.startswith("JAX_")}
    monkeypatch.setattr(os, "environ", variables)
    return variables


@pytest.mark.parametrize(
    ("root_mode", "mode"), [(0o777, 0o700), (0o770, 0o700), (0o700, 0o777), (0o750, 0o770)]
)
def test_cache_writable_by_others_is_not_used(own_cache, environment, root_mode, mode):
    for name in "compiled", "checkpoints":
        (own_cache / name).mkdir(parents=True)
        (own_cache / name).chmod(mode)
    own_cache.chmod(root_mode)
    with pytest.warns(UserWarning, match="is writable by other users"):
        cache.enable_compilation_cache()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment
    with pytest.warns(UserWarning, match="cache"), cache.resumable(None, None) as checkpoint:
        assert checkpoint is None


def test_cache_of_another_user_is_not_used(environment, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="belongs to another user"):
        cache.enable_compilation_cache()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_requested_cache_is_used_unless_world_writable(own_cache, environment, tmp_path):
    own_cache.mkdir(0o700)
    (own_cache / "compiled").mkdir()
    (own_cache / "compiled").chmod(0o775)  # as under a umask of 002
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path)
    cache.enable_compilation_cache()
    assert environment["JAX_COMPILATION_CACHE_DIR"] == str(tmp_path)
    tmp_path.chmod(0o777)
    with pytest.warns(UserWarning, match="is writable by other users"):
        cache.enable_compilation_cache()
    assert environment["JAX_COMPILATION_CACHE_DIR"] == str(own_cache / "compiled")


def run_command(**variables):
    process = start_process("jaxsmc", *["rate", "awgn", "--snr-db", "0", "--quiet"], **variables)
    return wait_for_processes(process)[0]


@pytest.mark.long
def test_only_the_damaged_entry_is_replaced(own_cache, environment):
    expected_output, directory = run_command(), own_cache / "compiled"
    entries_by_function = defaultdict(list)
    for entry in directory.iterdir():
        entries_by_function[entry.name.rsplit("-", 2)[0]].append(entry)
        os.utime(entry, (0, 0))
    damaged, sibling, *_ = max(entries_by_function.values(), key=len)
    damaged.write_bytes(b"damaged")
    assert run_command() == expected_output
    assert damaged.read_bytes() != b"damaged" and sibling.exists()
    assert [entry for entry in directory.iterdir() if entry.stat().st_mtime] == [damaged]


@pytest.mark.long
def test_max_size_limits_the_cache_without_disabling_it(own_cache, environment):
    run_command(JAX_COMPILATION_CACHE_MAX_SIZE="20000")
    assert 0 < sum(entry.stat().st_size for entry in own_cache.glob("compiled/*-cache")) <= 20000


@pytest.mark.long
def test_a_killed_command_resumes_by_itself(tmp_path, own_cache):
    line = f"rate wiener --sigma-w 0.5 --snr-db 0:8:1 --tol 0.001 --out {tmp_path}/"
    process = start_process("jaxsmc", *f"{line}killed.csv".split())
    while not any(own_cache.glob("checkpoints/*/work-*")) and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    wait_for_processes(process, statuses=[-signal.SIGKILL])
    (output,) = wait_for_processes(start_process("jaxsmc", *f"{line}killed.csv".split()))
    assert "resuming from" in output and not any(own_cache.glob("checkpoints/*"))
    assert any(Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", own_cache / "compiled")).iterdir())
    assert cli.run(f"{line}whole.csv --device cpu".split()) == 0
    assert (tmp_path / "killed.csv").read_text() == (tmp_path / "whole.csv").read_text()
