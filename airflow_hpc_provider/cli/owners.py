"""What Airflow's database says about the tasks and runs that jobs belong to."""

from __future__ import annotations

from typing import NamedTuple

from airflow.models.variable import Variable

from airflow_hpc_provider.cli.connection import WITHOUT_A_TASK
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.operators.surroundings import DEPLOYMENT_VARIABLE, deployment_named
from airflow_hpc_provider.ui.store import read_run
from airflow_hpc_provider.ui.tries import Try


class Owner(NamedTuple):
    task_state: str | None
    is_waiting: bool | None
    """None for a job that no task of this Airflow submitted."""


class Owners:
    def __init__(self) -> None:
        name = Variable.get(DEPLOYMENT_VARIABLE, default_var=None)
        self._deployment = name and deployment_named(name)
        self._runs: dict[tuple[str, str], dict[tuple[str, int], list[Try]]] = {}

    @property
    def deployments(self) -> list[str]:
        """Those that count as this Airflow's."""
        return [name for name in (self._deployment, WITHOUT_A_TASK) if name]

    def is_foreign(self, manifest: Manifest) -> bool:
        return manifest.deployment not in self.deployments

    def of(self, manifest: Manifest) -> Owner:
        if manifest.deployment != self._deployment:
            return Owner("another Airflow" if self.is_foreign(manifest) else None, None)
        tries = self._current_tries(manifest.dag_id, manifest.run_id).get(
            (manifest.task_id, manifest.map_index)
        )
        if not tries:
            return Owner("deleted", False)
        for one in tries:
            job = one.mapping("job")
            is_same = (job.get("name"), job.get("workdir")) == (manifest.name, manifest.directory)
            # A try that has no job yet is about to report this one, or to adopt it.
            if not one.is_finished and (is_same or not one.has_job):
                return Owner(one.state, True)
        return Owner(tries[-1].state, False)

    def _current_tries(self, dag_id: str, run_id: str) -> dict[tuple[str, int], list[Try]]:
        if (dag_id, run_id) not in self._runs:
            by_instance = self._runs[dag_id, run_id] = {}
            run = read_run(dag_id, run_id, keys=["job"])
            for one in run.tries if run else ():
                if one.is_current:
                    by_instance.setdefault((one.task_id, one.map_index), []).append(one)
        return self._runs[dag_id, run_id]
