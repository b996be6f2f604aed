import pytest

from airflow_hpc_provider.hooks.hpc import HpcHook
from tests.cli.tasks import leave_job_behind, set_state
from tests.labs.base import wait_until


def listed(hpc, conn_id, *more):
    return {row["job_id"]: row for row in hpc("jobs", conn_id, "--output", "json", *more).rows}


@pytest.mark.parametrize("site", ["slurm", "lsf", "google"], indirect=True)
def test_an_orphan_is_listed_and_cancelled(hpc, run_dag, site):
    run, job_id = leave_job_behind(run_dag, site.conn_id, f"orphan_{site.name}")
    row = listed(hpc, site.conn_id)[job_id]
    assert (row["dag_id"], row["run_id"], row["task_id"]) == (run.dag_id, run.run_id, "left")
    assert (row["task_state"], row["task_waiting"]) == ("failed", False)

    assert job_id in [row["job_id"] for row in hpc("cancel", site.conn_id, "--orphans", "-o", "json").rows]
    wait_until(lambda: job_id not in site.live_jobs(), "the job to end")


def test_only_orphans_are_cancelled_as_orphans(hpc, run_dag, slurm_site, own_connection):
    conn_id, _ = own_connection(slurm_site)
    run, retried = leave_job_behind(run_dag, conn_id, "retried")
    set_state(run, "up_for_retry")
    hooked = HpcHook(conn_id).submit(script="sleep 600", array=2).job_id
    by_hand = slurm_site.lab.ssh.run(
        "sbatch --parsable -J '[/b]:smile:' -o /dev/null --wrap 'sleep 600'"
    ).strip()
    ids = [retried, hooked, by_hand]

    rows = listed(hpc, conn_id)
    assert [rows[job_id]["task_waiting"] for job_id in ids] == [True, None, None]
    assert "([/b]:smile:)" in hpc("jobs", conn_id).out
    assert hpc("cancel", conn_id, "--orphans", "-o", "json").rows == []
    assert "no live job 999999" in hpc("cancel", conn_id, by_hand, "999999").err
    assert set(ids) <= set(slurm_site.live_jobs())

    assert hpc("cancel", conn_id, *ids).status == 0
    wait_until(lambda: not set(ids) & set(slurm_site.live_jobs()), "the jobs to end")
    assert not set(ids) & set(listed(hpc, conn_id))
    ended = listed(hpc, conn_id, "--since", "1h")[retried]
    assert (ended["state"], ended["dag_id"]) == ("cancelled", "retried")


def test_another_airflows_job_is_no_orphan(hpc, run_dag, local_site, own_connection, monkeypatch):
    conn_id, _ = own_connection(local_site)
    _, job_id = leave_job_behind(run_dag, conn_id, "foreign")
    monkeypatch.setenv("AIRFLOW_VAR_HPC_DEPLOYMENT_ID", "another")
    row = listed(hpc, conn_id)[job_id]
    assert (row["task_state"], row["task_waiting"]) == ("another Airflow", None)
    assert hpc("cancel", conn_id, "--orphans", "-o", "json").rows == []
    assert hpc("cancel", conn_id, job_id).status == 0
