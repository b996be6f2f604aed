"""What the restarts of a real triggerer do to a job."""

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
    assert [stage for stage in STAGES if f"[stdout] {stage}" not in run.log("job")] == []
    assert run.log("job").count("[stdout] first") == 1
