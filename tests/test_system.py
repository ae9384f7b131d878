"""Behavior that differs between operating systems, as far as it can be simulated on Linux."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from poolcli.engine.planning.resources import ResourceBudget
from poolcli.runtime import system

MACOS_F_FULLFSYNC = 51
MIB = 2**20
NODE_CPU_COUNT = 64
NODE_MEMORY_MIB = 2**18


def test_read_and_write_above_transfer_limit_are_split(monkeypatch):
    monkeypatch.setattr(system, "_MAX_TRANSFER_BYTES", 4)
    monkeypatch.setattr(os, "preadv", mock.Mock(wraps=os.preadv))
    monkeypatch.setattr(os, "pwrite", mock.Mock(wraps=os.pwrite))
    buffer = bytearray(12)
    with open("file", "w+b") as file:
        system.write_at_offset(file.fileno(), memoryview(b"0123456789"), 2)
        assert system.read_at_offset(file.fileno(), memoryview(buffer), 2) == 10
    assert buffer == b"0123456789\0\0"
    assert [len(call.args[1]) for call in os.pwrite.call_args_list] == [4, 4, 2]
    assert max(len(call.args[1][0]) for call in os.preadv.call_args_list) == 4


def test_sync_on_macos_flushes_drive_cache_by_default(monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", MACOS_F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, command: commands.append(command))
    system.sync_path(".")
    system.sync_path(".", flushes_drive_cache=False)
    assert commands == [MACOS_F_FULLFSYNC]


def test_case_sensitivity_probe_leaves_no_file():
    Path("a").touch()
    assert system.is_case_insensitive(".") == Path("A").exists()
    assert os.listdir() == ["a"]


def test_command_on_windows_recommends_wsl():
    script = """import signal, sys
sys.platform, sys.modules["fcntl"] = "win32", None
del signal.SIGHUP, signal.SIGPIPE
import poolcli.__main__"""
    result = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "WSL" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def cgroup_directory(monkeypatch):
    """The version 2 cgroup of this process, on a simulated node without any limit."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "process_cpu_count", lambda: NODE_CPU_COUNT)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": MIB, "SC_PHYS_PAGES": NODE_MEMORY_MIB}.get)
    monkeypatch.setattr(system, "_CGROUP_MEMBERSHIP_PATH", "membership")
    monkeypatch.setattr(system, "_CGROUP_ROOT_PATH", "cgroups")
    for name in ("_read_cpu_quotas", "_read_cgroup_memory_limits"):  # without their caches
        monkeypatch.setattr(system, name, getattr(system, name).__wrapped__)
    Path("membership").write_text("0::/job/step\n")
    directory = Path("cgroups/job/step")
    directory.mkdir(parents=True)
    return directory


@pytest.mark.usefixtures("cgroup_directory")
@pytest.mark.parametrize(
    ("variables", "expected_mib", "expected_cpu_count"),
    [
        ({}, NODE_MEMORY_MIB, NODE_CPU_COUNT),
        ({"MEM_PER_NODE": "4000", "CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8"}, 4000, 4),
        ({"MEM_PER_CPU": "1000", "CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8"}, 4000, 4),
        ({"MEM_PER_CPU": "1000", "CPUS_ON_NODE": "8"}, 8000, 8),
        ({"MEM_PER_CPU": "1000"}, 1000, NODE_CPU_COUNT),
        ({"MEM_PER_GPU": "3000", "GPUS_ON_NODE": "2"}, 6000, NODE_CPU_COUNT),
        ({"MEM_PER_NODE": "0", "CPUS_PER_TASK": "0"}, NODE_MEMORY_MIB, NODE_CPU_COUNT),
        ({"MEM_PER_NODE": "", "CPUS_PER_TASK": "many"}, NODE_MEMORY_MIB, NODE_CPU_COUNT),
        ({"MEM_PER_NODE": "9999999", "CPUS_PER_TASK": "999"}, NODE_MEMORY_MIB, NODE_CPU_COUNT),
    ],
)
def test_default_budget_in_slurm_allocation_has_its_cpus_and_half_its_memory(
    variables, expected_mib, expected_cpu_count, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    budget = ResourceBudget.from_memory_limit(None, None)
    assert budget.baseline_bytes + budget.max_buffer_bytes == expected_mib * MIB // 2
    assert budget.thread_count == expected_cpu_count


@pytest.mark.parametrize("name", ["memory.high", "memory.max", "../memory.high"])
def test_usable_memory_under_several_cgroup_limits_is_the_smallest(name, cgroup_directory):
    (cgroup_directory / "memory.high").write_text("max\n")
    (cgroup_directory / "memory.max").write_text(f"{2000 * MIB}\n")
    (cgroup_directory / name).write_text(f"{600 * MIB}\n")
    assert system.get_usable_memory_bytes() == 600 * MIB
