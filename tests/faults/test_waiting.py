"""Faults while a job waits or runs, on the real SLURM."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import InvalidArgument, StagingFailed
from airflow_hpc_provider.lifecycle.outsider import follow_outsider, ref_by_id
from airflow_hpc_provider.lifecycle.watcher import shared_watcher
from tests.faults.case import AWAIT_RELEASE, TIMEOUT

FORGETFUL = '/usr/bin/squeue "$@" | grep -Ev "^[^|]*\\|(COMPLETED|FAILED|CANCELLED)\\|"; exit 0'
ACCOUNTING = {
    "late": "exit 0",
    "absent": "echo 'Slurm accounting storage is disabled' >&2; exit 1",
    "down": "echo 'sacct: error: Problem talking to the database: Connection refused' >&2; exit 1",
    "narrow": "echo 'sacct: error: Too wide of a date range in query' >&2; exit 1",
}
# The lock outlives the signal, as a job that saves a checkpoint does.
SLOW_TO_END = f"""exec 8>"$HPC_SHARED/lock"; flock -n 8 || : >"$HPC_SHARED/overlap.$$"
trap 'sleep 2; exit 1' TERM
: >"$HPC_SHARED/locked.$$"
{AWAIT_RELEASE}"""


def accounting_row(job_id, state, name, submitted):
    return f"{job_id}|{state}|0:0|{submitted}|{submitted}|{submitted}|someone|main|n1|1|00:00:01|||{name}"


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_requeue_is_followed_under_the_same_id(case, by_itself):
    """Either way, the interrupted run exits with 0."""
    case.count_queries()
    interrupted = "scontrol requeue $SLURM_JOB_ID" if by_itself else "sleep 600 & wait"
    job = case.job(
        f"""trap 'exit 0' TERM; echo "run ${{SLURM_RESTART_COUNT:-0}}"
        [[ $SLURM_RESTART_COUNT ]] || {{ {interrupted}; }}"""
    ).launch()
    job.watch()
    job.wait_for_log("[stdout] run 0")
    if not by_itself:
        case.lab.run("scontrol", "requeue", job.job_id)
    job.wait_for_queries()
    job.start_again()
    assert job.state() == "completed"
    assert (job.runs, job.job_ids()) == (2, {job.job_id})
    assert [job.log.count(text) for text in ("[stdout] run 0", "[stdout] run 1", "after a requeue")] == [
        1,
        1,
        1,
    ]


def test_accounting_that_still_shows_a_preemption_does_not_outweigh_the_rerun(case):
    case.count_queries(FORGETFUL)
    job = case.job("srun true").launch()
    row = accounting_row(job.job_id, "PREEMPTED", job.manifest.name, job.manifest.created)
    case.shim("sacct", f"echo '{row}'")
    job.assert_ran_once()


def test_a_failing_squeue_is_no_answer(case):
    case.count_queries(
        '[[ -e $here/up ]] && exec /usr/bin/squeue "$@"; echo "Munge decode failed" >&2; exit 1'
    )
    case.extras["file_delay"] = 1
    job = case.job(options="--hold").launch()
    job.watch()
    job.wait_for_queries(4)
    (case.folder / "up").touch()
    job.wait_for_log("is held")
    case.lab.run("scontrol", "release", job.job_id)
    job.assert_ran_once()
    assert [job.log.count(text) for text in ("Munge decode failed", "Contact is restored")] == [1, 1]


@pytest.mark.parametrize("accounting", ACCOUNTING)
def test_without_accounting_the_queue_and_the_folder_decide(case, accounting):
    case.shim("sacct", ACCOUNTING[accounting])
    case.count_queries(FORGETFUL)
    case.extras["file_delay"] = 1
    queued, failing = case.job(options="--hold").launch(), case.job("exit 3").launch()
    queued.watch()
    assert failing.outcome().verdict[::2] == ("failed", 3)
    queued.wait_for_queries()
    case.lab.run("scontrol", "release", queued.job_id)
    queued.assert_ran_once()


@pytest.mark.parametrize(("accounting", "state"), [("up", "failed"), ("absent", "lost")])
def test_a_forgotten_job_that_left_no_result_is_not_awaited_for_ever(case, accounting, state):
    case.count_queries(FORGETFUL)
    if accounting in ACCOUNTING:
        case.shim("sacct", ACCOUNTING[accounting])
    case.extras["file_delay"] = 1
    job = case.job('kill -9 "$SLURM_TASK_PID"').launch()
    by_name = ("sacct", "-nX", f"--name={job.manifest.name}", "-S", "now-1day")
    job.wait_until(lambda: "FAILED" in case.lab.run(*by_name), "accounting")
    assert job.state() == state


def test_an_old_job_with_the_same_id_lends_no_result(case):
    case.count_queries(FORGETFUL)
    case.extras["file_delay"] = 1
    job = case.job(options="--hold").launch()
    case.shim("sacct", f"echo '{accounting_row(job.job_id, 'COMPLETED', 'a-stranger', 1500000000)}'")
    job.watch()
    job.wait_for_queries()
    assert not job.watching.done()
    case.site.cancel(job.job_id)
    assert (job.state(), job.runs) == ("lost", 0)


def test_a_new_job_with_the_same_id_is_neither_followed_nor_cancelled(case):
    case.extras["file_delay"] = 1
    stranger = case.lab.ssh.run("sbatch --parsable --hold -o /dev/null --wrap true").strip()
    case.callback(case.site.cancel, stranger)
    job = case.job().launch(submit=False)
    case.site.write(job.manifest.folder.attempt(0), f"0 0 1 1500000000\n{stranger}\n\nexit 0\n")
    job.cancel()
    assert job.state() == "cancelled"
    assert stranger in case.site.live_jobs()


def test_a_bad_id_fails_only_its_own_sensor(case):
    async def sense():
        async with shared_watcher(case.access) as watcher:
            return await follow_outsider(watcher, ref_by_id("None"), job.new_log())

    job = case.job(options="--hold").launch()
    job.watch()
    job.wait_for_log("is held")
    for _ in range(3):
        with pytest.raises(InvalidArgument, match="not a SLURM job id"):
            case.triggerer.start(sense()).result(TIMEOUT)
    case.lab.run("scontrol", "release", job.job_id)
    job.assert_ran_once()


def test_a_login_that_cannot_start_a_shell_for_a_while_is_an_outage(case):
    """As when the home folders, or the one that holds SLURM's commands, are not mounted."""
    case.shim("squeue", '[[ -e $here/up ]] && exec /usr/bin/squeue "$@"; no_such_command')
    job = case.job(AWAIT_RELEASE).launch()
    case.site.write(job.manifest.folder.attempt(0), f"0 0 1 {job.manifest.created}\n\nexit 124\n")
    job.watch()
    job.wait_for_log("was not found on the login shell's PATH")
    (case.folder / "up").touch()
    job.release()
    job.assert_ran_once()


