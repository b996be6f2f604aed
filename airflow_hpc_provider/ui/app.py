"""The routes behind the tabs. Airflow leaves a plugin's routes open, so those with data are guarded here."""

from __future__ import annotations

import gc
import gzip
import mimetypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated
from urllib.parse import quote, urlencode
from uuid import UUID

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query
from fastapi.responses import FileResponse, HTMLResponse, Response

from airflow_hpc_provider.jobs.layout import plain_name
from airflow_hpc_provider.trace.fields import TraceError
from airflow_hpc_provider.trace.report import Served, render_run
from airflow_hpc_provider.trace.report.rendering import static_files
from airflow_hpc_provider.trace.writing import format_table
from airflow_hpc_provider.ui.store import RUN_KEYS, TASK_KEYS, Run, count_instances, read_run
from airflow_hpc_provider.ui.task_page import render_task
from airflow_hpc_provider.ui.tries import Try, every_job

_STATIC_URL = "../../static"
_MANY_TASKS = 1000
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

app = FastAPI(openapi_url=None)
guarded = APIRouter(
    prefix="/dags/{dag_id}",
    dependencies=[
        Depends(requires_access_dag("GET", entity))
        for entity in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)
    ],
)


@app.get("/static/{version}/{name}")
def static(name: str, accept_encoding: Annotated[str, Header()] = "") -> Response:
    if name not in static_files():
        raise HTTPException(404, "No such file")
    headers = {"Cache-Control": "private, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" not in accept_encoding:
        return FileResponse(static_files()[name], headers=headers)
    media_type, _ = mimetypes.guess_type(name)
    return Response(_compressed(name), media_type=media_type, headers={**headers, "Content-Encoding": "gzip"})


@cache
def _compressed(name: str) -> bytes:
    """Airflow would compress plotly's 4.7 MB again for each browser, in its event loop."""
    return gzip.compress(static_files()[name].read_bytes(), compresslevel=5)


@guarded.get("/run")
def run_page(dag_id: str, run_id: str, with_jobs: bool | None = None) -> HTMLResponse:
    """
    The page of many tasks comes empty at first, so that the browser loads plotly while they are being read.
    """
    query = urlencode({"run_id": run_id})
    served = Served(_STATIC_URL, f"trace?{query}")
    if with_jobs is None:
        with_jobs = count_instances(dag_id, run_id) < _MANY_TASKS
    if with_jobs:
        return HTMLResponse(_run_with_jobs(dag_id, run_id, query, served), headers=_PRIVATE)
    served = served._replace(is_live=True, filled_url=f"run?{query}&with_jobs=1")
    return HTMLResponse(render_run([], dag_id, run_id, served), headers=_PRIVATE)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large run makes enough objects to have the server's whole heap searched twice, for no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _run_with_jobs(dag_id: str, run_id: str, query: str, served: Served) -> bytes:
    run = _read(dag_id, run_id)
    jobs = []
    for owner, job in every_job(run.tries, _now()):
        job.link = _try_url(query, owner, back=True)
        jobs.append(job)
    return render_run(jobs, dag_id, run_id, served._replace(is_live=run.is_live), run.notes)


@guarded.get("/trace")
def trace_table(dag_id: str, run_id: str, fields: str | None = None, raw: bool = False) -> Response:
    try:
        table = format_table(
            [job.trace for _, job in every_job(_read(dag_id, run_id).tries, _now())], fields, raw
        )
    except TraceError as error:
        raise HTTPException(400, str(error)) from None
    disposition = f'attachment; filename="{plain_name(dag_id)}.{plain_name(run_id)}.trace.txt"'
    return Response(
        table,
        media_type="text/tab-separated-values",
        headers={**_PRIVATE, "Content-Disposition": disposition},
    )


@guarded.get("/task")
def task_page(
    dag_id: str,
    run_id: str,
    task_id: str,
    # Airflow leaves the placeholder as it is for a task that is not mapped.
    map_index: Annotated[str, Query(pattern=r"^(-?[0-9]{1,9}|\{MAP_INDEX\})$")] = "-1",
    region_id: UUID | None = None,
    region_index: int | None = None,
    try_id: UUID | None = None,
    back: bool = False,
) -> HTMLResponse:
    run = _read(dag_id, run_id, task_id, -1 if map_index == "{MAP_INDEX}" else int(map_index))
    tries = [one for one in run.tries if one.region == (region_id, region_index) and not back] or run.tries
    if not tries:
        raise HTTPException(404, f"The run {run_id} has no such instance of the task {task_id}")
    query = urlencode({"run_id": run_id})
    page = render_task(
        tries,
        next((one for one in tries if one.id == try_id), None),
        now=_now(),
        served=Served(_STATIC_URL, is_live=run.is_live),
        link=lambda one: _try_url(query, one, back),
        back=f"run?{query}" if back else None,
        notes=run.notes,
    )
    return HTMLResponse(page, headers=_PRIVATE)


app.include_router(guarded)


def _read(dag_id: str, run_id: str, task_id: str | None = None, map_index: int = -1) -> Run:
    if run := read_run(dag_id, run_id, task_id, map_index, RUN_KEYS if task_id is None else TASK_KEYS):
        return run
    raise HTTPException(404, f"The DAG {dag_id} has no run {run_id}")


def _try_url(run_query: str, one: Try, back: bool) -> str:
    url = f"task?{run_query}&task_id={quote(one.task_id)}&map_index={one.map_index}&try_id={one.id.hex}"
    return f"{url}&back=1" if back else url


def _now() -> int:
    return int(time.time() * 1000)
