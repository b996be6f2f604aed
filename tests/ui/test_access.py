"""Airflow's simple auth manager has no rules for single DAGs, so a stand-in supplies them here."""

from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient


@pytest.mark.parametrize("route", ["run", "trace", "task"])
@pytest.mark.parametrize(
    ("dag_id", "entities", "status"),
    [
        ("mine", {"TASK_INSTANCE", "XCOM"}, 404),
        ("theirs", {"TASK_INSTANCE", "XCOM"}, 403),
        ("mine", {"TASK_INSTANCE"}, 403),
        ("mine", {"XCOM"}, 403),
    ],
)
def test_a_user_needs_the_tasks_and_xcoms_of_that_dag(run_dag, monkeypatch, route, dag_id, entities, status):
    from airflow.api_fastapi.core_api import security

    from airflow_hpc_provider.ui.app import app

    def is_authorized_dag(access_entity, details, **_):
        return details.id == "mine" and access_entity.name in entities

    monkeypatch.setattr(
        security, "get_auth_manager", lambda: SimpleNamespace(is_authorized_dag=is_authorized_dag)
    )
    monkeypatch.setitem(app.dependency_overrides, security.get_user, lambda: "user")
    response = TestClient(app).get(f"/dags/{dag_id}/{route}", params={"run_id": "none", "task_id": "a"})
    assert response.status_code == status
