"""Laptops and containers: their limits, their consoles, and the caches that are kept on them."""

import os
import subprocess
import time
from pathlib import Path

import jax
import pytest
from conftest import command

from optomotor import BadInput, compile_cache, containers, machine
from optomotor.compiling import jax_session
from optomotor.processes import Worker
from optomotor.training import loop, progress

GB = 10**9
GROUPS = {
    "0::/job/step": {
        "job/cpu.max": "150000 100000",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": 2 * GB,
        "job/memory.current": GB,
        "job/memory.stat": f"anon 5\ninactive_file {GB // 2}",
        "job/step/memory.max": "max",
    },
    "3:memory:/docker/unseen\n2:cpu,cpuacct:/docker/unseen": {
        "cpu/cpu.cfs_quota_us": 150_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 2 * GB,
        "memory/memory.usage_in_bytes": GB,
        "memory/memory.stat": f"total_inactive_file {GB // 2}",
    },
}


@pytest.mark.parametrize("membership", GROUPS, ids=["version 2", "version 1"])
def test_a_containers_limits_are_respected(membership, monkeypatch):
    for name, text in {**GROUPS[membership], "self": membership}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(containers, "MEMBERSHIP", Path("self"))
    monkeypatch.setattr(containers, "MOUNT", Path())
    monkeypatch.setattr(machine, "_cpu_quota", containers.cpu_quota)
    monkeypatch.setattr(machine, "_visible_cores", lambda: 64)
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    assert (machine.cores(), containers.memory_left()) == (2, 1.5 * GB)
    with machine.limited_threads():
        assert os.environ["PJRT_NPROC"] == "2"
    assert "PJRT_NPROC" not in os.environ
    with pytest.raises(BadInput, match="GB of memory"):
        machine.require_memory(2 * GB, "replay")


def test_list_prints_to_a_windows_pipe():
    done = subprocess.run(command("list"), capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, b"ALGORITHMS" in done.stdout) == (0, True)


def test_a_worker_is_asked_to_stop_without_a_signal_between_processes(monkeypatch):
    def work_until_asked():
        with loop._interrupts() as interrupted:
            Path("working").touch()
            while not interrupted():
                time.sleep(0.01)
        return "saved"

    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)  # As on Windows.
    worker = Worker(work_until_asked)
    worker.send()
    while worker.alive and not Path("working").exists():
        pass
    worker.interrupt()
    assert worker.receive() == "saved"
    worker.close()


def compile_something(number):
    with jax_session():
        jax.jit(lambda x: x * number + 12345)(1.0)
    return sorted(Path("cache").glob("*lambda*"))


def test_a_cut_entry_of_the_compile_cache_mends_itself(monkeypatch):
    monkeypatch.setenv("OPTOMOTOR_CACHE", str(Path("cache").absolute()))
    (entry,) = compile_something(2)
    entry.write_bytes(entry.read_bytes()[:20])
    assert compile_something(2) == [entry]
    assert entry.stat().st_size > 20


def test_the_compile_cache_drops_its_oldest_entries(monkeypatch):
    monkeypatch.setenv("OPTOMOTOR_CACHE", str(Path("cache").absolute()))
    (oldest,) = compile_something(2)
    os.utime(oldest, (1, 1))
    monkeypatch.setattr(compile_cache, "MAX_CACHE_BYTES", 1.5 * oldest.stat().st_size)
    (kept,) = compile_something(3)
    assert kept != oldest


def test_a_long_update_is_not_silent(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.05)
    with progress.Progress("cnn", "accuracy", quiet=False):
        time.sleep(0.5)
    assert "still working" in capsys.readouterr().err
