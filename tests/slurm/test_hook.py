"""``SlurmHook`` against the queue and accounting."""

from datetime import timedelta

import pytest

from airflow_hpc_provider.exceptions import InvalidArgument, SubmitRejected
from tests.labs.base import wait_until


@pytest.fixture
def hook(slurm_site, run_dag):
    from airflow_hpc_provider.hooks.slurm import SlurmHook

    return SlurmHook(slurm_site.conn_id)


def test_the_listing_merges_queue_and_accounting(hook, slurm_site):
    lab = slurm_site.lab
    failed = hook.submit(script="srun true; exit 5", job_name="a|b").job_id
    parked = hook.submit(script="true", job_queue="parked", array=2).job_id
    foreign = lab.run("sbatch", "--parsable", "-p", "parked", "--wrap", "true").strip()
    # Accounting may hear of a job's end before it hears of its name.
    recorded = ("sacct", "-nPX", "-j", failed, "-o", "JobName,State")
    wait_until(lambda: lab.run(*recorded).strip() == "a|b|FAILED", "accounting", interval=0.5)

    listed = [job for job in hook.list_jobs(since=timedelta(hours=1)) if int(job.job_id) >= int(failed)]
    with lab.shim("squeue", "true"):
        forgotten = hook.get_job(failed)

    assert [(job.job_id, job.index, job.state) for job in listed] == [
        (failed, None, "failed"),
        (parked, 0, "pending"),
        (parked, 1, "pending"),
    ]
    assert (forgotten.name, forgotten.state, forgotten.exit_code) == ("a|b", "failed", 5)
    assert foreign in [job.job_id for job in hook.list_jobs(user="root", job_queue="parked")]
    assert failed not in [job.job_id for job in hook.list_jobs(job_queue="parked")]
    assert hook.get_job(foreign).user == "root"
    hook.cancel(parked)
    lab.run("scancel", foreign)
    assert parked not in slurm_site.live_jobs()


def test_an_array_that_needs_several_ids_is_refused_and_cancelled(hook, slurm_site):
    before = slurm_site.live_jobs()

    with pytest.raises(InvalidArgument, match="several jobs"):
        hook.submit(script="true", array=1500, job_queue="parked")

    assert set(slurm_site.live_jobs()) <= set(before)


def test_bad_requests_are_refused(hook):
    with pytest.raises(SubmitRejected, match="invalid partition"):
        hook.submit(script="true", partition="nowhere")
    with pytest.raises(InvalidArgument, match="not a SLURM job id"):
        hook.cancel("--user=root")
    with pytest.raises(InvalidArgument, match="no user 'no-such-user'"):
        hook.list_jobs(user="no-such-user")
    with pytest.raises(InvalidArgument, match="download_output_data"):
        hook.submit(script="true", download_output_data=["a"])
