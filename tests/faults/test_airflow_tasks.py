"""Sharing, killing, marking, clearing and timing out, on the full Airflow and the real SLURM."""

from functools import partial

import pytest
import sqlalchemy

from tests.faults.airflow_case import AirflowCase, add_dags
from tests.faults.case import AWAIT_RELEASE

# The tests share four worker slots, so on a busy machine the first can wait for all the others.
pytestmark = pytest.mark.timeout(900)

CHATTY = f"echo started\n{AWAIT_RELEASE}"


@pytest.fixture(scope="module")
def make_case(airflow_lab):
    add_dags(airflow_lab)
    return partial(AirflowCase, airflow=airflow_lab)


def running(case, dag="plain"):
    run = case.trigger(dag, CHATTY)
    case.wait_for_log(run, "[stdout] started")
    return run


def test_execution_timeout_cancels_the_job(case):
    run = case.trigger("task_timeout", AWAIT_RELEASE)
    assert case.end_of(run) == "failed"
    assert "AirflowTaskTimeout" in run.log("job")
    assert run.xcom("job", "job")["state"] == "cancelled"
    assert not case.live_jobs()


def test_a_connection_that_goes_silent_is_replaced(case):
    relay = case.relay()
    case.extras["conn_timeout"] = 5
    run = running(case)
    relay.silence()
    case.release()
    assert (case.end_of(run), case.runs, run.task("job")["try_number"]) == ("success", 1, 1)


def test_fifty_jobs_share_one_connection_and_one_query_and_are_cancelled_together(case):
    def all_logs_say(text):
        return all(text in run.log("job", 1, index) for index in range(50))

    relay = case.relay()
    # While there is a ration, a query is answered only if it takes the one ticket.
    case.shim(
        "squeue",
        """[[ -e $here/ration ]] && ! rm $here/ticket && echo >>$here/refused && exit 1
        exec /usr/bin/squeue "$@"
        """,
    )
    run = case.trigger("fifty")
    case.wait_until(lambda: all_logs_say("is pending"), "fifty waiting jobs")
    assert relay.connections == 51, "one for each worker, one for the triggerer"

    (case.folder / "ration").touch()
    case.wait_until(lambda: case.count("refused"), "the ration to begin")
    jobs = case.live_jobs()
    case.lab.run("scontrol", "hold", ",".join(jobs))
    (case.folder / "ticket").touch()
    case.wait_until(lambda: all_logs_say("is held"), "one query to tell all fifty")
    (case.folder / "ration").unlink()

    run.mark(None, "failed")
    case.wait_until_cancelled()
    assert (len(jobs), relay.connections) == (50, 51)


def test_output_and_state_show_while_the_job_runs_and_resuming_needs_no_login(case):
    def state():
        return (run.xcom("job", "job") or {}).get("state")

    relay = case.relay()
    case.extras["defaults"] = {"options": "--hold"}
    run = case.trigger("plain", CHATTY)
    case.wait_for_log(run, "is held")
    case.wait_until(lambda: state() == "held", "XCom to say held")
    case.lab.run("scontrol", "release", run.xcom("job", "job")["job_id"])
    case.wait_until(lambda: state() == "running", "XCom to say running")
    case.wait_for_log(run, "[stdout] started")
    assert run.task_state("job") == "deferred"
    case.release()
    assert (case.end_of(run), state(), case.runs) == ("success", "completed", 1)
    assert relay.connections == 2, "one for the worker, one for the triggerer"


@pytest.mark.parametrize(
    "fault",
    [
        "before its folder is recorded",
        "before submission",
        "during submission",
        "after submission",
        "while collecting",
    ],
)
def test_the_retry_of_a_killed_worker_runs_the_payload_once(case, fault):
    pause = "until [[ -e $here/go ]]; do sleep 0.2; done" if fault == "during submission" else ""
    case.shim("sbatch", f'echo >>$here/calls\n{pause}\nexec /usr/bin/sbatch "$@"')
    run = case.trigger("crash", fault=fault)
    case.wait_until(lambda: run.log("job", 2), "the retry")
    (case.folder / "go").touch()
    assert case.end_of(run) == "success"
    assert (case.runs, case.count("calls"), run.task("job")["try_number"]) == (1, 1, 2)
    assert ("Adopting" in run.log("job")) == (fault != "before its folder is recorded")