def test_an_edited_connection_ends_a_refusal(case):
    job = case.job().launch()
    key = case.extras["key_file"]
    case.extras["key_file"] = str(case.lab.ssh.folder / "host_key")
    relay = case.relay()
    job.watch()
    job.wait_for_log("Waiting for an answer")
    case.extras["key_file"] = key
    job.assert_ran_once()
    assert relay.connections == 2


def test_two_triggerers_agree_and_a_third_loses_no_line(case):
    job = case.job(f"seq 1 3\n{AWAIT_RELEASE}seq 4 6; exit 3").launch()
    stopped = case.new_triggerer()
    job.watch(stopped)
    job.wait_until(lambda: os.path.exists(job.manifest.folder.shown(1)), "the log's offset")
    stopped.stop()
    both = [job.watch(case.new_triggerer()) for _ in range(2)]
    job.release()
    assert {one.result(TIMEOUT).verdict[::2] for one in both} == {("failed", 3)}
    assert [job.log.count(f"[stdout] {n}") for n in (1, 2, 3)] == [1, 1, 1]
    assert all(f"[stdout] {n}" in job.log for n in (4, 5, 6))
    assert job.runs == 1


def test_a_requeued_job_finds_its_checkpoint_in_scratch(case):
    job = case.job(
        "[[ -e checkpoint ]] || { touch checkpoint; scontrol requeue $SLURM_JOB_ID; }", scratch=True
    )
    job.launch().watch()
    job.wait_for_runs().start_again()
    assert (job.state(), job.runs) == ("completed", 2)


