"""The backend's half that talks to Batch, through Google's real client."""

import logging
import secrets
from dataclasses import replace

import pytest

from airflow_hpc_provider.exceptions import AccessDenied, Unreachable
from airflow_hpc_provider.google.definitions import Place, own_labels
from airflow_hpc_provider.google.pipeline_schema import parse_body
from airflow_hpc_provider.google.pipelines import translate
from airflow_hpc_provider.jobs.attempts import CANCELLED, parse_attempt
from airflow_hpc_provider.jobs.backend import Batch, FileStream
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Request
from airflow_hpc_provider.jobs.states import Accepted, Busy, JobRef, Refused, State, Unclear
from tests.labs.base import wait_until
from tests.standins.google.lab import IMAGE, PROJECT, REGION

HOME = Place(PROJECT, REGION)


@pytest.fixture
def no_retries(monkeypatch):
    from airflow_hpc_provider.google import batch

    monkeypatch.setattr(batch, "_RETRY", batch._RETRY.with_timeout(0))


@pytest.fixture
def start(backend, cloud):
    """Starts a job that runs a line of bash, and returns its reference."""

    def start_job(line="sleep 600", place=HOME, tasks=1, **vm):
        action = {"imageUri": IMAGE, "commands": ["bash", "-c", line]}
        body = {"pipeline": {"actions": [action], "resources": {"virtualMachine": vm}}}
        job, token = translate(parse_body(body), place.region).job, secrets.token_hex(6)
        job["taskGroups"][0]["taskCount"] = tasks
        answer = backend.service.create(place, f"job-{token}", {**job, "labels": own_labels(token)})
        return JobRef(answer.job_id, token, cluster=answer.cluster)

    return start_job


@pytest.fixture
def job_folder(backend, cloud):
    """A planned job whose wrapper does nothing."""
    folder = JobFolder(f"gs://work/tests/1-{secrets.token_hex(6)}")
    plan = backend.plan(Request(folder, f"task-{folder.token}", container=IMAGE, cloud={"location": REGION}))
    backend.put([FileStream(folder.control)], fresh=folder.path)
    backend.write_texts({folder.submission(0): plan.submission, folder.wrapper: "true"})
    return folder


def submit(backend, folder):
    backend.submit(folder, Batch(0, 0, 0, 1))
    attempt = parse_attempt(0, backend.read_texts([folder.attempt(0)])[0])
    return CANCELLED if attempt.reply == CANCELLED else backend.read_answer(attempt.reply, attempt.status)


def rows_when(backend, ref, condition):
    def look():
        rows = backend.query([ref])[ref]
        return all(map(condition, rows)) and rows

    return wait_until(look, "the job's state", interval=0.02)


def row_when(backend, ref, state):
    return rows_when(backend, ref, lambda row: row.state is state)[0]


def test_an_attempt_is_made_once(backend, cloud, job_folder):
    accepted = Accepted(f"task-{job_folder.token}-0", str(HOME))
    assert submit(backend, job_folder) == submit(backend, job_folder) == accepted
    assert cloud.calls()["CreateJob"] == 1
    assert backend.find(JobRef("", job_folder.token)) == [accepted.job_id]


def test_a_lost_reply_makes_no_second_job(backend, cloud, job_folder):
    cloud.fail("CreateJob", "DEADLINE_EXCEEDED", after_doing_it=True)
    assert backend.find(JobRef("", job_folder.token)) == []
    answer = submit(backend, job_folder)
    assert backend.find(JobRef("", job_folder.token)) == [answer.job_id]


def test_a_job_that_exists_already_is_adopted_only_if_it_is_ours(backend, cloud, start):
    ref = start()
    job = cloud.job(ref.job_id)
    cloud.fail("CreateJob", "ALREADY_EXISTS", times=2)
    assert backend.service.create(HOME, ref.job_id, job) == Accepted(ref.job_id, str(HOME))
    assert isinstance(
        backend.service.create(HOME, ref.job_id, {**job, "labels": own_labels("other")}), Refused
    )


@pytest.mark.parametrize(
    ("codes", "answer"),
    [
        (["INVALID_ARGUMENT"], Refused),
        (["PERMISSION_DENIED"], Refused),
        (["RESOURCE_EXHAUSTED"], Busy),
        # The first call may have made the job.
        (["UNAVAILABLE", "RESOURCE_EXHAUSTED"], Unclear),
        (["UNAVAILABLE", "PERMISSION_DENIED"], Unclear),
    ],
)
def test_what_a_failed_submission_means(backend, cloud, job_folder, codes, answer):
    for code in codes:
        cloud.fail("CreateJob", code)
    result = submit(backend, job_folder)
    assert type(result) is answer and "The test asked for this failure" in result.message


def test_a_cancelled_folder_is_not_submitted(backend, cloud, job_folder):
    backend.write_texts({job_folder.cancelled: ""})
    assert submit(backend, job_folder) == CANCELLED
    assert cloud.calls()["CreateJob"] == 0