@pytest.mark.parametrize(("task", "state"), [("job", "failed"), ("job", "success"), (None, "failed")])
def test_marking_cancels_the_job(case, task, state):
    running(case).mark(task, state)
    case.wait_until_cancelled()
    assert case.runs == 1


@pytest.mark.parametrize("task", ["job", None])
def test_a_clear_cancels_the_job_and_runs_afresh(case, task):
    run = running(case)
    [first] = case.live_jobs()
    run.clear(task)
    case.wait_until(lambda: case.runs == 2, "the second run")
    assert first not in case.live_jobs()
    case.release()
    assert (case.end_of(run), case.runs) == ("success", 2)
    assert run.xcom("job", "job")["job_id"] != first


def test_a_finished_run_keeps_its_shared_folder_when_cleared_but_not_when_made_again(case):
    run = case.trigger("plain")
    assert case.end_of(run) == "success"
    run.clear()
    case.wait_for_log(run, "completed", try_number=2)
    assert (case.end_of(run), case.runs, len(case.shared_folders())) == ("success", 2, 1)
    old = case.airflow.api("GET", f"/dags/{run.dag_id}/dagRuns/{run.run_id}")
    run.delete()
    body = {name: old[name] for name in ("dag_run_id", "logical_date", "run_after", "conf")}
    case.airflow.api("POST", f"/dags/{run.dag_id}/dagRuns", body)
    assert (case.end_of(run), case.runs, len(case.shared_folders())) == ("success", 3, 2)
    assert run.xcom("job", "earlier_traces") is None


def test_dagrun_timeout_cancels_the_job(case):
    run = running(case, "run_timeout")
    database = sqlalchemy.create_engine(case.airflow.database_url, poolclass=sqlalchemy.NullPool)
    with database.begin() as connection:
        two_hours_on = "UPDATE dag_run SET start_date = start_date - interval '2 hours' WHERE run_id = :run"
        connection.execute(sqlalchemy.text(two_hours_on), {"run": run.run_id})
    assert case.end_of(run) == "failed"
    case.wait_until_cancelled()


def test_a_kill_on_the_worker_cancels_the_job(case):
    run = running(case, "on_worker")
    assert run.task_state("job") == "running"
    run.mark("job", "failed")
    case.wait_until_cancelled()


def test_a_task_marked_just_before_it_defers_cancels_its_job(case):
    run = case.trigger("crash", AWAIT_RELEASE, fault="no signal")
    case.wait_until(lambda: case.runs, "the payload")
    run.mark("job", "failed")
    (case.folder / "go").touch()
    case.wait_until_cancelled()


def test_a_task_marked_before_its_trigger_starts_cancels_its_job(case):
    run = case.trigger("unfinished_run", AWAIT_RELEASE, fault="no trigger")
    case.wait_until(lambda: case.runs and run.task_state("job") == "deferred", "the payload")
    run.mark("job", "success")
    case.wait_until_cancelled()
    assert run.state == "running"


def test_a_worker_killed_on_the_last_try_leaves_no_job(case):
    run = case.trigger("last_try", AWAIT_RELEASE, fault="after submission")
    assert case.end_of(run) == "failed"
    assert "Submitted slurm job" in run.log("job")
    case.wait_until_cancelled()


def test_a_quota_uses_neither_a_retry_nor_a_worker(case):
    account = case.lab.add_account(MaxSubmitJobs=0)
    case.extras["defaults"] = {"account": account}
    run = case.trigger("plain")
    case.wait_for_log(run, "Waiting to submit")
    assert run.task_state("job") == "deferred"
    case.lab.run("sacctmgr", "--immediate", "modify", "user", f"Account={account}", "set", "MaxSubmitJobs=1")
    assert (case.end_of(run), case.runs, run.task("job")["try_number"]) == ("success", 1, 1)
    assert run.log("job").count("Waiting to submit") == 1