def test_a_result_and_an_output_that_show_up_late(case):
    """Renaming stands in for NFS. The grace period is the default one."""
    case.count_queries()
    target = Path(case.enter_context(tempfile.TemporaryDirectory()), "out")
    job = case.job("echo result >out", download_output_data=[f"out > {target}"]).launch()
    job.wait_until_gone()
    journal, output = Path(job.manifest.folder.journal(0)), Path(job.manifest.path, "out")
    hidden = {path: path.rename(case.folder / path.name) for path in (journal, output)}
    job.watch()
    job.wait_for_queries(4)
    hidden[journal].rename(journal)
    job.assert_ran_once()
    with ThreadPoolExecutor(1) as thread:
        download = thread.submit(job.download)
        job.wait_until(lambda: "to show up" in job.log or download.done(), "the download to wait")
        hidden[output].rename(output)
    download.result()
    assert target.read_text() == "result\n"


def test_a_job_whose_folder_is_deleted_is_no_success(case):
    case.extras["file_delay"] = 1
    job = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    shutil.rmtree(job.manifest.path)
    job.watch()
    job.wait_for_log("folder is gone")
    job.release()
    assert job.state() in ("failed", "lost")
    assert not os.path.exists(job.manifest.path)


@pytest.mark.parametrize("how", ["cleared", "marked as cancelled", "deleted folder"])
def test_a_new_try_never_runs_beside_the_old_one(case, how):
    job = case.job(SLOW_TO_END).launch()
    job.wait_until(lambda: job.notes("locked"), "the lock")
    if how == "marked as cancelled":
        case.site.write(job.manifest.folder.cancelled, "")
    elif how == "deleted folder":
        shutil.rmtree(job.manifest.path)
    job.launch(cleared=how == "cleared").watch()
    job.wait_until(lambda: len(job.notes("locked")) == 2, "the second run")
    job.release()
    assert (job.state(), job.runs, job.notes("overlap")) == ("completed", 2, [])


def test_a_job_is_cancelled_although_its_folder_is_deleted(case):
    job = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    shutil.rmtree(job.manifest.path)
    job.cancel()
    job.wait_until_gone()


@pytest.mark.parametrize("when", ["before the folder is written", "before submission", "while the job runs"])
def test_a_full_disk(case, when):
    disk = case.folder / "disk"
    disk.mkdir()
    case.lab.at_exit("umount", "--lazy", "--quiet", disk)
    case.lab.run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk)
    case.callback(case.lab.run, "umount", "--lazy", disk)
    case.extras |= {"work_dir": str(disk), "file_delay": 1}

    def fill():
        case.lab.run("dd", "if=/dev/zero", f"of={disk}/filler", check=False)

    job = case.job(f"{AWAIT_RELEASE}echo result >out" if when == "while the job runs" else "")
    if when == "before the folder is written":
        fill()
        with pytest.raises(StagingFailed, match=r"(?s)No space left.*Nothing was submitted"):
            job.launch()
        (disk / "filler").unlink()
        job.launch().assert_ran_once()
    elif when == "before submission":
        job.launch(submit=False)
        fill()
        job.watch()
        job.wait_for_log("No space left")
        (disk / "filler").unlink()
        job.assert_ran_once()
    else:
        job.launch().wait_for_runs().watch()
        fill()
        job.release()
        assert (job.state(), job.runs) == ("failed", 1)


def test_two_deployments_in_one_work_dir_leave_each_other_alone(case):
    ours = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    theirs = case.job("exit 3")
    theirs.task = replace(ours.task, deployment="another", try_id="another")
    assert (theirs.launch().state(), theirs.runs) == ("failed", 1)
    ours.release()
    ours.assert_ran_once()


def test_a_run_that_is_made_again_ends_the_old_job_and_sees_none_of_its_files(case):
    deleted = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    again = case.job()
    again.task = replace(deleted.task, try_id="another", run_started=deleted.task.run_started + 1)
    again.launch().assert_ran_once()
    assert deleted.state() == "cancelled"
    # A clear gives the run a new start, but it keeps its files.
    again.task = replace(again.task, run_started=again.task.run_started + 1, run_was_cleared=True)
    assert (again.launch(cleared=True).state(), again.runs, deleted.runs) == ("completed", 2, 1)


def test_markers_do_not_pile_up(case):
    waiting = case.job(AWAIT_RELEASE).launch().wait_for_runs()
    waiting.watch()
    quick = case.job().launch()
    quick.wait_until_gone()
    waiting.release()
    waiting.assert_ran_once()
    quick.assert_ran_once()
    assert [name for name in os.listdir(quick.manifest.events) if quick.manifest.folder.token in name] == []
