import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator
from tests.cli.tasks import leave_job_behind, move_xcoms, set_state
from tests.labs.base import wait_until

DAY = 86400
RECORDS = ("cache", "local")


@pytest.fixture
def clean(hpc, monkeypatch):
    """Run the command 31 days from now, and return the kinds of the folders that it lists."""
    later = SimpleNamespace(time=lambda: time.time() + 31 * DAY)
    monkeypatch.setattr("airflow_hpc_provider.cli.cleaning.time", later)

    def clean(*more, older_than="30d"):
        printed = hpc("clean", "own", "--older-than", older_than, "--output", "json", *more)
        assert printed.status == 0, printed.err
        clean.said = printed.err
        clean.records = sorted(row["kind"] for row in printed.rows if row["kind"] in RECORDS)
        return sorted(row["kind"] for row in printed.rows if row["kind"] not in RECORDS)

    return clean


@pytest.fixture
def finish(run_dag, request):
    """Run a task for each set of arguments, in order, and return the run."""

    def finish(**tasks):
        with DAG(re.sub(r"\W", "_", request.node.name)) as dag:
            before = []
            for task_id, arguments in tasks.items():
                task = HpcOperator(task_id=task_id, hpc_conn_id="own", **{"script": "true", **arguments})
                before = [before >> task]
        run = run_dag(dag)
        assert run.state == "success", run
        return run

    return finish


def folder_of(run, task_id):
    return Path(run.xcom(task_id, "job")["workdir"])


def postpone_end(folder):
    """As if the job had run for another ten days."""
    journal = folder / ".hpc/journals/0"
    journal.write_text(re.sub(r"\bat=\d+", f"at={int(time.time() + 10 * DAY) * 1000}", journal.read_text()))


@pytest.mark.parametrize("site", ["local", "google"], indirect=True)
def test_it_lists_first_and_deletes_when_told(clean, finish, site, own_connection):
    own_connection(site)
    kept = site.write("kept.txt", "data")
    script = {"script": "echo a > out", "link_input_data": [kept], "outputs": {"out": "out"}}
    run = finish(one=script | {"cache": True})
    assert clean("--yes", older_than="40d") == clean("--yes", "--dag-id", "other") == []
    assert clean() == ["job", "shared"]
    assert site.exists(run.xcom("one", "out"))
    assert (clean("--yes"), clean.records.count("cache")) == (["job", "shared"], 2)
    assert not site.exists(run.xcom("one", "out"))
    assert (clean(), clean.records.count("cache"), site.read(kept)) == ([], 0, b"data")


def test_it_leaves_all_that_is_not_a_job_folder(clean, finish, local_site, own_connection, tmp_path):
    _, work_dir = own_connection(local_site)
    run = finish(own={}, outside={"script": "echo a > out", "workdir": str(tmp_path / "workdir")})
    folder = folder_of(run, "own")
    (folder / "link").symlink_to(tmp_path / "workdir")
    copy = shutil.copytree(folder, Path(work_dir, "my/own/copy", folder.name), symlinks=True)
    half_written = folder.with_name("2-0123456789ab")
    half_written.mkdir()

    assert clean("--yes") == ["job", "job"]
    assert not folder.exists()
    assert (tmp_path / "workdir/out").exists() and (copy / ".hpc/job.json").exists() and half_written.exists()
    assert [path.name[:7] for path in sorted(folder.parents[1].iterdir())] == ["@shared", "own"]


def test_it_follows_no_link(clean, finish, local_site, own_connection, tmp_path):
    own_connection(local_site)
    folder = folder_of(finish(one={}), "one")
    dag_folder = folder.parents[2]
    dag_folder.symlink_to(shutil.move(dag_folder, tmp_path / "archive"))
    assert clean("--yes") == []
    assert "through a link" in clean.said and folder.exists()


