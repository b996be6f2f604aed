import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator
from tests.cli.tasks import leave_job_behind, set_state
from tests.labs.base import wait_until

DAY = 86400


@pytest.fixture
def clean(hpc, monkeypatch):
    """Run the command 31 days from now, and return the kinds of the folders that it lists."""
    later = SimpleNamespace(time=lambda: time.time() + 31 * DAY)
    monkeypatch.setattr("airflow_hpc_provider.cli.cleaning.time", later)

    def clean(*more, older_than="30d"):
        printed = hpc("clean", "own", "--older-than", older_than, "--output", "json", *more)
        assert printed.status == 0, printed.err
        clean.said = printed.err
        return sorted(row["kind"] for row in printed.rows)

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
    run = finish(one={"script": "echo a > out", "link_input_data": [kept], "outputs": {"out": "out"}})
    assert clean("--yes", older_than="40d") == clean("--yes", "--dag-id", "other") == []
    assert clean() == ["job", "shared"]
    assert site.exists(run.xcom("one", "out"))
    assert clean("--yes") == ["job", "shared"]
    assert not site.exists(run.xcom("one", "out"))
    assert (clean(), site.read(kept)) == ([], b"data")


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


def test_another_airflows_folders_go_only_when_asked(clean, finish, local_site, own_connection, monkeypatch):
    own_connection(local_site)
    finish(one={})
    monkeypatch.setenv("AIRFLOW_VAR_HPC_DEPLOYMENT_ID", "another")
    assert (clean(), clean("--any-deployment")) == ([], ["job", "shared"])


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
