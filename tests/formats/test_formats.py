"""What an earlier release stored finishes under this one, with the same XCom values."""

import asyncio
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.jobs.layout import FORMAT_VERSION
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.orphans import cancel_uncollected
from airflow_hpc_provider.trace import TraceRecord
from tests.jobs import run_job

pytestmark = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@pytest.fixture
def restore(version, tmp_path, add_connection):
    """Lay out a recorded job on this machine, under the connection that it was submitted with."""

    def lay_out(name):
        text = Path(__file__).with_name(f"format-{version}.json").read_text()
        stored = json.loads(text.replace("@WORK_DIR@", str(tmp_path)))[name]
        for path, content in stored["files"].items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(content)
        extra = {"scheduler": "slurm", "work_dir": str(tmp_path)}
        add_connection(stored["event"]["hpc_conn_id"], {"conn_type": "hpc", "extra": extra})
        return stored

    return lay_out


def finish(run_dag, local_site, stored, start):
    from airflow_hpc_provider.operators.slurm import SlurmOperator

    class Upgraded(SlurmOperator):
        def execute(self, context):
            # As the earlier release did at submission.
            context["ti"].xcom_push("staging", {**stored["xcom"]["staging"], "outputs": []})
            return start(self, context, super().execute)

    job = run_job(run_dag, local_site, Upgraded, hpc_conn_id=stored["event"]["hpc_conn_id"], script="exit 9")
    for key, then in stored["xcom"].items():
        now = job.xcom(key)
        assert ({name: now[name] for name in then} if isinstance(then, dict) else now) == then, key
    return job


@pytest.mark.parametrize(
    ("name", "had_ended"), [("success", False), ("success", True), ("failed_array", True)]
)
def test_a_deferred_trigger_finishes(restore, run_dag, local_site, name, had_ended):
    stored = restore(name)
    if not had_ended:
        Path(stored["state"]["folder"], ".hpc/outcome.json").unlink()
    path, arguments = stored["trigger"]

    def defer(operator, context, _):
        operator.defer(trigger=resolve_name(path)(**arguments), method_name="execute_complete")

    assert finish(run_dag, local_site, stored, defer).succeeded == (name == "success")


@pytest.mark.parametrize("name", ["success", "failed_array"])
def test_an_event_is_resumed_from(restore, run_dag, local_site, name):
    stored = restore(name)

    job = finish(
        run_dag, local_site, stored, lambda task, context, _: task.execute_complete(context, stored["event"])
    )

    assert job.succeeded == (name == "success")
    assert TraceRecord(stored["xcom"]["trace"]).to_dict() == stored["xcom"]["trace"]


def test_a_retry_adopts_the_job(restore, run_dag, local_site):
    stored = restore("success")

    def retry(_, context, execute):
        context["task_state_store"].set("hpc_job", stored["state"])
        return execute(context)

    assert "Adopting" in finish(run_dag, local_site, stored, retry).log


def test_an_uncollected_job_is_cancelled(restore, slurm_lab, monkeypatch):
    stored = restore("success")
    monkeypatch.setenv("SLURM_CONF", slurm_lab.env["SLURM_CONF"])

    asyncio.run(cancel_uncollected(json.dumps(stored["uncollected"])))

    assert Path(stored["state"]["folder"], ".hpc/cancelled").exists()


def test_a_later_format_is_refused_by_name(restore):
    manifest = json.loads(restore("success")["event"]["manifest"])

    with pytest.raises(HpcError, match="Upgrade airflow-hpc-provider"):
        Manifest.from_json(json.dumps({**manifest, "format": FORMAT_VERSION + 1}))
