"""``LifeSciencesRunPipelineOperator``, with actions that really run."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider.exceptions import InvalidArgument, Unreachable
from airflow_hpc_provider.operators.life_sciences import LifeSciencesRunPipelineOperator
from tests.labs.base import wait_until

RETRY = {"retries": 1, "retry_delay": timedelta(0)}


def action(line, **fields):
    return {"imageUri": "bash", "commands": ["-c", line], **fields}


def body_of(*actions, **pipeline):
    machine = {"machineType": "n1-standard-1", "disks": [{"name": "work"}]}
    resources = {"regions": ["us-central1"], "virtualMachine": machine}
    return {"pipeline": {"actions": list(actions), "resources": resources, **pipeline}}


@pytest.fixture
def run_pipeline(google_site, cloud, run_dag, request):
    def run(body, **arguments):
        with DAG(request.node.originalname) as dag:
            LifeSciencesRunPipelineOperator(
                task_id="Run.It",
                body=body,
                location="us-central1",
                gcp_conn_id=google_site.conn_id,
                **arguments,
            )
        before = cloud.job_ids()
        result = run_dag(dag)
        result.job_ids = [job_id for job_id in cloud.job_ids() if job_id not in before]
        return result

    return run


@pytest.mark.parametrize("deferrable", [True, False])
def test_actions_share_a_disk_and_the_result_is_an_operation(run_pipeline, cloud, deferrable):
    body = body_of(
        action("sleep 600", runInBackground=True),
        action("echo $GREETING {{ task.task_id }} > /a/file", mounts=[{"disk": "work", "path": "/a"}]),
        action(
            "touch /b/new", mounts=[{"disk": "work", "path": "/b", "readOnly": True}], ignoreExitStatus=True
        ),
        action("ls /b; cat /b/file", mounts=[{"disk": "work", "path": "/b"}], environment={"PW": "hunter22"}),
        environment={"GREETING": "hello"},
        timeout="7200s",
    )
    result = run_pipeline({**body, "labels": {"sample": "a1"}}, deferrable=deferrable)

    assert result.state == "success", result
    (job_id,) = result.job_ids
    assert cloud.output(job_id).endswith("Read-only file system\nfile\nhello Run.It\n")
    operation = result.xcom("Run.It")
    metadata = operation["metadata"]
    assert operation["done"] is True and "error" not in operation and operation["name"].endswith(job_id)
    assert metadata["labels"] == {"sample": "a1"}
    assert metadata["pipeline"]["resources"] == body["pipeline"]["resources"]
    assert metadata["pipeline"]["timeout"] == "7200s"
    assert "to SUCCEEDED" in metadata["events"][0]["description"]
    (worker,) = (event["workerAssigned"] for event in metadata["events"] if "workerAssigned" in event)
    assert (worker["zone"], worker["machineType"]) == ("us-central1-b", "n1-standard-1")
    assert "hunter22" not in json.dumps(operation) + result.log
    assert result.xcom("Run.It", "job")["state"] == "completed"
    assert result.log.count("shut the Life Sciences API down") == 1


def test_a_failed_action_fails_the_task_and_a_retry_runs_a_new_job(run_pipeline, cloud):
    result = run_pipeline(
        body_of(action("exit 14"), action("echo no"), action("echo yes", alwaysRun=True)), **RETRY
    )
    assert [(error.state, error.exit_code) for error in result.errors("Run.It")] == [("failed", 14)] * 2
    assert [cloud.output(job_id) for job_id in result.job_ids] == ["yes\n"] * 2


def test_the_pipelines_timeout_is_a_time_limit(run_pipeline):
    assert run_pipeline(body_of(action("sleep 600"), timeout="1s")).error("Run.It").state == "time_limit"


@pytest.mark.parametrize("reached_google", [True, False])
def test_a_retry_after_dying_in_mid_submission_makes_one_job_in_all(
    run_pipeline, monkeypatch, reached_google
):
    from airflow_hpc_provider.operators import pipeline_execution

    submit, asked_for = pipeline_execution.submit, []

    def die_once(service, run, *others):
        asked_for.append(run.job_id)
        if reached_google or len(asked_for) > 1:
            submit(service, run, *others)
        if len(asked_for) == 1:
            raise RuntimeError("the worker died")

    monkeypatch.setattr(pipeline_execution, "submit", die_once)
    result = run_pipeline(body_of(action("true")), **RETRY)
    assert (result.state, result.task("Run.It").try_number) == ("success", 2)
    assert result.job_ids == asked_for[:1]


def test_a_new_job_waits_until_those_of_earlier_tries_have_ended(backend, cloud):
    from airflow_hpc_provider.google.pipeline_runs import PipelineRun, submit
    from airflow_hpc_provider.google.pipeline_schema import parse_body
    from airflow_hpc_provider.google.pipelines import translate

    job = translate(parse_body(body_of(action("sleep 600"))), "us-central1").job
    old, new, other = (PipelineRun(f"try-{name}", "test-project/us-central1", name) for name in "abc")
    submit(backend.service, old, job, "task", {old.place})
    submit(backend.service, other, job, "other-task", {old.place})

    with pytest.raises(Unreachable, match="try-a of an earlier try"):
        submit(backend.service, new, job, "task", {old.place})
    wait_until(lambda: cloud.job_ids(live=True) == ["try-c"])
    submit(backend.service, new, job, "task", {old.place})
    assert cloud.job_ids(live=True) == ["try-c", "try-b"]


def test_execution_timeout_cancels_the_job(run_pipeline, cloud):
    result = run_pipeline(body_of(action("sleep 600")), execution_timeout=timedelta(seconds=3))
    assert result.state == "failed"
    wait_until(lambda: not cloud.job_ids(live=True), "the job to be cancelled")


@pytest.mark.parametrize(("lever", "state"), [("cancel", "cancelled"), ("delete", "lost")])
def test_a_cancel_from_outside_ends_the_task(run_pipeline, cloud, lever, state):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: getattr(cloud, lever)(*wait_until(lambda: cloud.job_ids(live=True))))
        result = run_pipeline(body_of(action("sleep 600")))
    assert result.error("Run.It").state == result.xcom("Run.It", "job")["state"] == state


def test_an_untranslatable_pipeline_submits_nothing(run_pipeline):
    result = run_pipeline(body_of(action("cat /google/logs/output")))
    assert isinstance(result.error("Run.It"), InvalidArgument) and result.job_ids == []


def test_a_clear_starts_over_and_a_kill_leaves_no_vm(airflow_lab, google_site, cloud):
    dag_id = airflow_lab.add_dag(f"""
        from airflow.sdk import DAG
        from airflow_hpc_provider.operators.life_sciences import LifeSciencesRunPipelineOperator

        with DAG("pipeline_clear_and_kill"):
            LifeSciencesRunPipelineOperator(
                task_id="run",
                body={body_of(action("sleep 600"))},
                location="us-central1",
                gcp_conn_id="google_site",
            )
    """)
    run = airflow_lab.trigger(dag_id)
    wait_until(lambda: "is running" in run.log("run", 1), "the trigger to see the job")
    (first,) = google_site.live_jobs()

    run.clear("run")
    wait_until(lambda: "is running" in run.log("run", 2), "the trigger to see a second job")
    (second,) = google_site.live_jobs()
    assert second != first and cloud.job(first)["status"]["state"] == "CANCELLED"

    run.mark("run", "failed")
    wait_until(lambda: cloud.job(second)["status"]["state"] == "CANCELLED", "the job to be cancelled")
