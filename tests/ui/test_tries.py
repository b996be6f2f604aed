from uuid import UUID, uuid4

import pytest

from airflow_hpc_provider.ui.tries import Try, every_job

NOW = 1_700_000_000_000


def attempt(number, job_id, job_state, task_state="failed", current=False, **xcom):
    job = {"backend": "slurm", "job_id": job_id, "workdir": f"/w/{job_id}", "state": job_state}
    return Try(uuid4(), "align", -1, (UUID(int=0), -1), number, task_state, current, {"job": job, **xcom})


def trace(job_id, number, status):
    return {"name": "align", "native_id": job_id, "task_id": job_id, "attempt": number, "status": status}


def listed(*tries):
    return [(job.job_id, job.state) for _, job in every_job(tries, NOW)]


def test_an_earlier_try_is_listed_once_from_either_source():
    failed = trace("1", 1, "FAILED")
    first = attempt(1, "1", "out_of_memory", trace=failed)
    second = attempt(2, "2", "completed", trace=trace("2", 2, "COMPLETED"), earlier_traces=[failed])
    assert listed(first, second) == [("1", "out_of_memory"), ("2", "completed")]
    assert listed(second) == [("1", "failed"), ("2", "completed")]


def test_an_adopted_job_is_listed_once():
    assert listed(attempt(1, "1", "running"), attempt(2, "1", "running", "deferred", True)) == [
        ("1", "running")
    ]


def test_an_element_that_a_retry_carries_over_is_listed_once():
    done, failed, again = (
        trace("1_0", 1, "COMPLETED"),
        trace("1_1", 1, "FAILED"),
        trace("2_0", 2, "COMPLETED"),
    )
    first = attempt(1, "1", "failed", trace=failed, traces=[done, failed])
    second = attempt(2, "2", "completed", trace=again, traces=[done, again], earlier_traces=[failed])
    assert listed(first, second) == [("1_0", "completed"), ("1_1", "failed"), ("2_0", "completed")]


def test_a_job_is_not_shown_as_running_once_its_task_has_stopped_waiting():
    cleared = attempt(1, "1", "running", "deferred")
    assert listed(cleared) == listed(attempt(1, "1", "running", "failed", True)) == [("1", "unwatched")]
    second = attempt(2, "2", "pending", "deferred", True, earlier_traces=[trace("1", 1, "ABORTED")])
    assert listed(cleared, second) == [("1", "cancelled"), ("2", "pending")]


@pytest.mark.parametrize("value", [None, 5, "text", ["a"], {"state": "NY"}, {"backend": 1, "workdir": 2}])
def test_another_tasks_xcom_under_our_keys_is_no_job(value):
    other = attempt(1, "1", "running")
    other.xcom = {"job": value, "trace": value, "traces": value}
    assert listed(other) == []
    assert not other.is_stored_elsewhere


def test_a_live_array_shows_its_progress_and_not_the_time_limit_of_one_element():
    details = {"time": 60_000, "start": NOW - 600_000, "progress": {"total": 4000, "done": 12, "failed": 0}}
    (job,) = attempt(1, "1", "running", "deferred", True, job_details=details).jobs(NOW)
    assert (job.ran, job.time_limit, job.note) == (600_000, None, "12 of 4,000 elements")


def test_values_in_a_custom_backend_are_noticed():
    one = attempt(1, "1", "completed", traces="s3://bucket/key")
    assert one.is_stored_elsewhere
    assert listed(one) == [("1", "completed")]
