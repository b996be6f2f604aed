"""The XCom values ``job`` and ``job_details``, and keeping them current while a task is deferred."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from airflow.sdk.execution_time.xcom import XCom

if TYPE_CHECKING:
    from airflow_hpc_provider.jobs.backend import Backend
    from airflow_hpc_provider.jobs.manifest import Manifest
    from airflow_hpc_provider.lifecycle.report import Status
    from airflow_hpc_provider.lifecycle.watcher import Watcher

# A state that lasts less than this is not worth a request to Airflow's API.
_SETTLE_SECONDS = 0.3

log = logging.getLogger(__name__)


def job_values(backend: Backend, conn_id: str | None, manifest: Manifest, status: Status) -> dict[str, Any]:
    group = manifest.groups[0]
    return {
        "job": {
            "backend": manifest.backend,
            "job_id": status.job_id,
            "name": manifest.name,
            "workdir": manifest.directory,
            "state": str(status.state),
            "reason": status.reason,
            "exit_code": status.exit_code,
        },
        "job_details": {
            "conn_id": conn_id,
            **{
                name: getattr(status, name)
                for name in ("submit", "start", "complete", "node", "queue", "message")
            },
            "cpus": group.cpus,
            "ranks": group.ranks,
            "memory": group.memory,
            "time": group.time_limit and group.time_limit * 1000,
            "url": backend.job_url(manifest.ref(status.job_id, None)) if status.job_id else None,
            "progress": status.progress(manifest.elements) if manifest.is_array else None,
        },
    }


class LiveXCom:
    """Writes in the background, so that a slow API never holds up the news of a job's end."""

    def __init__(
        self, task: Mapping[str, Any], manifest: Manifest, conn_id: str | None, watcher: Watcher
    ) -> None:
        self._task = {name: task[name] for name in ("dag_id", "run_id", "task_id", "map_index")}
        self._manifest, self._conn_id, self._watcher = manifest, conn_id, watcher
        self._status: Status | None = None
        self._writer: asyncio.Task[None] | None = None

    def update(self, status: Status) -> None:
        self._status = status
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._status:
            await asyncio.sleep(_SETTLE_SECONDS)
            status, self._status = self._status, None
            values = job_values(self._watcher.session.backend, self._conn_id, self._manifest, status)
            try:
                for key, value in values.items():
                    await asyncio.to_thread(XCom.set, key, value, **self._task)
            except Exception:
                log.debug("Could not update XCom; the worker writes the final state", exc_info=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writer:
            self._writer.cancel()
