"""The run tab and the commands, in a real Airflow. A few real jobs are copied to make large runs."""

import io
import os
import random
import shutil
import uuid
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright
from sqlalchemy import MetaData, create_engine, select, text

from airflow_hpc_provider.jobs.backend import FileStream
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.lifecycle.places import Task
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from benchmarks.rig import timed
from tests.faults.driver import launcher_for
from tests.labs.base import end

_ARGUMENTS = "task_id='align', hpc_conn_id='ours', cpus=2, memory='1G', time_limit='1h'"
_TASKS = {
    "array": f"SlurmOperator({_ARGUMENTS}, script='sleep 0.1', array=2)",
    "mapped": f"SlurmOperator.partial({_ARGUMENTS}).expand(script=['sleep 0.1'])",
}
# A timer set in an animation frame fires once that frame has been painted.
_STOPWATCH = """
window.painted = new Promise((resolve) =>
  new MutationObserver(() => requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))
    .observe(document, { subtree: true, attributeFilter: ["data-plotted"] }));
"""
_MILESTONES = """
Promise.all([
  performance.getEntries().findLast(({ name }) => name.includes("/run?")).responseEnd,
  painted,
])
"""


def tab(rig):
    with _finished_runs(rig) as (lab, runs), sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[loopback_only])
        for count in (rig.scaled(1000), 10 * rig.scaled(1000)):
            _enlarge(lab, runs, count)
            for kind, run in runs.items():
                first, later = zip(*(_two_visits(browser, run, count) for _ in range(5)), strict=True)
                for name, visits in (("first visit", first), ("later visit", later)):
                    sent, plots = (median(times) / 1000 for times in zip(*visits, strict=True))
                    print(
                        f"  {count:,} records, {kind}, {name}: {plots:.2f} s "
                        f"(the jobs had arrived after {sent:.2f} s)",
                        flush=True,
                    )


def _two_visits(browser, run, count):
    """A new context has an empty cache."""
    with browser.new_context(viewport={"width": 1300, "height": 1000}) as context:
        context.add_cookies([{"name": "_token", "value": run.lab.token, "url": run.lab.url}])
        context.add_init_script(_STOPWATCH)
        context.set_default_timeout(120_000)
        page, visits = context.new_page(), []
        for _ in range(2):
            page.goto("about:blank")
            page.goto(f"{run.lab.url}/hpc/dags/{run.dag_id}/run?run_id={run.run_id}")
            page.wait_for_selector("body[data-plotted]")
            visits.append(page.evaluate(_MILESTONES))
            assert page.inner_text("#job-count strong") == f"{count:,}"
    return visits


def commands(rig):
    with _finished_runs(rig) as (lab, runs), rig.access.open() as backend:

        def measure(what, *words, lines=0):
            printed, before = [], sum(os.times()[2:4])
            seconds = timed(lambda: printed.append(lab.cli("hpc", *words)))
            assert printed[0].count("\n") >= lines, printed
            print(f"  {what}: {seconds:.2f} s ({sum(os.times()[2:4]) - before:.2f} s of CPU)", flush=True)

        mapped = runs["mapped"]
        ids, ended, live = (mapped.dag_id, mapped.run_id), _manifest(runs["array"]), _manifest(mapped, 0)
        measure("trace of one job, which is mostly Airflow's start", "trace", *ids, lines=1)
        for times in (1, 10):
            records, jobs, folders = (times * rig.scaled(usual) for usual in (1000, 50, 500))
            _enlarge(lab, runs, records)
            measure(f"trace of {records:,} mapped tasks", "trace", *ids, lines=records)
            measure(f"report of {records:,} mapped tasks", "report", *ids, "-o", "report.html")

            backend.put(_folder_copies(ended, folders), fresh=f"{backend.work_dir}/copies")
            _park_jobs(backend, live, range(len(rig.slurm.live_jobs()), jobs))
            measure(f"jobs, {jobs:,} live beside {folders:,} ended", "jobs", "ours", lines=jobs)
            clean = ("clean", "ours", "--older-than", "1s", "--dag-id", "copies")
            measure(f"clean, listing {folders:,} folders", *clean, lines=folders)
            measure(f"clean, deleting {folders:,} folders", *clean, "--yes", lines=folders)
            assert not list(Path(backend.work_dir).glob("copies/*"))


