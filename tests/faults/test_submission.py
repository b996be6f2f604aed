"""Faults around sbatch, on the real SLURM. Shims stand in for a slow controller and for sites' wrappers."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import SubmitRejected
from tests.faults.case import AWAIT_RELEASE, COUNT_RUN

TIMEOUT = """echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2
exit 1"""
SAVE_REQUEST = """echo >>$here/calls; call=$(wc -l <$here/calls); cat >$here/script.$call
echo "cd ${PWD@Q}; /usr/bin/sbatch ${*@Q} <$here/script.$call" >$here/request.$call
land() { bash $here/request.$1; }
"""
BANNER = "echo 'Notice: jobs get at most 128 GB'; for n in {1..15}; do echo \"* $n of 2027, ext. 4711\"; done"


@pytest.mark.parametrize("job_name", [None, "chosen by the user"])
def test_sbatch_accepts_and_then_reports_a_timeout(case, job_name):
    case.shim("sbatch", f"{SAVE_REQUEST}land $call >/dev/null\n{TIMEOUT}")
    job = case.job(job_name=job_name).launch()
    job.assert_ran_once()
    assert case.count("calls") == 1


def test_a_timeout_that_made_no_job_is_submitted_again(case):
    case.shim("sbatch", f"{SAVE_REQUEST}((call > 1)) && land $call && exit\n{TIMEOUT}")
    case.job().launch().assert_ran_once()
    assert case.count("calls") == 2


def test_a_request_that_lands_after_its_try_has_failed_does_not_run(case):
    case.shim("sbatch", f"{SAVE_REQUEST}((call > 1)) && land $call && exit\n{TIMEOUT}")
    job = case.job(options="--hold").launch()
    job.watch()
    case.site.cancel(job.wait_until(job.job_ids, "the second request").pop())
    assert job.state() == "cancelled"
    late = case.lab.ssh.run(f"bash {case.folder}/request.1").strip()
    case.lab.run("scontrol", "release", late)
    job.wait_until_gone()
    assert job.runs == 0


def test_sbatch_that_never_answers_is_given_up_on(case):
    case.extras["poll_interval"] = 0.3
    case.shim("sbatch", f"{SAVE_REQUEST}{TIMEOUT}")
    job = case.job().launch()
    assert job.outcome().rejected
    assert "Socket timed out" in job.ended.message
    assert case.count("calls") == 5


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_the_scheduler_makes_a_duplicate_without_saying_so(case, ending):
    started = "until [[ -s .hpc/journals/0 ]]; do sleep 0.1; done"
    case.shim("sbatch", f"{SAVE_REQUEST}land $call >$here/first\n{started}\nland $call")
    job = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    first = (case.folder / "first").read_text().strip()
    job.wait_until(lambda: len(job.job_ids()) == 2 and job.live_jobs() == {first}, "the duplicate to end")
    job.release() if ending == "completed" else job.cancel()
    job.wait_until_gone()
    assert (job.state(), job.ended.job_id, job.runs) == (ending, first, 1)


def test_a_stray_array_is_followed_by_its_own_indices(case):
    """The whole array lands late, once a quota has cut the next attempts in two."""
    quota = "echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1"
    late = "land 1 >/dev/null; until [[ -s .hpc/journals/3 ]]; do sleep 0.1; done"
    case.shim(
        "sbatch", f"{SAVE_REQUEST}case $call in 1) {TIMEOUT};; 2) {quota};; 3) {late};; esac\nland $call"
    )
    case.extras["file_delay"] = 1
    case.count_queries()
    job = case.job(f"((HPC_INDEX == 3)) || exit 0\n{AWAIT_RELEASE}", array=4).launch()
    job.watch()
    job.wait_until(lambda: case.count("calls") == 4 and len(job.live_jobs()) == 1, "the duplicates to end")
    job.wait_for_queries(5)
    job.release()
    job.assert_ran_once(elements=4)


def test_many_submitters_at_once_ask_once(case):
    case.shim("sbatch", f"{SAVE_REQUEST}land $call")
    job = case.job().launch(submit=False)
    submit = f"PATH={case.folder}/bin:$PATH bash {job.manifest.folder.submitter} 0 0 0 1"
    case.lab.ssh.run(f"for _ in {{1..20}}; do {submit} & done; wait")
    job.assert_ran_once()
    assert case.count("calls") == 1


@pytest.mark.parametrize("fault", ["the worker leaves", "the connection drops", "the task is killed"])
def test_a_slow_sbatch(case, fault):
    relay = case.relay()
    case.shim("sbatch", f"{SAVE_REQUEST}until [[ -e $here/go ]]; do sleep 0.2; done\nland $call")
    job = case.job()
    with ThreadPoolExecutor(2) as threads:
        worker = threads.submit(job.launch)
        job.wait_until(lambda: case.count("calls"), "sbatch to start")
        if fault == "the worker leaves":
            assert worker.result().job_id is None
        elif fault == "the connection drops":
            relay.cut()
        else:
            threads.submit(job.cancel)
            job.wait_until(lambda: os.path.exists(job.manifest.folder.cancelled), "the mark")
        (case.folder / "go").touch()
    if fault == "the task is killed":
        job.wait_until_gone()
        assert (job.state(), job.runs) == ("cancelled", 0)
    else:
        job.assert_ran_once()
    assert case.count("calls") == len(job.job_ids()) == 1


def test_the_connection_drops_in_an_upload_and_in_a_download(case):
    relay, data = case.relay(), os.urandom(3_000_000)
    here = Path(case.enter_context(tempfile.TemporaryDirectory()))
    (here / "in").write_bytes(data)
    job = case.job("cp in out", upload_input_data=[f"{here}/in"], download_output_data=[f"out > {here}/out"])
    relay.cut_after(len(data) // 2)
    job.launch().assert_ran_once()
    relay.cut_after(len(data) // 2)
    job.download()
    assert relay.cuts == 2
    assert (here / "out").read_bytes() == data
    assert sorted(os.listdir(here)) == ["in", "out"]


def test_banners_and_harmless_errors_around_the_id(case):
    case.shim(
        "sbatch", f"{SAVE_REQUEST}{BANNER}; echo 'sbatch: error: spank: x11.so: no such file' >&2\nland $call"
    )
    job = case.job().launch()
    job.assert_ran_once()
    assert job.job_ids() == {job.job_id}
    assert "spank: x11.so" in job.log


def test_a_quota_is_waited_out_in_the_trigger(case):
    account = case.lab.add_account(MaxSubmitJobs=1)
    holder = case.job(AWAIT_RELEASE, account=account).launch()
    waiting = [case.job(account=account).launch() for _ in range(2)]
    for job in waiting:
        assert job.job_id is None
        job.watch()
        job.wait_for_log("AssocMaxSubmitJobLimit")
    holder.release()
    for job in (holder, *waiting):
        job.assert_ran_once()
    assert [job.log.count("Waiting to submit") for job in waiting] == [1, 1]


def test_an_array_larger_than_the_quota_goes_in_parts(case):
    job = case.job(array=5, account=case.lab.add_account(MaxSubmitJobs=2)).launch()
    job.assert_ran_once(elements=5)


def test_a_scripts_own_array_waits_for_room(case):
    account = case.lab.add_account(MaxSubmitJobs=2)
    holder = case.job(AWAIT_RELEASE, account=account).launch()
    job = case.job(account=account)
    job.arguments["script"] = f"#!/bin/bash\n#SBATCH --array=0-1\n{COUNT_RUN}"
    job.launch()
    assert os.listdir(job.manifest.folder.attempts) == ["0"]
    holder.release()
    job.assert_ran_once(elements=2)


def test_a_job_that_waits_for_a_quota_can_be_cancelled(case):
    job = case.job(account=case.lab.add_account(MaxSubmitJobs=0)).launch()
    job.watch()
    job.wait_for_log("Waiting to submit")
    job.cancel()
    assert (job.state(), job.job_ids()) == ("cancelled", set())


def test_a_refusal_of_the_second_part_cancels_the_first(case):
    quota = "echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1"
    refusal = "echo 'sbatch: error: Batch job submission failed: Invalid qos specification' >&2; exit 1"
    case.shim("sbatch", f"{SAVE_REQUEST}case $call in 1) {quota};; 3) {refusal};; esac\nland $call")
    job = case.job(AWAIT_RELEASE, array=2).launch()
    assert job.outcome().rejected
    assert "Invalid qos" in job.ended.message
    assert not job.live_jobs()


def test_a_refused_job_is_not_adopted(case):
    job = case.job(job_queue="no-such-partition")
    with pytest.raises(SubmitRejected, match=r"[Ii]nvalid partition"):
        job.launch()
    job.arguments["job_queue"] = "main"
    job.launch().assert_ran_once()


def test_a_job_that_can_never_start_says_so_once(case):
    case.count_queries()
    job = case.job(nodes=5).launch()
    job.watch()
    job.wait_for_log("It cannot start as it is")
    job.wait_for_queries()
    job.cancel()
    assert job.state() == "cancelled"
    assert job.log.count("It cannot start as it is") == 1
    assert "Partition" in job.log
