"""The promise on every backend. LSF and Google are stand-ins here."""

import pytest

from airflow_hpc_provider.jobs.backend import Batch
from tests.faults.case import AWAIT_RELEASE

TIMED_OUT = "\nexit 124\n"


def replace_reply(case, job, reply):
    """Leave the first attempt's claim, and lose what the scheduler said."""
    path = job.manifest.folder.attempt(0)
    [text] = case.backend.read_texts([path])
    case.backend.write_texts({path: text.partition("\n")[0] + "\n" + reply})


def test_a_retry_adopts_whatever_a_crash_left(case, site_name):
    job = case.job(AWAIT_RELEASE).launch(submit=False)
    job.launch().wait_for_runs()
    replace_reply(case, job, "")
    job.launch().release()
    job.wait_until_gone()
    job.launch().assert_ran_once()
    assert len({manifest.path for manifest in job.manifests}) == len(job.job_ids()) == 1


def test_an_unclear_answer_and_an_outage_cost_nothing(case, site_name):
    job = case.job(f"echo before\n{AWAIT_RELEASE}echo after").launch()
    replace_reply(case, job, TIMED_OUT)
    job.watch()
    job.wait_for_log("[stdout] before")
    case.is_down = True
    job.wait_for_log("The test has cut the line")
    job.release()
    job.wait_until_gone()
    case.is_down = False
    job.assert_ran_once()
    assert job.job_ids() == {job.ended.job_id}
    for text in ("It is unclear", "Waiting for an answer", "[stdout] before", "[stdout] after"):
        assert job.log.count(text) == 1


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_of_two_jobs_for_one_try_the_first_to_start_counts(case, site_name, ending):
    job = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    replace_reply(case, job, TIMED_OUT)
    case.backend.submit(job.manifest.folder, Batch(1, 0, 0, 1))
    job.watch()
    job.wait_until(lambda: job.live_jobs() == {job.job_id}, "the duplicate to end")
    job.release() if ending == "completed" else job.cancel()
    assert (job.state(), job.ended.job_id) == (ending, job.job_id)
    job.wait_until_gone()
    assert job.runs == 1


def test_a_clear_ends_the_old_job_before_it_starts_afresh(case, site_name):
    job = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    first = job.job_id
    job.launch(cleared=True).watch()
    job.wait_for_runs(2)
    assert first not in case.site.live_jobs()
    job.release()
    assert job.state() == "completed"
    assert job.ended.job_id != first
    assert job.runs == 2


def test_a_job_cancelled_before_submission_never_runs(case, site_name):
    job = case.job().launch(submit=False)
    job.cancel()
    case.backend.submit(job.manifest.folder, Batch(0, 0, 0, 1))
    assert job.state() == "cancelled"
    assert (job.runs, job.job_ids()) == (0, set())