def test_one_list_call_per_project_and_region_serves_all_waiting_jobs(backend, cloud, start):
    places = [HOME, Place(PROJECT, "us-east1"), Place("other-project", REGION)]
    running = start()
    row_when(backend, running, State.RUNNING)
    cloud.set_out_of_quota(True)
    refs = [running, *(start(place=place) for place in places for _ in range(30))]
    wait_until(lambda: all(rows[0].reason for rows in backend.query(refs[1:]).values()), "the delays")
    before = cloud.calls()

    rows = backend.query(refs)

    assert cloud.calls() - before == {"ListJobs": 3}
    assert [rows[ref][0].state for ref in refs] == [State.RUNNING, *[State.PENDING] * 90]
    level, text = rows[refs[1]][0].notes[-1]
    assert level == logging.WARNING and "CODE_GCE_QUOTA_EXCEEDED" in text


def test_jobs_beyond_the_first_page_are_seen(backend, cloud, start, monkeypatch):
    monkeypatch.setattr("airflow_hpc_provider.google.batch._PAGE_SIZE", 2)
    cloud.set_out_of_quota(True)
    refs = [start() for _ in range(5)]
    assert all(backend.query(refs).values())
    assert (cloud.calls()["ListJobs"], cloud.calls()["GetJob"]) == (3, 0)


def test_a_running_job_says_where_it_is(backend, start):
    row = row_when(backend, start(machineType="n2-standard-2", preemptible=True), State.RUNNING)
    assert row.usage == {
        "machine_type": "n2-standard-2",
        "price_model": "spot",
        "zone": f"{REGION}-b",
    }
    command = f"gcloud compute ssh {row.nodes} --zone={REGION}-b --project={PROJECT}"
    assert sum(command in text for _, text in row.notes) == 1


@pytest.mark.parametrize(
    ("code", "state"),
    [(50001, State.PREEMPTED), (50002, State.NODE_FAILURE), (50005, State.TIME_LIMIT), (50000, State.FAILED)],
)
def test_a_reserved_code_is_a_state_and_never_an_exit_code(backend, cloud, start, code, state):
    ref = start()
    row_when(backend, ref, State.RUNNING)
    cloud.lose_vms(ref.job_id, code)
    row = row_when(backend, ref, state)
    assert row.exit_code is None and str(code) in row.reason


def test_a_job_that_fails_without_any_task_says_why(backend, start):
    row = row_when(backend, start(accelerators=[{"type": "nvidia-absent"}]), State.FAILED)
    assert "No zone has this accelerator" in row.reason


def test_each_task_of_an_array_has_its_own_ending(backend, start):
    rows = rows_when(
        backend, start("exit $BATCH_TASK_INDEX", tasks=3), lambda row: row.native_state == "FAILED"
    )
    assert [(row.index, row.state, row.exit_code) for row in rows] == [
        (0, State.COMPLETED, 0),
        (1, State.FAILED, 1),
        (2, State.FAILED, 2),
    ]


def test_cancelling_keeps_the_record_and_may_be_repeated(backend, start):
    ref = start()
    backend.cancel([ref])
    row_when(backend, ref, State.CANCELLED)
    backend.cancel([ref, replace(ref, job_id="unknown")])
    assert ref.job_id in [row.job_id for row in backend.list_jobs(3600, None, None)]
    assert ref.job_id not in [row.job_id for row in backend.list_jobs(0, None, None)]


def test_a_deleted_job_or_a_strangers_is_unknown(backend, cloud, start):
    deleted, alive = start(), start()
    cloud.delete(deleted.job_id)
    strangers = replace(alive, token="0" * 12)
    assert backend.query([deleted, strangers]) == {deleted: [], strangers: []}


def test_a_job_from_elsewhere_is_found_by_its_id_or_its_full_name(backend, start):
    away = Place("other-project", "us-east1")
    refs = [JobRef(start().job_id), JobRef(away.job_name(start(place=away).job_id))]
    assert [len(rows) for rows in backend.query(refs).values()] == [1, 1]


def test_no_answer_is_never_an_outcome(backend, cloud, start, no_retries):
    ref = start()
    for code, error in [
        ("UNAVAILABLE", Unreachable),
        ("INTERNAL", Unreachable),
        ("UNAUTHENTICATED", AccessDenied),
    ]:
        cloud.fail("ListJobs", code)
        with pytest.raises(error):
            backend.query([ref])
    cloud.make_region_unreachable()
    with pytest.raises(Unreachable, match="could not reach"):
        backend.query([ref])


def test_a_partial_list_of_tasks_is_an_outage(backend, cloud, start):
    ref = start("exit $BATCH_TASK_INDEX", tasks=2)
    wait_until(lambda: ref.job_id not in cloud.job_ids(live=True), "the job's end", interval=0.02)
    cloud.make_region_unreachable("tasks")
    with pytest.raises(Unreachable, match="could not reach"):
        backend.query([ref])


def test_a_project_that_refuses_hides_no_other_projects_jobs(backend, start):
    ours, refused = start(), JobRef("job", "token", cluster=f"closed-project/{REGION}")
    assert list(backend.query([refused, ours])) == [ours]


def test_a_backend_that_was_closed_meanwhile_is_an_outage(backend, start):
    ref = start()
    backend.close()
    with pytest.raises(Unreachable, match="closed"):
        backend.query([ref])
