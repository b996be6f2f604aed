"""What does not depend on the backend: templating, connections, output, the cache and functions."""

import inspect
import os
import re
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.names import CLOUD_ARGUMENTS, JOB_ARGUMENTS
from tests.jobs import Job, dag_on, hog, new_dag
from tests.labs.base import free_port


def test_the_operator_takes_exactly_the_arguments_of_a_job(run_dag):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    taken = set(inspect.signature(HpcOperator.__init__).parameters) - {"self", "kwargs"}

    assert taken == {*JOB_ARGUMENTS, *CLOUD_ARGUMENTS, "hpc_conn_id", "deferrable"}


def test_bash_is_not_mistaken_for_a_jinja_comment_in_a_mapped_task(local_site, run_dag):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    with dag_on(local_site, render_template_as_native_obj=True) as dag:
        HpcOperator.partial(
            task_id="job",
            script='a=(1 2); b=x; echo "${#a[@]} {{ ti.task_id }} ${b#} $V $HPC_CPUS"',
            env={"V": "1.10"},
        ).expand(cpus=[1, 2])

    assert "[stdout] 2 job x 1.10 2" in run_dag(dag).log


def test_expanding_over_a_jobs_paths_takes_them_literally(local_site, run_dag):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    with dag_on(local_site) as dag:
        made = HpcOperator.partial(task_id="make", script='echo made > "a > b"', outputs={"f": "a*"}).expand(
            cpus=[1]
        )
        HpcOperator.partial(task_id="job", script='cat "a > b"').expand(
            link_input_data=made.output.map(lambda outputs: outputs["f"])
        )

    assert "[stdout] made" in run_dag(dag).log


def test_without_a_default_connection_the_job_runs_here(local_job):
    done = local_job(hpc_conn_id="hpc_default", script="true")

    assert done.succeeded and done.job["workdir"].startswith(os.path.expanduser("~/airflow-hpc/"))
    assert done.log.count("so the job runs on this machine") == 1


def test_other_missing_connections_are_errors(local_job):
    from airflow_hpc_provider.operators.slurm import SlurmOperator

    named = local_job(hpc_conn_id="typo", script="true")
    implied = local_job(operator=SlurmOperator, hpc_conn_id="hpc_default", script="true")
    wrong = local_job(operator=SlurmOperator, script="true")

    assert "'typo' is not defined" in str(named.error) and "'hpc_default' is not defined" in str(
        implied.error
    )
    assert "is for local, not slurm" in str(wrong.error)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gpus": 1}, "cannot honour gpus"),
        ({"env": {"PATH": "/opt/bin:$PATH"}}, "values are not expanded"),
        ({"machine_type": "n2"}, "machine_type: only for Google"),
        ({"link_input_data": ["$Task_absent/f"]}, "$Task_absent names no task"),
        ({"link_input_data": ["$Task_job/f"]}, "job, which has not finished"),
        ({"link_input_data": ["/etc/hostname > f", "/etc/passwd > f"]}, "same target, f"),
        ({"array": 2, "download_output_data": ["out > /tmp/one"]}, "same target, /tmp/one"),
        ({"script": None, "script_file": "absent.sh"}, "tests/absent.sh"),
        ({"script": None, "remote_script": "/absent.sh"}, "/absent.sh is missing"),
    ],
)
def test_what_cannot_work_is_refused_before_submission(local_job, arguments, words):
    refused = local_job(**{"script": "true", **arguments})

    assert words in str(refused.error) and "Submitted" not in refused.log


