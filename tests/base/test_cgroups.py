"""CPU quotas and memory limits, in the layouts that containers and schedulers give a process."""

import os

import pytest

from tiercache._base import machine

V1 = {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}
V1_UNLIMITED = V1 | {"cpu.cfs_quota_us": "-1\n"}
V2, V2_UNLIMITED = {"cpu.max": "250000 100000\n"}, {"cpu.max": "max 100000\n"}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "unused")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))

    def lay_out(membership, root, filesystem, folders):
        (tmp_path / "cgroup").write_text(f"9:cpuset:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(f"37 36 0:33 {root} {tmp_path}/mount rw shared:1 - {filesystem}\n")
        for folder, files in folders.items():
            (tmp_path / "mount" / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / "mount" / folder / name).write_text(text)

    return lay_out


@pytest.mark.parametrize(
    ("membership", "root", "folders", "cores"),
    [
        ("0::/", "/", {"": V2}, 3),
        ("0::/slurm/job/step", "/", {"slurm/job": V2, "slurm/job/step": V2_UNLIMITED}, 3),
        ("0::/a/b", "/", {"a": V2, "a/b": {"cpu.max": "50000 100000"}}, 1),
        ("0::/a", "/", {"a": V2_UNLIMITED, "other": V2}, 64),
        ("3:cpu,cpuacct:/pods/pod/box", "/", {"pods/pod": V1, "pods/pod/box": V1_UNLIMITED}, 3),
        ("3:cpu,cpuacct:/docker/abc", "/docker/abc", {"": V1}, 3),
        ("3:cpu,cpuacct:/docker/abc/job", "/docker/abc", {"": V1_UNLIMITED, "job": V1}, 3),
        ("3:cpu,cpuacct:/", "/", {"": V1_UNLIMITED}, 64),
    ],
)
def test_the_tightest_quota_decides_the_cores(lay_out, membership, root, folders, cores):
    lay_out(membership, root, "cgroup2 none rw" if membership[0] == "0" else "cgroup none rw,cpu,cpuacct", folders)
    assert machine.core_count() == cores


def test_a_memory_limit_inside_a_container(lay_out):
    lay_out(
        "4:memory:/docker/abc/job", "/docker/abc", "cgroup none rw,memory", {"job": {"memory.limit_in_bytes": "4096"}}
    )
    assert machine.memory_bytes() == 4096
