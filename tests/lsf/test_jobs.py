"""Jobs on the stand-in, in both dialects, through the operator and a real sshd."""

import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import JobFailed, JobNotFound, SubmitRejected, Unreachable
from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.jobs.states import JobRef, State
from airflow_hpc_provider.operators.lsf import LsfOperator
from tests.jobs import run_job
from tests.labs.base import wait_until

HOG = "/usr/bin/python3 -c 'import time; kept = b\"x\" * (150 << 20); [time.sleep(0.1) for _ in kept]'"


def only(dialect):
    return pytest.mark.parametrize("lsf", [dialect], indirect=True)


@pytest.fixture(params=["lsf", "volclava"])
def lsf(request, add_connection):
    site = request.getfixturevalue(f"{request.param}_site")
    add_connection("quick", site.connection_with(scheduler=None, poll_interval=0.3))
    return site


@pytest.fixture
def note(lsf):
    """A file of this test's own that jobs can write."""
    return f"{lsf.data_dir}/{uuid.uuid4().hex}"


@pytest.fixture
def run(run_dag, lsf):
    def run_beside(other=lambda: None, **arguments):
        with ThreadPoolExecutor() as pool:
            side = pool.submit(other)
            result = run_job(run_dag, lsf, LsfOperator, hpc_conn_id="quick", **arguments)
            side.result()
        return result

    return run_beside


def started_job(lsf, note):
    return wait_until(lambda: lsf.exists(note) and lsf.read(note).decode().split(), "the job to start")[0]


def calls(lsf, command):
    return [call for call in lsf.lab.control("calls") if call[0] == command]


def assert_failed(result, state):
    error = result.error
    assert isinstance(error, JobFailed) and error.state == result.job["state"] == state


@only("lsf")
def test_the_example_needs_only_another_connection(lsf, run_dag):
    example = runpy.run_path(str(Path(__file__).parents[2] / "dags_examples" / "quickstart.py"))
    done = run_dag(example["top"].dag, run_conf={"connection": lsf.conn_id})
    assert done.state == "success" and done.xcom("count", "job")["backend"] == "lsf"
    assert lsf.read(done.xcom("top", "top")).split()[1] == b"the"


def test_success_with_resources_and_nothing_secret_in_lsf(lsf, run):
    result = run(
        script='echo "$HPC_CPUS $HPC_MEMORY_MB $LSB_QUEUE ${#API_TOKEN} ${LSB_NTRIES-unset}" > out',
        env={"API_TOKEN": "hunter2-hunter2"},
        outputs={"out": "out"},
        cpus=2,
        memory="1G",
        time_limit="90s",
        job_queue="short",
        job_name="my job",
    )
    assert lsf.read(result.xcom("out")) == b"2 1024 short 15 unset\n"
    assert (result.job["backend"], result.job["name"], result.job["exit_code"]) == ("lsf", "my job", 0)
    history = "".join(lsf.lab.command("bhist", "-l", result.job["job_id"]).split())
    assert "MEMLIMIT1048576K" in history and "2.0min" in history
    assert "hunter2" not in history and "HPC_CPUS" not in history


def test_exit_3(lsf, run):
    result = run(script="echo oops >&2; exit 3")
    assert_failed(result, "failed")
    assert result.job["exit_code"] == 3 and "oops" in str(result.error)


def test_memory_limit_even_if_the_script_exits_0(lsf, run):
    assert_failed(run(script=f"trap 'exit 0' INT TERM; {HOG}", memory="100M"), "out_of_memory")


def test_run_limit_even_if_the_script_exits_0(lsf, run):
    with lsf.lab.configured(seconds_per_minute=2):
        assert_failed(run(script="trap 'exit 0' USR2; sleep 200 & wait", time_limit="1m"), "time_limit")


def test_an_array_is_cancelled_from_outside(lsf, run, note):
    script = f"echo $LSB_JOBID >> {note}; sleep 200"
    assert_failed(run(lambda: lsf.cancel(started_job(lsf, note)), script=script, array=2), "cancelled")


def test_bad_queue(lsf, run):
    error = run(script="true", job_queue="nosuch").error
    assert (
        isinstance(error, SubmitRejected)
        and "nosuch: No such queue" in str(error)
        and "bqueues" in str(error)
    )


def test_a_job_outlives_an_outage(lsf, run, note):
    def outage():
        started_job(lsf, note)
        with lsf.lab.configured(outage="down"):
            before = len(calls(lsf, "bjobs"))
            wait_until(lambda: len(calls(lsf, "bjobs")) > before + 2, "queries to fail")
            lsf.write(f"{note}.go", "")

    result = run(outage, script=f"echo $LSB_JOBID >> {note}; until [ -e {note}.go ]; do sleep 0.1; done")
    assert result.succeeded and "Connection refused by server" in result.log
    assert len(lsf.read(note).split()) == 1


@pytest.mark.parametrize("outage", ["down", "stalled"])
def test_submitting_in_an_outage_makes_one_job(lsf, run, note, outage):
    """A stalled master takes the job, while bsub says "Job not submitted"."""
    jobs, submissions = len(lsf.lab.control("jobs")), len(calls(lsf, "bsub"))

    def recover():
        with trouble:
            wait_until(lambda: len(calls(lsf, "bsub")) > submissions, "bsub")

    with ExitStack() as trouble:
        trouble.enter_context(lsf.lab.configured(outage=outage))
        result = run(recover, script=f"echo $LSB_JOBID >> {note}", job_name="chosen by me")
    assert result.succeeded and lsf.read(note).decode().split() == [result.job["job_id"]]
    assert len(lsf.lab.control("jobs")) == jobs + 1


