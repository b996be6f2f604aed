"""Python functions as jobs. The interpreter there has neither Airflow nor this package."""

from tests.jobs import Job, dag_on

PYTHON = ["/usr/bin/python3", "-S"]


def test_functions_take_arguments_and_return_values(site, run_dag):
    from airflow.sdk import task

    with dag_on(site) as dag:
        decorator = getattr(
            task, {"local": "hpc", "google": "life_sciences", "volclava": "lsf"}.get(site.name, site.name)
        )

        @decorator(python=PYTHON)
        def square(number: int) -> int:
            return number * number

        @decorator(python=PYTHON, multiple_outputs=True, cpus=2, outputs={"file": "note.txt"})
        def job(squares, *, label, run_id=None, logical_date=None):
            import importlib.util
            import os
            import pathlib

            print("adding", label)
            pathlib.Path("note.txt").write_text(label)
            return {
                "total": sum(squares),
                "seen": [os.environ["HPC_CPUS"], run_id, logical_date.year > 2000],
                "has_airflow": bool(importlib.util.find_spec("airflow")),
            }

        job(square.expand(number=[2, 3]), label="it's {{ ti.task_id }}")

    done = Job(site, run_dag(dag))

    assert done.xcom() == {"total": 13, "seen": ["2", done.run.run_id, True], "has_airflow": False}
    assert done.xcom("total") == 13
    assert site.read(done.xcom("file")) == b"it's job"
    assert "[stdout] adding it's job" in done.log


def test_an_exception_comes_back_with_its_traceback(site, run_dag):
    from airflow.sdk import task

    with dag_on(site) as dag:

        @task.hpc(python=PYTHON)
        def job():
            return {}["missing"]

        job()

    message = str(Job(site, run_dag(dag)).error)

    assert f'File "test_functions.py", line {job.function.__code__.co_firstlineno + 2}, in job' in message
    assert 'return {}["missing"]' in message and "KeyError: 'missing'" in message