@contextmanager
def _finished_runs(rig):
    """A run of each kind, in an Airflow of which only the API server and the database are left."""
    with rig.airflow(2) as lab:
        runs = {kind: lab.start_dag(task) for kind, task in _TASKS.items()}
        assert [run.wait() for run in runs.values()] == ["success"] * len(runs)
        end([lab.components["scheduler"], lab.components["dag-processor"], *lab.triggerers])
        yield lab, runs


def _enlarge(lab, runs, count):
    """Copy the first record of each run until it has ``count``."""
    engine, schema, chance = create_engine(lab.database_url), MetaData(), random.Random(count)
    schema.reflect(engine, only=["task_instance", "xcom_v2"])
    instances, xcoms = schema.tables["task_instance"], schema.tables["xcom_v2"]
    with engine.begin() as database:
        for kind, run in runs.items():
            query = select(instances).filter_by(dag_id=run.dag_id).order_by("region_index")
            first, *others = database.execute(query).mappings()
            own = xcoms.c.task_instance_id == first["id"]
            rows = {row["key"]: row for row in database.execute(select(xcoms).where(own)).mappings()}
            trace = rows["trace"]["value"]
            if kind == "array":
                element = rows["traces"]["value"][0]
                traces = [element | _figures(trace, index, chance) for index in range(count)]
                database.execute(xcoms.update().where(own, xcoms.c.key == "traces").values(value=traces))
                continue
            copies, values = [], []
            for index in range(1 + len(others), count):
                copies.append({**first, "id": (owner := uuid.uuid4()), "region_index": index})
                for key, row in rows.items():
                    value = trace | _figures(trace, index, chance) if key == "trace" else row["value"]
                    values.append({**row, "id": uuid.uuid4(), "task_instance_id": owner, "value": value})
            database.execute(instances.insert(), copies)
            database.execute(xcoms.insert(), values)
        database.execute(text("analyze"))
    engine.dispose()


def _figures(trace, index, chance):
    """No two jobs measure the same, so nothing is gained by formatting a value once."""
    submit = trace["submit"] + 300 * index
    waited, ran = chance.randrange(600_000), chance.randrange(200_000, 900_000)
    return {
        **{name: chance.randrange(2**27, 2**30) for name in ("peak_rss", "peak_vmem", "rchar", "wchar")},
        **{name: str(50_000 + index) for name in ("task_id", "native_id")},
        "name": f"align ({index})",
        "%cpu": chance.randrange(800, 2000) / 10,
        "submit": submit,
        "start": submit + waited,
        "complete": submit + waited + ran,
        "duration": waited + ran,
        "realtime": ran,
    }


def _manifest(run, map_index=-1):
    folder = JobFolder(run.xcom("align", "job", map_index)["workdir"])
    return Manifest.from_json(Path(folder.manifest).read_text())


def _folder_copies(manifest, count):
    """The files of ``count`` job folders like this one, in runs of ten tasks."""
    original = Path(manifest.path)
    files = {path.relative_to(original): path.read_bytes() for path in original.rglob("*") if path.is_file()}
    for number in range(count):
        copy = f"{original.parents[3]}/copies/run{number // 10}/task{number % 10}/{original.name}"
        moved = replace(manifest, path=copy, directory=copy, dag_id="copies").to_json().encode()
        for name, original_data in files.items():
            data = moved if name.name == "job.json" else original_data
            yield FileStream(f"{copy}/{name}", len(data), 0o600, lambda data=data: io.BytesIO(data))


def _park_jobs(backend, manifest, indices):
    """Jobs of the mapped run that stay pending."""
    for index in indices:
        owner = (manifest.deployment, manifest.dag_id, manifest.run_id, manifest.task_id)
        task = Task(*owner, uuid.uuid4().hex, map_index=index, instance=f"parked{index}")
        launcher = launcher_for(backend, task, 1, {"script": "true", "job_queue": "parked"}, TaskLog(SILENT))
        launcher.submit(launcher.prepare(None))