@pytest.mark.parametrize(
    ("arguments", "state", "words"),
    [
        ({"script": hog(200, 60), "memory": "50M"}, "out_of_memory", "(limit 50 MB)"),
        ({"script": "sleep 100", "time_limit": "1s"}, "time_limit", "(limit 1s)"),
        ({"script": "exit 124", "time_limit": "1h"}, "failed", "exit code 124"),
        ({"script": "seq 1000000 | head -1"}, "failed", "set +o pipefail"),
        ({"pre_exec": "exit 0"}, "failed", "pre_exec ended the job"),
        ({"pre_exec": "false; true"}, "failed", "pre_exec failed"),
        ({"post_exec": "false"}, "failed", "post_exec failed"),
        ({"script": None, "command": ["no-such-program"]}, "failed", "A command was not found"),
        ({"script": "touch f", "copy_output_data": ["f > /proc/sys/f"]}, "staging_failed", "cannot write in"),
        (
            {"script": "touch f; mkdir d", "copy_output_data": ["f > d"]},
            "staging_failed",
            "end the target with /",
        ),
        (
            {"script": "mkdir a b; touch {a,b}/f", "copy_output_data": ["*/f > c"]},
            "staging_failed",
            "same target",
        ),
    ],
)
def test_each_failure_has_its_state_and_words(local_job, arguments, state, words):
    failed = local_job(**{"script": "true", **arguments})

    assert (failed.job["state"], failed.error.state) == (state, state)
    assert words in str(failed.error)


def test_scratch_is_removed_after_a_failure(local_job, tmp_path):
    failed = local_job(script="mkdir d; echo clue > d/log; exit 1", scratch=str(tmp_path))

    assert failed.text("d/log") == "clue\n" and list(tmp_path.iterdir()) == []


def test_a_named_stdout_holds_only_the_payloads_output_and_the_log_a_bars_last_state(local_job):
    done = local_job(
        pre_exec="echo banner", script=r"echo result; printf '1%%\r50%%\r100%%\r\n' >&2", stdout="out"
    )

    assert done.text("out") == "result\n"
    assert re.findall(r"\[stderr\] (\S+)", done.log) == ["banner", "100%"]


def test_a_flood_of_output_keeps_its_head_and_tail(local_job):
    done = local_job(
        script=r"echo first; head -c 1G /dev/zero >&2; printf '\xff\xfe\n'; seq 500000; echo last"
    )

    assert done.succeeded and len(done.log) < 3_000_000
    assert [done.log.count(f"[stdout] {line}\n") for line in ("1000", "499999")] == [1, 1]
    assert done.log.count("[stdout] first") == 1
    assert "[stdout] last" in done.log and "[stdout] 250000" not in done.log
    assert f"left out here; see {done.job['workdir']}/.hpc/logs/0.stdout" in done.log
    os.remove(f"{done.job['workdir']}/.hpc/logs/0.stderr")


def test_a_secret_that_airflow_knows_is_masked_whatever_its_name(local_job, add_connection):
    add_connection("db", {"conn_type": "generic", "password": "from@a:connection"})

    done = local_job(
        script="echo $DSN {{ conn.db.password }}",
        env={"DSN": "db://me:{{ conn.db.password | urlencode }}@h"},
        tag="{{ conn.db.password }}",
    )

    assert done.trace["env"] == "DSN=db://me:[secure]@h" and done.trace["script"] == "echo $DSN [secure]"
    assert done.trace["tag"] == "[secure]"
    assert "[stdout] db://me:[secure]@h [secure]" in done.log
    assert os.stat(f"{done.job['workdir']}/.hpc/env").st_mode & 0o077 == 0


def test_a_run_id_stays_text(local_site):
    from airflow_hpc_provider.jobs.layout import run_folder

    folders = {
        run_folder("/w", "d", "dag", run_id) for run_id in ("../a b", "../a_b", "-$(x)\n%j", "日本", "中国")
    }

    assert len(folders) == 5
    assert all(
        folder.count("/") == 3 and folder.replace("/", "").replace("-", "").replace("_", "").isalnum()
        for folder in folders
    )


@pytest.fixture
def bucket(monkeypatch, add_connection):
    """A bucket in gcp-storage-emulator, as a URL that names its connection."""
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", port := free_port(), in_memory=True, default_bucket="data")
    server.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    extra = {"is_anonymous": True, "project": "p"}
    yield f"gs://{add_connection('bucket', {'conn_type': 'google_cloud_platform', 'extra': extra})}@data"
    server.stop()


