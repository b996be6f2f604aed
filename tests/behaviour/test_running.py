"""What every backend does with an ordinary job."""

import json

import pytest

from airflow_hpc_provider.exceptions import JobFailed
from airflow_hpc_provider.trace import TraceRecord
from airflow_hpc_provider.trace.fields import FIELDS
from tests.jobs import meanwhile

AWKWARD = [
    "two words",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`id`",
    "50%j",
    "a\nb",
    "-n",
    "ünï 日本",
    "",
    "a\\b",
    "*",
]


def test_a_job_runs_and_is_recorded(job, site):
    done = job(
        script='echo "to out"; echo "to err" >&2\n'
        'echo "$HPC_CPUS $OMP_NUM_THREADS $HPC_MEMORY_MB {{ ti.task_id }}" > seen'
        '\ntest "$HPC_WORKDIR" = "$PWD"; test -d "$HPC_SHARED"',
        cpus=2,
        memory="0.5 GB",
        time_limit="1h 30m",
        tag="a1",
    )

    assert done.succeeded
    assert done.text("seen") == "2 2 512 job\n"
    assert (done.log.count("[stdout] to out"), done.log.count("[stderr] to err")) == (1, 1)
    assert set(done.job) == {"backend", "job_id", "name", "workdir", "state", "reason", "exit_code"}
    assert (done.job["state"], done.job["exit_code"], done.xcom()) == ("completed", 0, {})
    assert done.job["workdir"].startswith(site.work_dir)
    trace = done.trace
    assert set(trace) == set(FIELDS)
    assert TraceRecord(trace)["status"] == "COMPLETED"
    assert (trace["name"], trace["native_id"], trace["exit"]) == ("job (a1)", done.job["job_id"], 0)
    assert (trace["cpus"], trace["memory"], trace["time"]) == (2, 512 << 20, 90 * 60 * 1000)
    assert trace["submit"] <= trace["start"] <= trace["complete"]
    assert trace["realtime"] <= trace["duration"]
    assert trace["peak_rss"] > 0 and trace["rchar"] > 0 and trace["hostname"]


@pytest.mark.parametrize("code", [3, 128, 137])
def test_a_failure_keeps_its_exit_code_and_stderr(job, code):
    failed = job(script=f"echo 'no such sample' >&2; exit {code}")

    assert isinstance(failed.error, JobFailed)
    assert (failed.error.state, failed.job["state"]) == ("failed", "failed")
    assert (failed.job["exit_code"], failed.trace["exit"], failed.trace["status"]) == (code, code, "FAILED")
    message = str(failed.error)
    assert f"job {failed.job['job_id']} failed with exit code {code}" in message
    assert "no such sample" in message and failed.job["workdir"] in message and "What to try" in message
    assert failed.trace["realtime"] is not None


def test_a_plain_script_stops_at_a_failing_pipeline(job):
    failed = job(script="false | cat\ntouch went-on")

    assert failed.job["exit_code"] == 1
    assert not failed.has("went-on")


def test_words_and_values_stay_text(job):
    program = "import json, os, sys; json.dump([sys.argv[1:], os.environ['VALUE']], open('seen', 'w'))"
    done = job(command=["/usr/bin/python3", "-c", program, *AWKWARD], env={"VALUE": "\r\n".join(AWKWARD)})

    assert json.loads(done.text("seen")) == [AWKWARD, "\r\n".join(AWKWARD)]
    assert not done.has("pwned")


def test_secrets_reach_the_job_and_nothing_else(job, site):
    secrets = {"DB_PASSWORD": "hunter2-é", "SIGNING_KEY": "first line\nsecond-line"}
    failed = job(
        script='echo "$DB_PASSWORD" | tee seen; echo "$SIGNING_KEY" >&2; exit 1',
        env={**secrets, "SAMPLE": "a1"},
    )

    assert failed.text("seen") == "hunter2-é\n"
    assert failed.trace["env"] == "DB_PASSWORD=[secure]\nSIGNING_KEY=[secure]\nSAMPLE=a1"
    shown = [failed.log, failed.error, failed.text(".hpc/run.sh"), failed.text(".hpc/job.0")]
    shown += [failed.text(".hpc/submission.0"), *map(failed.xcom, ("job", "job_details", "trace"))]
    assert not [secret for secret in ("hunter2", "first line", "second-line") if secret in str(shown)]


def test_pre_exec_and_post_exec_share_the_payloads_shell(job):
    done = job(
        pre_exec=["export FROM_PRE=1", "echo pre > order"],
        script='echo "payload $FROM_PRE $1" >> order; echo named; echo other >&2',
        arguments=["first word"],
        post_exec='echo "post $FROM_PRE" >> order',
        stdout="logs/out.txt",
        stderr="logs/err.txt",
    )

    assert done.text("order") == "pre\npayload 1 first word\npost 1\n"
    assert (done.text("logs/out.txt"), done.text("logs/err.txt")) == ("named\n", "other\n")
    assert done.log.count("[stdout] named") == 1


def test_a_cancel_from_outside_fails_the_task_even_if_the_script_exits_0(job, site):
    before = set(site.live_jobs())
    started = f"{site.data_dir}/cancel-started"

    def running():
        return (site.exists(started) or site.name == "google") and set(site.live_jobs()) - before

    with meanwhile(running, lambda ids: site.cancel(ids.pop())):
        cancelled = job(
            script="trap 'exit 0' TERM INT; [[ $1 == gs:* ]] || touch \"$1\"; sleep 100 & wait",
            arguments=[started],
        )

    assert (cancelled.error.state, cancelled.trace["status"]) == ("cancelled", "ABORTED")
    assert "was cancelled" in str(cancelled.error)


def test_waiting_on_the_worker_gives_the_same_result(job):
    done = job(script="echo hello; echo 1 > n", outputs={"n": "n"}, deferrable=False)

    assert done.xcom() == {"n": f"{done.job['workdir']}/n"}
    assert "[stdout] hello" in done.log and "running trigger in line" not in done.log


def test_a_job_runs_in_its_workdir(job, site):
    workdir = f"{site.data_dir}/work dir 50%j"
    site.write(f"{workdir}/there", "already\n")

    done = job(script="cat there > copy", workdir=workdir, outputs={"copy": "copy"})

    assert done.job["workdir"] == workdir
    assert site.read(done.xcom("copy")) == b"already\n"
