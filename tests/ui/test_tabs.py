"""Both tabs in a full Airflow, showing real SLURM jobs."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import httpx
import pytest
from playwright.sync_api import expect

from airflow_hpc_provider.trace import read_trace
from tests.labs.airflow_run import Run
from tests.labs.base import wait_until
from tests.ui.conftest import PATIENCE_SECONDS

# The first test would otherwise pay for starting SLURM and Airflow, which have deadlines of their own.
pytestmark = pytest.mark.timeout(600, func_only=True)

DAG = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("tabs", default_args={"hpc_conn_id": "slurm_site", "retry_delay": 0}):
    SlurmOperator.partial(
        task_id="align",
        cpus=2,
        memory="1G",
        time_limit="1h",
        upload_input_data=[__file__ + " > reads.txt"],
        copy_output_data=["reads.txt > copy.txt"],
    ).expand(script=["true", "sleep 0.2"])
    SlurmOperator(task_id="call", array=3, retries=1, script='echo "<b>bad</b>" >&2; [ $HPC_INDEX != 1 ]')
    EmptyOperator(task_id="plain")
"""
LIVE_DAG = """
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

with DAG("live_tab"):
    SlurmOperator(task_id="held", hpc_conn_id="slurm_site", script="sleep 600", options=["--hold"])
"""


@pytest.fixture(scope="module")
def run(airflow_lab, slurm_site):
    airflow_lab.restore_triggerer()
    airflow_lab.add_connection(slurm_site.conn_id, slurm_site.connection)
    run = airflow_lab.trigger(airflow_lab.add_dag(DAG))
    run.wait(3 * PATIENCE_SECONDS)
    assert [run.task_state("align", index) for index in (0, 1)] == ["success"] * 2, run.log(
        "align", map_index=0
    )
    assert run.xcom("call", "job_details")["progress"]["failed"] == 1, run.log("call")
    return run


@pytest.fixture
def visit(page, airflow_lab):
    """Open a page of Airflow's own, and return the frame of the tab in it."""
    page.context.add_cookies([{"name": "_token", "value": airflow_lab.token, "url": airflow_lab.url}])

    def visit(run, path):
        page.goto(f"{airflow_lab.url}/dags/{run.dag_id}/runs/{run.run_id}{path}")
        return page.frame_locator("iframe")

    return visit


def get(run, route, token=None, **query):
    return httpx.get(
        f"{run.lab.url}/hpc/dags/{run.dag_id}/{route}",
        params={"run_id": run.run_id, **query},
        headers={"Authorization": f"Bearer {token}"} if token else {},
        trust_env=False,
        timeout=PATIENCE_SECONDS,
    )