def test_object_storage_is_a_source_and_a_target(local_job, bucket):
    local_job(
        script="mkdir -p d/e; echo a > a.txt; echo b > d/e/b.txt",
        download_output_data=[f"*.txt > {bucket}/up", f"d > {bucket}/up/folder"],
    )

    done = local_job(
        script="cat a.txt folder/e/b.txt > both; find a.txt folder -type f > names",
        upload_input_data=[f"{bucket}/up/*.txt", f"{bucket}/up/folder"],
    )

    assert done.text("both") == "a\nb\n"
    assert done.text("names").split() == ["a.txt", "folder/e/b.txt"]


def test_an_empty_array_is_skipped(local_job):
    assert local_job(script="true", array=[]).run.task_state("job") == "skipped"


def test_a_failed_download_is_retried_without_running_the_job_again(local_job, tmp_path):
    blocker = tmp_path / "target"
    blocker.write_text("a file, where a folder is needed")

    done = local_job(
        script="echo ran >> $HPC_SHARED/runs; cp $HPC_SHARED/runs out",
        download_output_data=[f"out > {blocker}/out"],
        retries=1,
        on_retry_callback=lambda context: blocker.unlink(),
    )

    assert [error.state for error in done.run.errors("job")] == ["staging_failed"]
    assert done.succeeded and (blocker / "out").read_text() == "ran\n"


def test_the_cache_says_why_it_misses(local_job, tmp_path):
    source = tmp_path / "in"
    source.write_text("1")
    dag_id = new_dag().dag_id

    def run(**changes):
        from airflow.sdk import DAG

        arguments = {
            "script": "cp in out",
            "upload_input_data": [source],
            "outputs": {"o": "out"},
            "cache": True,
        }
        return local_job(dag=DAG(dag_id), **arguments | changes)

    first = run()
    source.touch()
    assert run(memory="1G").trace["status"] == "CACHED"
    assert "changed since the last run: environment" in run(env={"A": "1"}).log
    source.write_text("2")
    assert "inputs" in run().log.partition("Cache miss")[2].partition("\n")[0]
    source.write_text("1")
    os.remove(first.xcom("o"))
    assert f"the earlier output {first.job['workdir']} has changed" in run().log


def test_a_functions_result_is_never_unpickled_unless_asked(local_site, run_dag):
    from airflow.sdk import task

    def letters():
        return {"a"}

    def p_value():
        return {"p": float("nan")}

    def fit() -> dict:
        import dataclasses

        @dataclasses.dataclass
        class Fit:
            trace: "float"

        return dataclasses.asdict(Fit(0.1))

    def leave():
        raise SystemExit(99)

    with dag_on(local_site) as dag:
        task.hpc(letters, task_id="job")()
        task.hpc(letters, task_id="trusted", serializer="pickle")()
        task.hpc(leave, skip_on_exit_code=99)()
        task.hpc(p_value)()
        task.hpc(leave, task_id="unprepared", skip_on_exit_code=1, pre_exec="false")()
        task.hpc(fit)()

    run = run_dag(dag)

    assert "returned a set, which JSON cannot hold" in str(run.error("job"))
    assert "the key 'trace', which would replace" in str(run.error("fit"))
    assert run.task_state("unprepared") == "failed"
    assert "returned NaN, which XCom cannot hold" in str(run.error("p_value"))
    assert (run.task_state("trusted"), run.task_state("leave")) == ("success", "skipped")


def test_a_program_may_be_named_from_the_home_folder(local_site, run_dag):
    from airflow.sdk import task

    from airflow_hpc_provider.operators.hpc import HpcOperator

    def answer():
        return 42

    Path("~/own-python").expanduser().symlink_to("/usr/bin/python3")
    with dag_on(local_site) as dag:
        (
            HpcOperator(task_id="command", command=["~/own-python", "-V"])
            >> task.hpc(answer, python="~/own-python")()
        )

    assert run_dag(dag).xcom("answer") == 42


