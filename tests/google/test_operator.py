"""What is particular to Google in ``LifeSciencesOperator``. tests/behaviour covers the rest."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider.exceptions import InvalidArgument, JobFailed, SubmitRejected
from airflow_hpc_provider.hooks.life_sciences import LifeSciencesHook
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.operators.life_sciences import LifeSciencesOperator
from tests.labs.base import wait_until
from tests.standins.google.lab import REGION


@pytest.fixture
def run_job(google_site, cloud, run_dag, request):
    """``meanwhile`` runs in a thread, and must let the job end."""

    def run(meanwhile=lambda: None, **arguments):
        with DAG(request.node.originalname) as dag:
            LifeSciencesOperator(task_id="job", **{"hpc_conn_id": google_site.conn_id, **arguments})
        with ThreadPoolExecutor(1) as thread:
            interference = thread.submit(meanwhile)
            result = run_dag(dag)
            interference.result()
        return result

    return run


def test_a_job_tells_where_and_on_what_it_ran(run_job, google_site, cloud):
    result = run_job(
        script='echo "$HPC_CPUS" > cpus.txt; pwd',
        cpus=3,
        preemptible=True,
        project_id="other-project",
        zones=["us-east1-c"],
        env={"API_TOKEN": "hunter2-hunter2"},
        outputs={"cpus": "cpus.txt"},
    )

    assert result.state == "success", result
    job, trace = result.xcom("job", "job"), result.xcom("job", "trace")
    assert result.xcom("job") == {"cpus": f"{job['workdir']}/cpus.txt"}
    assert job["workdir"].startswith("gs://work/airflow/")
    assert google_site.read(result.xcom("job")["cpus"]) == b"3\n"
    facts = [trace[name] for name in ("executor", "machine_type", "zone", "price_model", "native_id")]
    assert facts == ["google", "custom-4-3840", "us-east1-c", "spot", job["job_id"]]
    assert trace["scratch"].startswith("/tmp/") and trace["scratch"] in result.log
    assert result.log.count("shut the Life Sciences API down") == 1
    assert result.log.count(f"gcloud compute ssh {trace['hostname']} --zone=us-east1-c") == 1
    assert result.log.count("from QUEUED to SCHEDULED") == 1
    assert result.log.index("from QUEUED to SCHEDULED") < result.log.index("from ASSIGNED to RUNNING")
    assert result.xcom("job", "job_details")["url"].endswith(f"{job['job_id']}/details?project=other-project")
    assert "hunter2" not in str(cloud.job(job["job_id"]))


def test_an_image_with_only_bash_and_busybox_will_do(run_job, google_site, folder, tmp_path):
    (tmp_path / "up.txt").write_text("1\n")
    result = run_job(
        container="quay.io/biocontainers/bwa",
        script="mkdir out; cat up.txt linked.txt copied.txt > out/all.txt; ls --help 2>&1 | grep -o BusyBox",
        upload_input_data=[str(tmp_path / "up.txt")],
        link_input_data=[google_site.write(f"{folder}/linked.txt", "2\n")],
        copy_input_data=[google_site.write(f"{folder}/copied.txt", "3\n")],
        copy_output_data=[f"out > {folder}/results"],
    )
    assert result.state == "success", result
    assert google_site.read(f"{folder}/results/all.txt") == b"1\n2\n3\n"
    assert "BusyBox" in result.log


def lose_vm_after_its_first_words(site, code):
    def has_spoken():
        files = site.lab.objects.list(site.work_dir.removeprefix("gs://"))
        return any(key.endswith(".stdout") and f"{code} run 0".encode() in file.data for key, file in files)

    wait_until(has_spoken, "output from the running job")
    site.cloud.lose_vms(*site.live_jobs(), code)


def first_run_hangs(code):
    return f"echo {code} run $BATCH_TASK_RETRY_ATTEMPT; ((BATCH_TASK_RETRY_ATTEMPT)) || sleep 600"


def test_a_preempted_spot_job_starts_again_without_using_a_retry(run_job, google_site):
    result = run_job(
        lambda: lose_vm_after_its_first_words(google_site, 50001),
        script=first_run_hangs(50001),
        preemptible=True,
    )
    assert result.state == "success", result
    assert [result.log.count(f"[stdout] 50001 run {run}") for run in (0, 1)] == [1, 1]
    assert result.log.count("due to Spot VM preemption") == 1
    assert result.log.count("Assigned to instance") == 2


def test_a_vm_that_goes_silent_is_a_node_failure(run_job, google_site):
    result = run_job(
        lambda: lose_vm_after_its_first_words(google_site, 50002),
        script=first_run_hangs(50002),
        preemptible=True,
    )
    assert (result.error("job").state, result.error("job").exit_code) == ("node_failure", None)


def test_a_quota_delay_is_logged_once_and_api_errors_change_nothing(run_job, cloud):
    cloud.set_out_of_quota(True)

    def disturb_then_free():
        try:
            wait_until(lambda: cloud.calls()["ListJobs"] >= 2)
            cloud.fail("ListJobs", "UNAVAILABLE", times=2)
            wait_until(lambda: cloud.calls()["ListJobs"] >= 6)
        finally:
            cloud.set_out_of_quota(False)

    result = run_job(disturb_then_free, script="true")
    assert result.state == "success", result
    (line,) = (line for line in result.log.splitlines() if "Batch, " in line and "QUOTA_EXCEEDED" in line)
    assert "warning" in line


def test_a_job_that_runs_out_of_time_keeps_its_files(run_job, google_site):
    # On a busy machine the shorter limit may pass before the script has begun.
    for limit in (2, 30):
        result = run_job(script=f"echo half | tee checkpoint; sleep {limit + 20}", time_limit=f"{limit}s")
        if result.state == "failed" and "[stdout] half" in result.log:
            break
    job = result.xcom("job", "job")
    assert job["state"] == "time_limit", result
    assert google_site.read(f"{job['workdir']}/checkpoint") == b"half\n"


def test_a_script_that_is_terminated_early_has_not_run_out_of_time(run_job):
    error = run_job(script="kill $$", time_limit="1h").error("job")
    assert (error.state, error.exit_code) == ("failed", 143)


def test_a_glob_does_not_take_a_copied_input_for_an_output(run_job, google_site, folder):
    google_site.write(f"{folder}/refs/old.txt", "old")
    script = "touch new.txt refs/index.txt"
    result = run_job(script=script, copy_input_data=[f"{folder}/refs"], outputs={"all": "**/*.txt"})
    assert [path.rpartition("/")[2] for path in result.xcom("job")["all"]] == ["new.txt", "index.txt"]


def test_the_exit_code_is_the_scripts_and_not_the_services(run_job):
    result = run_job(script="true", outputs={"result": "missing.txt"})
    assert result.xcom("job", "job")["state"] == "staging_failed"
    assert result.xcom("job", "job")["exit_code"] == 0


def test_an_image_that_cannot_start_is_explained(run_job):
    error = run_job(script="true", container="absent:1").error("job")
    assert isinstance(error, JobFailed) and error.state == "failed"
    assert "could not be pulled" in str(error)


def test_a_refusal_carries_googles_words(run_job):
    error = run_job(script="true", project_id="closed-project").error("job")
    assert isinstance(
        error, SubmitRejected
    ) and "Permission denied on resource project closed-project" in str(error)


def test_a_cluster_connection_is_refused_before_any_search_for_credentials(run_job, add_connection):
    conn_id = add_connection("not_google", {"conn_type": "hpc"})
    error = run_job(script="true", hpc_conn_id=conn_id).error("job")
    assert isinstance(error, InvalidArgument) and "google_cloud_platform" in str(error)


def test_the_hook_follows_a_job_outside_the_default_region(google_site, cloud):
    hook = LifeSciencesHook(google_site.conn_id)
    assert hook.test_connection() == (True, f"Reached Google Batch v1 in test-project/{REGION}")
    job_id = hook.submit(script="sleep 600", location="us-east1").job_id
    wait_until(lambda: hook.get_job(job_id).state is State.RUNNING)
    hook.cancel(job_id)
    wait_until(lambda: hook.get_job(job_id).state is State.CANCELLED)


def test_the_example_passes_a_file_from_slurm_to_google(
    run_dag, slurm_site, google_site, add_connection, tmp_path
):
    add_connection("cluster", slurm_site.connection)
    add_connection("google", google_site.connection)
    dag = runpy.run_path(Path(__file__).parents[2] / "dags_examples/slurm_to_google.py")["dag"]
    result = run_dag(dag, run_conf={"handover": str(tmp_path)})
    assert result.state == "success", result
    assert google_site.read(result.xcom("add_up", "sum")) == b"500500\n"


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["google.cloud", "google.api_core", "google.auth"]))
from airflow_hpc_provider.operators.life_sciences import LifeSciencesRunPipelineOperator
from airflow_hpc_provider.triggers.life_sciences import LifeSciencesTrigger

operator = LifeSciencesRunPipelineOperator(task_id="a", body={}, location="us-east1")
for use in (LifeSciencesTrigger.hook_class("google_site").backend, lambda: operator.execute({})):
    try:
        use()
    except Exception as error:
        print(error)
"""


def test_without_the_extra_the_operators_import_and_then_say_what_to_install(google_site):
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_EXTRA], text=True)
    assert said.count("pip install 'airflow-hpc-provider[google]'") == 2
