import json
import os

import pytest


def check(hpc, conn_id, *more):
    printed = hpc("check", conn_id, "--output", "json", *more)
    assert printed.status == (printed.rows[-1]["result"] == "failed")
    return printed.rows


def test_a_working_connection_passes_every_step(hpc, site):
    findings = check(hpc, site.conn_id)
    assert {finding["result"] for finding in findings} == {"ok"}, findings
    assert [finding["step"] for finding in findings[-4:]] == [
        "scheduler",
        "work folder",
        "job",
        "shared folder",
    ]


def test_a_check_leaves_no_job_folder(hpc, local_site, own_connection):
    conn_id, work_dir = own_connection(local_site)
    assert "ok       shared folder" in hpc("check", conn_id).out
    assert os.listdir(f"{work_dir}/hooks") == []


@pytest.mark.parametrize(
    ("extras", "step", "detail", "fix"),
    [
        ({"scheduler": "pbs"}, "connection", "pbs", "Admin > Connections"),
        ({"host_key": None}, "host key", "SHA256:", "host_key"),
        ({"key_file": "/dev/null"}, "login", "key", "with ssh"),
        ({"scheduler": "lsf"}, "scheduler", "not found", "setup"),
        ({"work_dir": "/usr/jobs"}, "work folder", "Permission denied", "work_dir"),
        ({"defaults": {"account": "none"}}, "job", "Invalid account", "defaults"),
    ],
)
def test_a_failure_comes_with_its_fix(hpc, slurm_site, own_connection, extras, step, detail, fix):
    failure = check(hpc, own_connection(slurm_site, **extras)[0])[-1]
    assert (failure["step"], failure["result"]) == (step, "failed"), failure
    assert detail in failure["detail"] and fix in failure["fix"]


def test_a_job_that_stays_queued_is_explained_and_cancelled(hpc, slurm_site, own_connection):
    conn_id, _ = own_connection(slurm_site, defaults={"job_queue": "parked"})
    failure = check(hpc, conn_id, "--timeout", "5s")[-1]
    assert "still pending" in failure["detail"] and "job_queue" in failure["fix"]
    assert failure["detail"].split()[1] not in slurm_site.live_jobs()


def test_a_work_folder_that_the_nodes_cannot_see(hpc, slurm_site, own_connection):
    conn_id, work_dir = own_connection(slurm_site, file_delay=1)
    # The nodes are this machine, so the job is given a path that does not exist.
    elsewhere = f"""sed 's|{work_dir}|/unmounted|g' | /usr/bin/sbatch "${{@//'{work_dir}'//unmounted}}" """
    with slurm_site.lab.shim("sbatch", elsewhere):
        failure = check(hpc, conn_id)[-1]
    assert failure["step"] == "shared folder", failure
    assert "cannot see that folder" in failure["detail"] and "work_dir" in failure["fix"]


def test_an_ssh_connection_takes_its_scheduler_from_the_command_line(hpc, slurm_site, add_connection):
    plain = json.loads(slurm_site.connection_with(scheduler=None, no_host_key_check=True, host_key=None))
    conn_id = add_connection("plain_ssh", {**plain, "conn_type": "ssh"})
    assert "Set scheduler" in check(hpc, conn_id)[-1]["detail"]
    results = {finding["step"]: finding["result"] for finding in check(hpc, conn_id, "--scheduler", "slurm")}
    assert (results["host key"], results["job"]) == ("warning", "ok")