def test_a_function_in_an_array_returns_a_list(local_site, run_dag):
    from airflow.sdk import task

    with dag_on(local_site) as dag:

        @task.hpc(array=[2, 3], array_pack=2)
        def job(power) -> dict:
            import os

            return {"n": int(os.environ["HPC_ITEM"]) ** power}

        job(2)

    assert Job(local_site, run_dag(dag)).xcom() == [{"n": 4}, {"n": 9}]


def test_a_function_that_borrows_from_the_dag_file_is_refused(local_site, run_dag):
    from airflow.sdk import task

    factor = 2
    with dag_on(local_site) as dag:

        @task.hpc
        def job():
            return factor

        job()

    error = run_dag(dag).error("job")

    assert isinstance(error, InvalidArgument) and "uses factor" in str(error)


def test_a_workdir_that_is_a_link_stays_one(local_job, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    (tmp_path / "up").write_text("up")

    done = local_job(
        script="cp up out", workdir=tmp_path / "link", upload_input_data=[tmp_path / "up"], scratch=True
    )

    assert done.succeeded and (tmp_path / "link").is_symlink()
    assert sorted(os.listdir(tmp_path / "real")) == ["out", "up"]


def test_many_files_are_staged_together(local_job, tmp_path):
    names = sorted(["-n", "a & b", *map(str, range(600))])
    (tmp_path / "in").mkdir()
    for name in names:
        (tmp_path / "in" / name).write_text(name)

    done = local_job(
        script="mkdir out; cp -- linked/* out; diff -r linked copied",
        link_input_data=[f"{tmp_path}/in/* > linked"],
        copy_input_data=[f"{tmp_path}/in/* > copied"],
        move_output_data=[f"out/* > {tmp_path}/out"],
    )

    assert done.succeeded and os.listdir(f"{done.job['workdir']}/out") == []
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {n: n for n in names}


def test_staging_never_destroys_the_only_copy(local_job, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "alias").symlink_to(tmp_path / "real")
    (tmp_path / "real/data").write_text("only copy")
    there = {"script": "true", "workdir": tmp_path / "real"}

    moved_onto_itself = local_job(**there, move_input_data=[f"{tmp_path}/alias/data"])
    linked_over = local_job(**there, link_input_data=["/etc/passwd > data"])

    assert "one file under two names" in str(moved_onto_itself.error)
    assert "File exists" in str(linked_over.error)
    assert (tmp_path / "real/data").read_text() == "only copy"


def test_a_script_file_saved_on_windows_runs(local_job, tmp_path):
    (tmp_path / "job.sh").write_bytes(b"#!/bin/sh\r\n# Gr\xf6\xdfe\r\necho '{{ as is }}' > out\r\n")

    assert local_job(script_file=tmp_path / "job.sh").text("out") == "{{ as is }}\n"


def test_metrics_assets_and_callbacks(local_job, monkeypatch):
    from airflow.models.asset import AssetEvent
    from airflow.sdk import Asset
    from airflow.utils.session import create_session
    from sqlalchemy import select

    from airflow_hpc_provider.operators import execution

    emitted, called = [], []
    for kind in ("timing", "incr"):
        monkeypatch.setattr(execution.stats, kind, lambda name, *_, **__: emitted.append(name))

    done = local_job(script="true", outlets=[Asset("made_by_a_job")], on_success_callback=called.append)
    local_job(script="sleep 100", time_limit="1s")

    with create_session() as session:
        sources = session.scalars(select(AssetEvent.source_dag_id)).all()
    assert done.run.dag_id in sources and len(called) == 1
    timings = ["hpc.job.queue_time", "hpc.job.run_time"]
    assert [name for name in emitted if name.startswith("hpc.")] == [
        *timings * 2,
        "hpc.job.failures.time_limit",
    ]