def test_the_run_tab_shows_every_try_and_leads_to_each_job(run, page, visit, slurm_site):
    logins = slurm_site.lab.ssh.logins()
    page.add_init_script("localStorage.setItem('timezone', '\"UTC\"')")
    tab = visit(run, "/plugin/hpc-jobs")
    expect(page.get_by_role("link", name="HPC")).to_be_visible()
    expect(tab.locator("#job-count")).to_contain_text("4 completed 2 failed")
    expect(tab.locator("#timeline .ytick")).to_have_count(6)
    expect(tab.locator("#tasks tr", has_text="align")).to_contain_text('memory="256M", time_limit="5m"')
    # In Airflow's time zone, not the browser's.
    began = datetime.fromtimestamp(int(tab.locator("#elapsed time").get_attribute("data-ms")) // 1000, UTC)
    expect(tab.locator("#elapsed time")).to_have_text(f"{began:%Y-%m-%d %H:%M:%S}")

    page.emulate_media(color_scheme="dark")
    expect(tab.locator("html")).to_contain_class("dark")

    with page.expect_download() as download:
        tab.locator("#download").click()
    assert sorted((one.name, one.status) for one in read_trace(download.value.path())) == [
        *((f"align ({index})", "COMPLETED") for index in (0, 1)),
        *((f"call ({index})", "FAILED" if index == 1 else "COMPLETED") for index in (0, 1, 1, 2)),
    ]

    tab.get_by_role("link", name="call (1)").first.click()
    expect(tab.locator("[aria-current]")).to_have_text("Try 1")
    tab.get_by_role("link", name="All jobs").click()
    expect(tab.locator("#jobs tbody tr")).to_have_count(6)
    assert slurm_site.lab.ssh.logins() == logins


def test_the_extra_link_opens_the_tab_of_a_mapped_task(run, page, visit):
    job = run.xcom("align", "job", map_index=1)
    tab = visit(run, "/tasks/align/mapped/1/details")
    page.goto(page.get_by_role("link", name="HPC job").get_attribute("href"))
    expect(tab.locator(".headline")).to_contain_text("align (1) Completed")
    expect(tab.locator("#facts")).to_contain_text(f"Job id{job['job_id']}")
    expect(tab.locator("#facts")).to_contain_text(job["workdir"])
    expect(tab.locator(".meter small")).to_have_text(["of 2", "of 1 GB", "of 1h"])
    expect(tab.locator("#inputs")).to_contain_text("reads.txt")
    expect(tab.locator("#outputs")).to_contain_text("copy.txt")


def test_a_failed_array_shows_its_cause_and_elements(run, visit):
    tab = visit(run, "/tasks/call/plugin/hpc")
    expect(tab.locator("#failure")).to_contain_text("<b>bad</b>")
    expect(tab.locator("#array")).to_contain_text("2 completed 1 failed")
    expect(tab.locator("#array tbody td").first).to_have_text("1")
    expect(tab.locator("[aria-current]")).to_have_text("Try 2")


def test_the_tab_follows_a_deferred_task(run, airflow_lab, slurm_site, visit):
    # A run id may hold characters that mean something in a URL.
    dag_id, run_id = airflow_lab.add_dag(LIVE_DAG), "run+2024-01-02T03:04:05+00:00"
    airflow_lab.api("POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": run_id, "logical_date": None})
    live = Run(airflow_lab, dag_id, run_id)
    tab = visit(live, "/tasks/held/plugin/hpc")
    expect(tab.locator("#state")).to_have_text("Held")
    expect(tab.locator("#reason")).to_contain_text("Held")

    job_id = live.xcom("held", "job")["job_id"]
    listed = json.loads(airflow_lab.cli("hpc", "jobs", slurm_site.conn_id, "--output", "json"))
    (row,) = (row for row in listed if row["job_id"] == job_id)
    assert (row["run_id"], row["task_state"], row["task_waiting"]) == (run_id, "deferred", True)

    slurm_site.lab.run("scontrol", "release", job_id)
    expect(tab.locator("#state")).to_have_text("Running")
    live.mark("held", "failed")
    expect(tab.locator("#state")).to_have_text("Unwatched")
    wait_until(lambda: job_id not in slurm_site.live_jobs(), "the job to be cancelled")


def test_every_route_with_data_needs_a_login(run):
    from airflow_hpc_provider.ui.app import app

    paths = app.openapi()["paths"].keys() - {"/static/{version}/{name}"}
    routes = [path.removeprefix("/dags/{dag_id}/") for path in paths]
    assert sorted(routes) == ["run", "task", "trace"]
    viewer = run.lab.login("viewer")
    for route in routes:
        assert get(run, route, task_id="call").status_code == 401
        assert get(run, route, viewer, task_id="call").status_code == 200


def test_wrong_addresses_and_other_tasks_get_a_plain_answer(run):
    token = run.lab.token
    assert "This task has no HPC job" in get(run, "task", token, task_id="plain").text
    assert get(run, "task", token, task_id="none").status_code == 404
    assert get(run, "task", token, task_id="align", map_index="x").status_code == 422
    assert get(run, "run", token, run_id="none").status_code == 404
    assert get(run, "run", token, run_id="none", with_jobs=1).status_code == 404
    assert "'rs' is not a trace field" in get(run, "trace", token, fields="rs").json()["detail"]


def test_plotly_is_served_for_the_browser_to_keep(run):
    (source,) = (
        word for word in get(run, "run", run.lab.token).text.split('"') if word.endswith("/plotly.js")
    )
    url = httpx.URL(f"{run.lab.url}/hpc/dags/tabs/run").join(source)

    def download(headers):
        return httpx.get(url, headers=headers, trust_env=False, timeout=PATIENCE_SECONDS)

    response = download({"Accept-Encoding": "gzip"})
    assert "immutable" in response.headers["Cache-Control"]
    assert "javascript" in response.headers["Content-Type"]
    assert response.headers["Content-Encoding"] == "gzip"
    assert response.content == download({"Accept-Encoding": "identity"}).content


def test_loading_the_plugin_leaves_the_web_application_unloaded():
    code = "import sys, airflow_hpc_provider.plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert not {"airflow.api_fastapi.core_api.security", "airflow_hpc_provider.trace"} & set(loaded.split())


def test_the_page_of_a_large_run_fills_itself(run, visit, page):
    assert "align (0)" not in get(run, "run", run.lab.token, with_jobs=0).text
    page.goto(
        str(httpx.URL(f"{run.lab.url}/hpc/dags/tabs/run", params={"run_id": run.run_id, "with_jobs": 0}))
    )

    page.wait_for_selector("body[data-plotted]")
    expect(page.get_by_role("link", name="align (0)")).to_be_visible()