def test_age_counts_from_the_end_and_what_a_young_job_needs_stays(clean, finish, local_site, own_connection):
    own_connection(local_site)
    run = finish(old={}, used={}, young={"workdir": "$Task_used"})
    old, used = folder_of(run, "old"), folder_of(run, "used")
    postpone_end(next(old.parents[1].glob("young/*")))
    assert clean("--yes") == ["job"]
    assert not old.parent.exists() and used.exists()
    assert clean("--yes", older_than="1d") == ["job", "job", "shared"]
    assert not old.parents[1].exists()


def test_an_unfinished_run_keeps_its_folders_and_its_cache_hits(clean, finish, local_site, own_connection):
    own_connection(local_site)
    first, second = (finish(one={"cache": True}) for _ in range(2))
    assert second.xcom("one", "trace")["status"] == "CACHED"
    for run in (first, second):
        set_state(run, run_state="running")
        assert clean() == []
        assert "has not finished" in clean.said
        set_state(run, run_state="success")
    assert clean() == ["job", "shared"]

    set_state(second, run_state="running")
    move_xcoms(second, lambda key, value: f"vault:{key}")
    assert (clean(), clean.records) == ([], [])
    set_state(second, run_state="success")


def test_cache_entries_and_local_records_go_with_their_folders(clean, finish, local_site, own_connection):
    _, work_dir = own_connection(local_site)
    run = finish(old={"cache": True}, young={"cache": True, "script": ":"})
    postpone_end(folder_of(run, "young"))
    (cache,), records = Path(work_dir, ".cache").iterdir(), Path(work_dir, ".local-jobs")
    not_ours = {cache / "notes.txt", cache / ("0" * 32), records / "123"}
    for path in not_ours:
        path.write_text("mine")

    def left():
        return {*cache.iterdir(), *records.iterdir()}

    wait_until(lambda: clean() and clean.records == ["cache", "cache", "local"], "the wrapper to exit")
    assert len(left() - not_ours) == 6
    assert clean("--yes") == ["job"]
    assert len(left() - not_ours) == 3
    assert records / run.xcom("young", "job")["job_id"] in left()
    assert any(str(folder_of(run, "young")) in path.read_text() for path in cache.iterdir())

    shutil.rmtree(folder_of(run, "young"))
    assert (clean("--yes", "--dag-id", run.dag_id), clean.records) == ([], [])
    assert (clean(older_than="40d"), clean.records) == ([], ["cache", "cache"])
    wait_until(lambda: clean("--yes") or left() == not_ours, "the strays to go")


def test_a_live_local_job_keeps_its_record(clean, run_dag, local_site, own_connection, hpc):
    _, work_dir = own_connection(local_site)
    run, job_id = leave_job_behind(run_dag, "own", "folderless")
    try:
        (folder_of(run, "left") / ".hpc/job.json").unlink()
        clean("--yes")
        assert Path(work_dir, ".local-jobs", job_id).exists()
    finally:
        hpc("cancel", "own", job_id)


def test_another_airflows_folders_go_only_when_asked(clean, finish, local_site, own_connection, monkeypatch):
    own_connection(local_site)
    finish(one={"cache": True})
    monkeypatch.setenv("AIRFLOW_VAR_HPC_DEPLOYMENT_ID", "another")
    assert (clean(), clean.records) == ([], [])
    assert (clean("--any-deployment"), clean.records.count("cache")) == (["job", "shared"], 2)


def test_without_an_outcome_only_the_scheduler_can_free_a_folder(clean, run_dag, slurm_site, own_connection):
    own_connection(slurm_site)
    run, job_id = leave_job_behind(run_dag, "own", "unwatched")
    assert clean("--yes") == []
    assert "is live, or may be" in clean.said

    slurm_site.cancel(job_id)
    wait_until(lambda: job_id not in slurm_site.live_jobs(), "the job to end")
    with slurm_site.lab.shim("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1"):
        assert clean("--yes") == []
    assert "gave no answer" in clean.said
    assert clean("--yes") == ["job", "shared"]
    assert not folder_of(run, "left").exists()
