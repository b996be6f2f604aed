"""The real daemons go down. These tests have the whole cluster to themselves."""

import asyncio

import pytest

from tests.faults.case import AWAIT_RELEASE, Case
from tests.faults.soak import Soak

pytestmark = pytest.mark.xdist_group("faults")

ENDS_WHEN_RERUN = f"[[ $SLURM_RESTART_COUNT ]] && exit 0\n{AWAIT_RELEASE}"


@pytest.fixture
def alone(slurm_site):
    with Case(slurm_site) as case:
        yield case


def trigger_of(case, job):
    from airflow_hpc_provider.triggers.hpc import HpcTrigger

    return HpcTrigger(hpc_conn_id=case.name, manifest=job.manifest.to_json(), task={"try_number": 1})


def test_an_outage_of_sshd_the_controller_and_accounting_fails_no_job_and_loses_no_kill(
    alone, add_connection
):
    lab = alone.lab
    # How long a command tries to reach the controller.
    quick = alone.site.write(
        alone.folder / "slurm.conf", f"Include {lab.env['SLURM_CONF']}\nMessageTimeout=2\n"
    )
    alone.extras["setup"] = f"export SLURM_CONF={quick}"
    add_connection(alone.name, alone.connection)
    healthy, failing = (alone.job(f"{AWAIT_RELEASE}exit {code}").launch() for code in (0, 3))
    doomed, unsent = alone.job(AWAIT_RELEASE).launch(), alone.job().launch(submit=False)
    for job in (healthy, failing, doomed):
        job.wait_for_runs().watch()
        job.wait_for_log("is running")

    alone.callback(lab.start_controller)
    alone.callback(lab.start_accounting)
    lab.stop_accounting()
    lab.stop_controller()
    healthy.wait_for_log("Waiting for an answer")
    lab.ssh.stop()
    try:
        with pytest.raises(TimeoutError):
            alone.triggerer.start(asyncio.wait_for(trigger_of(alone, doomed).on_kill(), 0.5)).result()
        healthy.release()
        failing.release()
        unsent.watch()
    finally:
        lab.ssh.start()
    unsent.wait_for_log("Unable to contact slurm controller")
    lab.start_controller()

    healthy.assert_ran_once()
    unsent.assert_ran_once()
    assert failing.outcome().verdict[::2] == ("failed", 3)
    doomed.wait_until_gone()
    assert doomed.state() == "cancelled"
    assert healthy.log.count("Waiting for an answer") == 1


def test_a_node_fails(alone):
    lab, node = alone.lab, alone.lab.nodes[1]
    requeued = alone.job(ENDS_WHEN_RERUN, options=f"-w {node}").launch()
    lost = alone.job(AWAIT_RELEASE, options=f"-w {node} --no-requeue").launch()
    for job in (requeued, lost):
        job.wait_for_runs().watch()
    try:
        lab.stop_node(node)
        assert lost.state() == "node_failure"
        # On its old node, the controller's late order to end the first run could hit the second.
        requeued.start_again(f"ReqNodeList={lab.nodes[0]}")
        assert (requeued.state(), requeued.runs, requeued.job_ids()) == ("completed", 2, {requeued.job_id})
    finally:
        lab.start_node(node)


def test_a_preempted_job_is_followed_through_its_requeue(alone):
    job = alone.job(ENDS_WHEN_RERUN, job_queue="preemptible").launch().wait_for_runs()
    job.watch()
    alone.lab.preempt(job.job_id)
    job.start_again()
    assert (job.state(), job.runs, job.job_ids()) == ("completed", 2, {job.job_id})


def test_a_short_soak(alone):
    report = Soak(alone, seed=1, pause=2).run(jobs=12)
    assert report.errors == {"extra_runs": [], "orphans": [], "wrong_outcomes": []}
    assert report.faults["a worker was killed"]
