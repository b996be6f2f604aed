"""What jobs share in a real triggerer, and what its restarts do to them."""

import signal

import pytest

from tests.faults.airflow_case import AirflowCase, add_dags
from tests.labs.base import send_signal

# Each new triggerer takes a minute on a busy machine.
pytestmark = pytest.mark.timeout(900)

STAGES = ("first", "stalled", "stopped", "killed")


@pytest.fixture
def alone(airflow_lab, slurm_site):
    add_dags(airflow_lab)
    with AirflowCase(slurm_site, airflow_lab) as case:
        yield case


def test_fifty_jobs_share_one_connection_and_one_query_and_are_cancelled_together(alone):
    def all_logs_say(text):
        return all(text in run.log("job", 1, index) for index in range(50))

    relay = alone.relay()
    # While there is a ration, a query is answered only if it takes the one ticket.
    alone.shim(
        "squeue",
        """[[ -e $here/ration ]] && ! rm $here/ticket && echo >>$here/refused && exit 1
        exec /usr/bin/squeue "$@"
        """,
    )
    run = alone.trigger("fifty")
    alone.wait_until(lambda: all_logs_say("is pending"), "fifty waiting jobs")
    assert relay.connections == 51, "one for each worker, one for the triggerer"

    (alone.folder / "ration").touch()
    alone.wait_until(lambda: alone.count("refused"), "the ration to begin")
    jobs = alone.live_jobs()
    alone.lab.run("scontrol", "hold", ",".join(jobs))
    (alone.folder / "ticket").touch()
    alone.wait_until(lambda: all_logs_say("is held"), "one query to tell all fifty")
    (alone.folder / "ration").unlink()

    run.mark(None, "failed")
    alone.wait_until_cancelled()
    assert (len(jobs), relay.connections) == (50, 51)


def test_a_job_outlives_stalled_stopped_and_killed_triggerers_and_no_line_is_lost(alone):
    def print_stage(stage):
        (alone.folder / stage).touch()

    airflow = alone.airflow
    script = "".join(f"until [ -e {alone.folder}/{s} ]; do sleep 0.3; done; echo {s}\n" for s in STAGES)
    run = alone.trigger("plain", script)
    print_stage("first")
    alone.wait_for_log(run, "[stdout] first")
    [job_id], [first] = alone.live_jobs(), airflow.triggerers

    # Its runner goes on, so two watch the job at once.
    send_signal([first], signal.SIGSTOP)
    try:
        second = airflow.start_triggerer()
        alone.wait_until(lambda: run.log("job", 1).count("is running") == 2, "the second triggerer")
        print_stage("stalled")
        alone.wait_for_log(run, "[stdout] stalled")
    finally:
        send_signal([first], signal.SIGCONT)
    alone.wait_for_log(run, "reassigned to another triggerer")

    airflow.stop_triggerer(signal.SIGTERM, second)
    print_stage("stopped")
    alone.wait_for_log(run, "[stdout] stopped")
    assert alone.live_jobs() == {job_id}

    airflow.stop_triggerer(signal.SIGKILL, first)
    with alone.lab.configured(MinJobAge=2):
        print_stage("killed")
        known = ("squeue", "-h", "-t", "all", "-o", "%i")
        alone.wait_until(lambda: job_id not in alone.lab.run(*known).split(), "the controller to forget")
    airflow.start_triggerer()
    assert (alone.end_of(run), alone.runs, run.task("job")["try_number"]) == ("success", 1, 1)
    assert all(f"[stdout] {stage}" in run.log("job") for stage in STAGES)
    assert run.log("job").count("[stdout] first") == 1
