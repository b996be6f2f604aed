"""
A few small jobs on a real project, if ``HPC_TEST_GOOGLE`` holds a connection's extras: see docs/google.md.

Without it they run on the stand-in, so that they are known to work before anyone pays for them.
"""

import json
import os
import secrets
from contextlib import ExitStack

import pytest

from airflow_hpc_provider.hooks.life_sciences import LifeSciencesHook
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.operators.life_sciences import LifeSciencesOperator, LifeSciencesRunPipelineOperator
from tests.jobs import new_dag
from tests.labs.base import wait_until
from tests.standins.google.lab import IMAGE, REAL_PROJECT

PATIENCE = 1800
pytestmark = [pytest.mark.timeout(PATIENCE), pytest.mark.xdist_group("google-project")]


@pytest.fixture
def hook(request, add_connection):
    """Its jobs work in a folder of their own, which is deleted afterwards."""
    if given := os.environ.get(REAL_PROJECT):
        extras = {"poll_interval": 10, **json.loads(given)}
    else:
        extras = json.loads(request.getfixturevalue("google_site").connection)["extra"]
    extras["work_dir"] = f"{extras['work_dir'].rstrip('/')}/trial-{secrets.token_hex(4)}"
    extras["defaults"] = {"container": IMAGE, "time_limit": "10m", **extras["defaults"]}
    hook = LifeSciencesHook(add_connection("trial", {"conn_type": "google_cloud_platform", "extra": extras}))
    with hook.backend() as backend:
        yield hook
        backend.remove([backend.work_dir])


def test_files_pass_through_a_job_and_an_array(hook, run_dag, tmp_path):
    (tmp_path / "words.txt").write_text("one two three\n")
    with new_dag(default_args={"hpc_conn_id": "trial"}) as dag:
        first = LifeSciencesOperator(
            task_id="first",
            script="mkdir out; wc -w < words.txt | tee out/count",
            cpus=3,
            upload_input_data=[str(tmp_path / "words.txt")],
            copy_output_data=["out > $SHARED/out"],
        )
        first >> LifeSciencesOperator(
            task_id="array",
            array=["a", "b"],
            script='echo "$HPC_ITEM $(< out/count)" > line',
            link_input_data=["$SHARED/out"],
            download_output_data=[f"line > {tmp_path}/$HPC_ITEM.txt"],
        )

    result = run_dag(dag)

    assert result.state == "success", result
    assert [(tmp_path / f"{item}.txt").read_text() for item in "ab"] == ["a 3\n", "b 3\n"]
    assert "[stdout] 3" in result.log
    trace = result.xcom("first", "trace")
    assert (trace["machine_type"], trace["price_model"]) == ("custom-4-3840", "standard")
    assert trace["zone"].startswith(hook.get_connection("trial").extra_dejson["defaults"]["location"])


def test_a_failure_keeps_its_exit_code_and_stderr(hook, run_dag):
    with new_dag() as dag:
        LifeSciencesOperator(task_id="job", hpc_conn_id="trial", script="echo no such sample >&2; exit 14")
    error = run_dag(dag).error("job")
    assert (error.state, error.exit_code) == ("failed", 14) and "no such sample" in str(error)


def test_a_job_is_listed_and_cancelled(hook):
    with ExitStack() as afterwards:
        job_id = hook.submit(script="sleep 600").job_id
        afterwards.callback(hook.cancel, job_id)
        assert job_id in [job.job_id for job in hook.list_jobs("1h")]
    wait_until(lambda: hook.get_job(job_id).state is State.CANCELLED, "the cancel", PATIENCE, interval=1)


def test_the_actions_of_a_v2beta_pipeline_share_a_disk(hook, run_dag):
    mounts = [{"disk": "work", "path": "/work"}]
    lines = ["touch /work/file", "test -e /work/file"]
    machine = {"machineType": "n1-standard-1", "disks": [{"name": "work", "sizeGb": 10}]}
    pipeline = {
        "actions": [{"imageUri": "bash", "commands": ["-c", line], "mounts": mounts} for line in lines],
        "resources": {"virtualMachine": machine},
        "timeout": "600s",
    }
    location = hook.get_connection("trial").extra_dejson["defaults"]["location"]
    with new_dag() as dag:
        LifeSciencesRunPipelineOperator(
            task_id="run", gcp_conn_id="trial", location=location, body={"pipeline": pipeline}
        )
    result = run_dag(dag)
    assert result.state == "success", result
    assert any("workerAssigned" in event for event in result.xcom("run")["metadata"]["events"])
