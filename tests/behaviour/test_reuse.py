"""Caching, the hook and the sensor."""

import pytest

from airflow_hpc_provider.exceptions import JobNotFound
from tests.jobs import Job, new_dag
from tests.labs.base import wait_until


def test_an_equal_job_is_taken_from_the_cache(job, site, tmp_path):
    source = site.write("cache-input", "one\n")

    def run(download):
        return job(
            script="cat cache-input > out",
            link_input_data=[source],
            download_output_data=[f"out > {tmp_path}/{download}"],
            outputs={"out": "out"},
            cache=True,
        )

    first, second = run("first"), run("second")
    site.write("cache-input", "changed\n")
    third = run("third")

    assert [one.trace["status"] for one in (first, second, third)] == ["COMPLETED", "CACHED", "COMPLETED"]
    assert second.xcom() == first.xcom() != third.xcom()
    assert second.xcom("staging")["inputs"] == first.xcom("staging")["inputs"]
    assert [(tmp_path / name).read_text() for name in ("second", "third")] == ["one\n", "changed\n"]
    assert "Cache hit" in second.log and "Submitted" not in second.log and "Cache miss" in third.log


def test_the_hook_submits_lists_and_cancels(site, run_dag):
    from airflow_hpc_provider.hooks.hpc import HpcHook

    hook = HpcHook(site.conn_id)
    job_id = hook.submit(script="sleep 100", memory="100M").job_id
    wait_until(lambda: hook.get_job(job_id).state == "running", "the job to run")
    assert job_id in [one.job_id for one in hook.list_jobs()]

    hook.cancel(job_id)

    assert (
        wait_until(lambda: (one := hook.get_job(job_id)).state.ended and one, "its end").state == "cancelled"
    )
    hook.cancel(job_id)
    with pytest.raises(JobNotFound):
        hook.get_job("no-such-job" if site.name == "google" else "987654")


@pytest.mark.parametrize(("script", "state"), [("sleep 1", "completed"), ("exit 4", "failed")])
def test_the_sensor_follows_a_job_from_elsewhere(site, run_dag, script, state):
    from airflow_hpc_provider.hooks.hpc import HpcHook
    from airflow_hpc_provider.sensors.hpc import HpcJobSensor

    job_id = HpcHook(site.conn_id).submit(script=script).job_id
    with new_dag() as dag:
        HpcJobSensor(task_id="job", hpc_conn_id=site.conn_id, job_id=job_id)

    sensed = Job(site, run_dag(dag))

    assert (sensed.job["job_id"], sensed.job["state"], sensed.succeeded) == (
        job_id,
        state,
        state == "completed",
    )
