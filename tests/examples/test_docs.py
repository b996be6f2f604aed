"""The manual's samples run, its links lead somewhere, and its tables agree with the code."""

import ast
import gzip
import json
import re
import runpy

import pendulum
import pytest

from tests.examples.loading import dags_in
from tests.labs.base import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(page.stem, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
]


@pytest.fixture
def readers_site(request, add_connection, tmp_path):
    """Define what the samples assume that a reader has."""

    def define(page, code):
        name = page if page in {"lsf", "google"} else "slurm"
        site = request.getfixturevalue(f"{name}_site")
        connection = json.loads(site.connection)
        (tmp_path / "samples.csv").write_text("a,1\nb,2\n")
        (tmp_path / "report.sbatch").write_text("#!/bin/bash\n#SBATCH -t 5\nwc -l samples.csv > $1.txt\n")
        if name == "slurm":
            site.lab.ssh.run("mkdir -p project images; echo a,1 > project/samples.csv")
        if ".sif" in code:
            folder, image = request.getfixturevalue("apptainer")
            site.lab.ssh.run(f"ln -sfn {image} images/tools.sif")
            defaults = {"pre_exec": f"PATH={folder}:$PATH; export APPTAINER_NO_PRIVS=1"}
            connection["extra"]["defaults"] = defaults
        for conn_id in ("cluster", "google", "google_cloud_default"):
            add_connection(conn_id, connection)
        return site

    return define


@pytest.mark.parametrize(("page", "code"), SAMPLES)
def test_a_sample_runs(page, code, tmp_path, monkeypatch, readers_site, run_dag):
    monkeypatch.chdir(tmp_path)
    if "DAG(" in code:
        site = readers_site(page, code)
        if "gs://my-bucket" in code:
            code = code.replace("gs://my-bucket", site.data_dir)
            site.write("reads/2026-01-01.fq.gz", gzip.compress(b"@r\nA\n+\nI\n"))
    (tmp_path / "sample.py").write_text(code.replace("/tmp/", f"{tmp_path}/"))

    runs = [
        run_dag(dag, logical_date=pendulum.datetime(2026, 1, 1)) for dag in dags_in(tmp_path / "sample.py")
    ]

    assert [run.state for run in runs] == ["success"] * code.count("DAG("), runs


def test_the_argument_table_is_current(run_dag):
    script = runpy.run_path(str(REPOSITORY / "scripts/argument_table.py"))

    assert script["updated_page"]() == script["PAGE"].read_text(), "run scripts/argument_table.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_message_in_troubleshooting_is_one_that_the_code_writes():
    package = REPOSITORY / "airflow_hpc_provider"
    nodes = (node for path in package.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    source = "\n".join([*texts, *(path.read_text() for path in package.rglob("*.sh"))])
    table = (REPOSITORY / "docs/troubleshooting.md").read_text().partition("## ")[0]
    messages = [
        m for cell in re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE) for m in re.findall("`(.*?)`", cell)
    ]

    assert messages and [message for message in messages if message not in source] == []
