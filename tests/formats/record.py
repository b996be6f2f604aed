"""
Record what this release stores, for later releases to read:

    pytest tests/formats/record.py

It writes the example of the current format if there is none. An example is never edited.
"""

import json
from pathlib import Path

from airflow_hpc_provider.jobs.layout import FORMAT_VERSION
from tests.jobs import run_job

EXAMPLE = Path(__file__).with_name(f"format-{FORMAT_VERSION}.json")
# The wrapper and its settings are read only by one another, so a later release never opens them.
READ_LATER = ("job.json", "details.json", "outcome.json", "attempts/*", "journals/*", "logs/*")
JOBS = {
    "success": {"script": "echo hello; echo 1 > n", "outputs": {"n": "n"}, "memory": "100M"},
    "failed_array": {"script": "echo why >&2; exit $HPC_INDEX", "array": 3, "array_pack": 2},
}


def test_record(run_dag, slurm_site):
    from airflow.sdk.exceptions import TaskDeferred

    from airflow_hpc_provider.operators.slurm import SlurmOperator

    assert not EXAMPLE.exists()
    stored = {}

    class Recording(SlurmOperator):
        def execute(self, context):
            try:
                super().execute(context)
            except TaskDeferred as deferral:
                stored["trigger"] = deferral.trigger.serialize()
                stored["state"] = context["task_state_store"].get("hpc_job")
                stored["uncollected"] = context["task_state_store"].get("hpc_uncollected")
                raise

        def execute_complete(self, context, event):
            stored["event"] = event
            return super().execute_complete(context, event)

    examples = {}
    for name, arguments in JOBS.items():
        job = run_job(run_dag, slurm_site, Recording, **arguments)
        control = Path(job.job["workdir"], ".hpc")
        files = {
            str(path): path.read_text() for pattern in READ_LATER for path in sorted(control.glob(pattern))
        }
        keys = ("job", "job_details", "trace", "traces", "staging", "return_value")
        examples[name] = {**stored, "files": files, "xcom": {key: job.xcom(key) for key in keys}}
    EXAMPLE.write_text(json.dumps(examples, indent=1).replace(slurm_site.work_dir, "@WORK_DIR@") + "\n")
