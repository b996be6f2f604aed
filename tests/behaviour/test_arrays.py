"""One task, many elements."""

import pytest

from tests.jobs import Job, dag_on

ITEMS = ["plain", "two words", "it's $(touch pwned)", "-n", "ünï"]


@pytest.mark.parametrize("pack", [None, 2])
def test_each_element_has_its_own_folder_files_and_record(site, run_dag, tmp_path, pack):
    from airflow.sdk import task

    from airflow_hpc_provider.operators.hpc import HpcOperator

    (tmp_path / "common").write_text("common\n")
    for item in ITEMS:
        (tmp_path / f"{item}.in").write_text(f"for {item}\n")
    with dag_on(site) as dag:
        HpcOperator(
            task_id="job",
            array=task(lambda: ITEMS, task_id="items")(),
            array_pack=pack,
            script='{ printf "%s\\n" "$HPC_INDEX" "$HPC_ITEM" "$1"; cat common own; } > out',
            arguments=["$HPC_ITEM"],
            upload_input_data=[f"{tmp_path}/common", f"{tmp_path}/$HPC_ITEM.in > own"],
            download_output_data=[f"out > {tmp_path}/down/$HPC_INDEX.txt"],
            outputs={"out": "out"},
        )

    done = Job(site, run_dag(dag))

    assert done.succeeded
    for index, item in enumerate(ITEMS):
        assert (
            tmp_path / f"down/{index}.txt"
        ).read_text() == f"{index}\n{item}\n{item}\ncommon\nfor {item}\n"
    assert done.xcom("out") == [f"{done.job['workdir']}/{index}/out" for index in range(5)]
    records = [{**done.trace, **own} for own in done.xcom("traces")]
    assert [record["name"] for record in records] == [f"job ({index})" for index in range(5)]
    assert len({record["native_id"] for record in records}) == (3 if pack else 5)
    assert all(record["status"] == "COMPLETED" and record["realtime"] is not None for record in records)
    assert "script" not in done.xcom("traces")[0]
    assert done.log.count("Submitted") == 1 and "5 of 5 done" in done.log


def test_a_retry_runs_only_the_elements_that_failed(job):
    done = job(
        array=6,
        array_pack=2,
        array_limit=2,
        script="echo 1 > out\n"
        '[[ $HPC_INDEX != [14] || $TRY_SECRET != try-1 ]] || { echo "bad $HPC_INDEX" >&2; exit 7; }',
        # A retry runs everything if the work has changed, and a secret's value is no part of the work.
        env={"TRY_SECRET": "try-{{ ti.try_number }}"},
        outputs={"out": "out"},
        retries=1,
    )

    assert done.succeeded
    first_error = str(done.run.errors("job")[0])
    assert "2 of 6 elements failed" in first_error and "exit code 7" in first_error
    assert "bad 1" in done.log and "bad 4" in done.log
    assert [record["attempt"] for record in done.xcom("traces")] == [1, 2, 1, 1, 2, 1]
    assert [done.site.read(path) for path in done.xcom("out")] == [b"1\n"] * 6
    assert [(record["name"], record["exit"]) for record in done.xcom("earlier_traces")] == [
        ("job (1)", 7),
        ("job (4)", 7),
    ]
