import json
import sys

import pytest

from airflow_hpc_provider import __version__
from tests.labs.base import run_command

EXTRAS = {
    *("scheduler", "work_dir", "setup", "defaults", "poll_interval", "memory_unit", "memory_scope"),
    *("transport", "proxy_jump", "key_file", "private_key", "private_key_passphrase"),
    *("host_key", "no_host_key_check", "file_delay"),
}


@pytest.fixture(scope="module")
def form():
    """The description from which the web UI draws the connection form."""
    from airflow.api_fastapi.core_api.services.ui.connections import HookMetaService

    (form,) = (one for one in HookMetaService.hook_meta_data() if one.connection_type == "hpc")
    return form


def test_airflow_lists_the_provider():
    output = run_command(sys.executable, "-m", "airflow", "providers", "list", "--output=json")
    versions = {row["package_name"]: row["version"] for row in json.loads(output.splitlines()[-1])}
    assert versions["airflow-hpc-provider"] == __version__


def test_the_connection_type_gives_its_hook():
    from airflow.sdk import Connection

    from airflow_hpc_provider.hooks.hpc import HpcHook

    hook = Connection(conn_id="cluster", conn_type="hpc").get_hook()
    assert isinstance(hook, HpcHook)
    assert hook.hpc_conn_id == "cluster"


def test_the_form_has_a_field_for_every_extra(form):
    assert form.extra_fields.keys() >= EXTRAS
    assert form.standard_fields.host.title == "Login node"


def test_the_form_hides_secrets(form):
    hidden = {
        name for name, field in form.extra_fields.items() if field["schema"].get("format") == "password"
    }
    assert hidden == {"private_key", "private_key_passphrase"}


@pytest.mark.parametrize("blank", [None, ""])
def test_fields_left_empty_mean_their_defaults(form, blank, run_dag, add_connection):
    from airflow.sdk import DAG

    from airflow_hpc_provider.operators.hpc import HpcOperator

    extra = {**dict.fromkeys(form.extra_fields, blank), "scheduler": "local"}
    add_connection("form", {"conn_type": "hpc", "host": "", "login": "", "password": "", "extra": extra})
    with DAG("empty_form") as dag:
        HpcOperator(task_id="job", hpc_conn_id="form", script="true")
    run = run_dag(dag)
    assert run.state == "success", run
    assert "/airflow-hpc/empty_form/" in run.xcom("job", "job")["workdir"]
