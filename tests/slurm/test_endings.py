"""Each way that a job can end on a real SLURM."""

import pytest

from airflow_hpc_provider.exceptions import SubmitRejected
from tests.jobs import Job, dag_on, hog, meanwhile


@pytest.mark.parametrize("script", [hog(200), f"{hog(200)} || true", f"srun {hog(200)} || true"])
def test_a_memory_kill_is_named_even_if_the_script_swallows_it(slurm_job, script):
    failed = slurm_job(script=script, memory="40M")

    assert (failed.error.state, failed.job["state"]) == ("out_of_memory", "out_of_memory")
    job_id, node = failed.job["job_id"], failed.trace["hostname"]
    assert f"job {job_id} ran out of memory on {node} (limit 40 MB)" in str(failed.error)


def test_a_time_limit_is_named_and_the_ladder_steps_up_for_it_alone(slurm_job, slurm_site):
    # SLURM counts in minutes, so the first try gives up its minute at once.
    script = """
        if [[ {{ ti.try_number }} == 1 ]]; then scontrol update job $SLURM_JOB_ID EndTime=now; sleep 200; fi
    """
    done = slurm_job(script=script, time_limit=["1m", "1h"], memory=["50M", "1G"], retries=1)

    [error] = done.run.errors("job")
    assert (
        error.state == "time_limit" and "reached its time limit" in str(error) and "(limit 1m)" in str(error)
    )
    assert done.succeeded
    assert (done.trace["time"], done.trace["memory"]) == (3_600_000, 50 << 20)
    assert "Raising time_limit from 1m to 1h" in done.log


def test_a_killed_wrapper_fails_the_task(slurm_job):
    failed = slurm_job(script='kill -KILL "$SLURM_TASK_PID"; sleep 100')

    assert (failed.job["state"], failed.job["exit_code"]) == ("failed", 137)
    assert "SIGKILL" in str(failed.error) and "before recording a result" in str(failed.error)


def test_a_refusal_quotes_the_scheduler(slurm_job):
    refused = slurm_job(script="true", job_queue="nowhere")

    assert isinstance(refused.error, SubmitRejected)
    assert "invalid partition specified: nowhere" in str(refused.error)
    assert (refused.job["state"], refused.job["job_id"]) == ("failed", None)


def test_a_pending_job_says_why_and_can_be_cancelled_from_outside(slurm_job, slurm_site):
    lab = slurm_site.lab

    def asked_about():
        job_id = lab.run("squeue", "-h", "--name=parked-job", "-o", "%i").strip()
        seen.append(lab.requests()["REQUEST_JOB_USER_INFO"])
        return job_id and seen[-1] >= seen[0] + 2 and job_id

    seen = []
    with meanwhile(asked_about, slurm_site.cancel):
        cancelled = slurm_job(script="true", job_queue="parked", job_name="parked-job")

    assert cancelled.job["state"] == "cancelled"
    assert cancelled.log.count("is pending: PartitionDown") == 1
    assert (cancelled.trace["start"], cancelled.trace["peak_rss"], cancelled.trace["exit"]) == (None,) * 3


def test_a_failed_step_is_shown(slurm_job):
    done = slurm_job(script="#!/bin/bash\nsrun false\ntrue")

    assert done.succeeded
    assert f"Step {done.job['job_id']}.0 ended as FAILED" in done.log


def test_the_memory_ladder_steps_up_only_for_the_elements_that_ran_out(slurm_job):
    script = f"""
        echo $HPC_MEMORY_MB > given
        case $HPC_INDEX in 1) {hog(100)} ;; 2) test $TRY_TOKEN != try-1 ;; esac
    """
    done = slurm_job(
        script=script,
        array=3,
        memory=["50M", "300M"],
        env={"TRY_TOKEN": "try-{{ ti.try_number }}"},
        retries=1,
        outputs={"given": "given"},
    )

    assert [done.site.read(path) for path in done.xcom("given")] == [b"50\n", b"300\n", b"50\n"]
    assert [record["attempt"] for record in done.xcom("traces")] == [1, 2, 2]
    assert "Raising memory from 50 MB to 300 MB" in done.log


def test_an_array_is_split_at_the_sites_submit_limit(slurm_job, slurm_site):
    account = slurm_site.lab.add_account(MaxSubmitJobs=3)

    done = slurm_job(script="echo $HPC_INDEX > n", array=7, account=account, outputs={"n": "n"})

    assert [int(slurm_site.read(path)) for path in done.xcom("n")] == list(range(7))
    assert done.log.count("Submitted") >= 3


def test_an_array_is_split_at_the_sites_array_size(slurm_job, slurm_site, add_connection):
    lab = slurm_site.lab
    conn_id = add_connection("small_arrays", slurm_site.connection_with(setup=": a site of its own"))

    with lab.shim("scontrol", '[[ $2 == config ]] && echo "MaxArraySize = 2" || exec /usr/bin/scontrol "$@"'):
        done = slurm_job(hpc_conn_id=conn_id, script="echo $HPC_INDEX > n", array=5, outputs={"n": "n"})

    assert [int(slurm_site.read(path)) for path in done.xcom("n")] == list(range(5))
    assert done.log.count("Submitted") == 3


def test_resources_reach_slurm_and_colocate_finds_the_node(slurm_site, run_dag):
    from airflow_hpc_provider.operators.slurm import SlurmOperator

    node = slurm_site.lab.nodes[1]
    with dag_on(slurm_site) as dag:
        SlurmOperator(task_id="first", script="true", options=f"-w {node}") >> SlurmOperator(
            task_id="job",
            command=["bash", "-c", "scontrol show job $SLURM_JOB_ID > rank$SLURM_PROCID"],
            colocate="first",
            partition="main",
            account="lab",
            job_name="my job|1",
            ranks=2,
            cpus=3,
            memory_per_cpu="20M",
            gpus="a100:2",
            time_limit="1-12:00:00",
        )

    done = Job(slurm_site, run_dag(dag))

    facts = [
        "JobName=my job|1",
        f"NodeList={node}",
        "NumTasks=2",
        "CPUs/Task=3",
        "MinMemoryCPU=20M",
        "gpu:a100:2",
    ]
    assert [fact for fact in [*facts, "TimeLimit=1-12:00:00"] if fact not in done.text("rank1")] == []
    assert (done.trace["cpus"], done.trace["memory"], done.trace["accelerator"]) == (6, 120 << 20, 2)
    # The ranks were out of the wrapper's sight, and too brief for accounting.
    assert done.trace["peak_rss"] is None


def test_cancelling_one_part_of_a_split_array_ends_the_array(slurm_job, slurm_site):
    account = slurm_site.lab.add_account(MaxSubmitJobs=2)

    done = slurm_job(script="scancel $SLURM_ARRAY_JOB_ID; sleep 100", array=6, array_limit=1, account=account)

    assert (done.job["state"], done.log.count("Submitted")) == ("cancelled", 1)
