import pytest

from parsearch.evaluate.runtime.cgroups import cgroup_headroom

JOB, UNLIMITED = "system.slice/slurmstepd.scope/job_7", 2**63 - 4096
SYSTEMS = {
    "Slurm, version 2": (
        f"0::/{JOB}/step_0/user/task_0",
        {
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_0/user/memory.max": 9000,
            f"{JOB}/step_0/user/memory.current": 1000,
            f"{JOB}/memory.max": 8000,
            f"{JOB}/memory.current": 5000,
            f"{JOB}/memory.stat": "anon 2900\nfile 2100\nactive_file 500\ninactive_file 1500",
            "system.slice/other.scope/memory.max": 1,
        },
        5000,
    ),
    "Slurm, version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/other\n0::/",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": 1,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": 8000,
            "memory/slurm/job_7/memory.usage_in_bytes": 3000,
            "memory/slurm/job_7/memory.stat": "inactive_file 0\ntotal_inactive_file 1000",
        },
        6000,
    ),
    "a container that sees its own level alone": (
        "4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 700},
        700,
    ),
    "over its limit": ("0::/", {"memory.max": 10, "memory.current": 12}, 0),
    "no limit": ("0::/user.slice", {"user.slice/memory.max": "max"}, None),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_cgroup_counts_less_what_is_in_use(tmp_path, system):
    groups, files, expected = SYSTEMS[system]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(cgroup_headroom(tmp_path), default=None) == expected
