import re

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator
from tests.cli.tasks import move_xcoms
from tests.samples import sample_path


def test_trace_and_report_hold_every_try(hpc, run_dag, local_site, tmp_path):
    with DAG("traced") as dag:
        script = f"test -e {tmp_path}/seen || {{ touch {tmp_path}/seen; exit 3; }}"
        HpcOperator(task_id="flaky", hpc_conn_id=local_site.conn_id, script=script, retries=1, retry_delay=0)
    run = run_dag(dag)

    assert hpc("trace", "traced", run.run_id, "--fields", "name,attempt,status,exit").out.splitlines() == [
        "name\tattempt\tstatus\texit",
        "flaky\t1\tFAILED\t3",
        "flaky\t2\tCOMPLETED\t0",
    ]
    raw = hpc("trace", "traced", run.run_id, "--fields", "submit", "--raw").out
    assert raw.split()[-1] == str(run.xcom("flaky", "trace")["submit"])
    assert "'nam' is not a trace field" in hpc("trace", "traced", run.run_id, "--fields", "nam").err

    assert "Jobs in it: 2" in hpc("report", "traced", run.run_id, "--output", tmp_path / "run.html").err
    assert "1 failed" in (tmp_path / "run.html").read_text()


def test_values_in_object_storage_are_fetched(hpc, run_dag, local_site, tmp_path, monkeypatch):
    from airflow.providers.common.io.xcom import backend
    from airflow.sdk import ObjectStoragePath

    with DAG("stored") as dag:
        HpcOperator(task_id="a", hpc_conn_id=local_site.conn_id, script="true", array=2)
    run = run_dag(dag)
    words = ("trace", "stored", run.run_id, "--fields", "all")
    expected = hpc(*words).out
    assert len(expected.splitlines()) == 3

    storage = f"file://{tmp_path}/xcom"
    monkeypatch.setattr(backend, "_get_base_path", lambda: ObjectStoragePath(storage))
    monkeypatch.setattr(backend, "_get_threshold", lambda: 0)
    monkeypatch.setattr(backend, "_get_compression", lambda: "gzip")
    move_xcoms(run, lambda key, value: backend.XComObjectStorageBackend.serialize_value(value, key=key))

    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", f"{storage}-other")
    assert "custom XCom backend" in hpc(*words).err
    monkeypatch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", f"{storage}/")
    printed = hpc(*words)
    assert (printed.out, "custom XCom backend" in printed.err) == (expected, False)

    for file in tmp_path.rglob("*.gz"):
        file.write_text("damaged")
    assert "Could not fetch the XCom value" in hpc(*words).err
    for elsewhere in ("/xcom/missing/", "/xcom/../xcom/"):
        move_xcoms(run, lambda key, value, to=elsewhere: re.sub("/xcom/(missing/)?", to, value))
        printed = hpc(*words)
        assert (printed.status, "custom XCom backend" in printed.err) == (0, True)


def test_airflows_log_stays_out_of_the_results(hpc):
    printed = hpc("jobs", "hpc_default", "--output", "json")
    assert "the job runs on this machine" in printed.err
    assert isinstance(printed.rows, list)


def test_a_report_of_a_nextflow_trace(hpc, tmp_path):
    trace = sample_path("traces/default-hours.trace.txt")
    assert hpc("report", trace, "--output", tmp_path / "run.html").status == 0
    assert 'cpus=1, memory="9G", time_limit="10h"' in (tmp_path / "run.html").read_text().replace(
        "&#34;", '"'
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trace", "none", "none"], "has no run none"),
        (["report", "my_dag", "-o", "out.html"], "give the run's id"),
        (["report", "trace.txt", "-o", "trace.txt"], "would overwrite the trace file"),
        (["report", "trace.txt", "-o", "none/out.html"], "No such file or directory"),
        (["jobs", "none"], "'none' is not defined"),
        (["cancel", "none"], "either the ids"),
        (["clean", "none", "--older-than", "30"], "not a time above zero with a unit"),
    ],
)
def test_bad_input_ends_with_a_message(hpc, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.txt").write_text("name\tstatus\n")
    printed = hpc(*words)
    assert (printed.status, printed.out) == (1, "")
    assert message in printed.err
    assert (tmp_path / "trace.txt").read_text() == "name\tstatus\n"