@pytest.mark.parametrize(
    ("lsf", "then", "copies"),
    [("lsf", "sleep 200", False), ("lsf", "true", False), ("lsf", "true", True), ("volclava", "true", True)],
    indirect=["lsf"],
)
def test_a_job_that_requeues_itself_is_followed(lsf, run, note, then, copies):
    helper = lsf.write(
        f"{note}.sh",
        f"echo $LSB_JOBID >> {note}\n"
        f"if [ $(wc -l < {note}) = 2 ]; then rm part.1; touch part.2\n"
        f"else touch part.1; brequeue $LSB_JOBID; {then}; fi\n",
    )
    with lsf.lab.configured(requeue_seconds=1 if then == "true" else 0.1):
        result = run(command=["sh", helper], copy_output_data=[f"part.* > {note}.out/"] * copies)
    assert result.succeeded and lsf.read(note).decode().split() == [result.job["job_id"]] * 2
    assert [lsf.exists(f"{note}.out/part.{run}") for run in (1, 2)] == [False, copies]


@only("volclava")
def test_a_requeued_pack_runs_the_element_that_asked_for_it_again(lsf, run, note):
    script = f"""[ $HPC_INDEX != 0 ] || ! mkdir {note}.once || {{ brequeue "$LSB_JOBID[1]"; exit 0; }}
    echo whole > out"""
    with lsf.lab.configured(requeue_seconds=1):
        result = run(script=script, array=3, array_pack=3)
    assert result.succeeded and result.text("0/out") == "whole\n"


@only("volclava")
def test_an_array_is_split_at_a_pending_threshold(lsf, run, note):
    script = f"#BSUB -o {note}.%I\necho $HPC_INDEX $HPC_ITEM | tee out"
    with lsf.lab.configured(max_pending=3):
        result = run(script=script, array=list("abcde"), outputs={"out": "out"})
    lines = [lsf.read(path).decode() for path in result.xcom("out")]
    assert lines == [f"{index} {item}\n" for index, item in enumerate("abcde")]
    assert lines == [lsf.read(f"{note}.{number}").decode() for number in range(1, 6)]


def test_a_command_starts_once_per_rank(lsf, run, note):
    result = run(command=["sh", "-c", 'echo "$LSF_PM_TASKID $1" >> "$0"', note, "a  $b"], ranks=2, cpus=2)
    assert result.succeeded
    assert sorted(lsf.read(note).splitlines()) == [b"1 a  $b", b"2 a  $b"]


def test_an_existing_script_runs_as_it_does_by_hand(lsf, run, note):
    script = lsf.write(
        f"{note}.lsf",
        '#!/bin/sh\n#BSUB -J "own[2-6:4]%1"\n#BSUB -n 2 -R "span[hosts=1]"  # one host\n'
        f'#BSUB -o out.%J.%I\n#BSUB -e "{note}.%J.%I.err"\n'
        'echo "$LSB_JOBNAME $LSB_JOBINDEX $LSB_QUEUE $LSB_MCPU_HOSTS" | tee -a seen\n'
        "echo warning >&2\n#BSUB -q short\n",
    )
    lsf.lab.run(f"mkdir {note} && cd {note} && bsub < {script}")
    result = run(remote_script=script)
    wait_until(lambda: not lsf.live_jobs(), "both to end")
    folder, job_id = result.job["workdir"], result.job["job_id"]
    seen = lsf.read(f"{folder}/seen")
    assert seen == lsf.read(f"{note}/seen") and seen.startswith(b"own[") and b" 2 short " in seen
    assert lsf.read(f"{folder}/out.{job_id}.2") + lsf.read(f"{folder}/out.{job_id}.6") == seen
    assert lsf.read(f"{note}.{job_id}.6.err") == b"warning\n"


@only("lsf")
def test_a_script_s_own_log_is_live_and_overwritten(lsf, run, note):
    lsf.write(note, "stale\n")

    def release():
        wait_until(lambda: lsf.read(note) == b"early 7\n", "the log")
        lsf.write(f"{note}.go", "")

    script = f"#BSUB -oo {note}\necho early $((3 + 4))\nuntil [ -e {note}.go ]; do sleep 0.1; done"
    result = run(release, script=script)
    assert result.succeeded and "early 7" in result.log


@only("volclava")
def test_thousands_of_unknown_jobs_are_all_answered_for(lsf):
    jobs = [JobRef(str(900_000 + number)) for number in range(2000)]
    with LsfHook("quick").backend() as backend:
        assert backend.query(jobs) == {job: [] for job in jobs}


def test_hook(lsf):
    hook = LsfHook("quick")
    job_id = hook.submit(script="true", options=["-H"], job_queue="short").job_id
    assert hook.get_job(job_id).state is State.HELD
    assert job_id in [job.job_id for job in hook.list_jobs(job_queue="short")]
    hook.cancel(job_id)
    wait_until(lambda: hook.get_job(job_id).state is State.CANCELLED)
    with pytest.raises(JobNotFound):
        hook.get_job(999_999)
    lsf.lab.control("forget", job_id)
    assert hook.get_job(job_id).state is State.CANCELLED
    with lsf.lab.configured(outage="down"), pytest.raises(Unreachable, match="Connection refused"):
        hook.get_job(job_id)
