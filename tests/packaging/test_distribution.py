"""What a user gets: a wheel built from the sdist, installed away from the checkout."""

import os
import re
import shutil
import site
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import pytest

from tests.labs.base import REPOSITORY, run_command
from tests.packaging.requirements import declared_names

PACKAGE = "airflow_hpc_provider"
pytestmark = pytest.mark.xdist_group("distribution")


def files_of(package):
    files = (file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {str(file.relative_to(package)) for file in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy without the checkout's egg-info, whose list of files would hide a gap in setup.cfg."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(REPOSITORY / PACKAGE, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (REPOSITORY / "setup.cfg", REPOSITORY / "pyproject.toml", *REPOSITORY.glob("README*")):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def python(source, tmp_path_factory):
    """The Python of a new environment that has the wheel, and borrows this one's libraries."""
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    run_command(sys.executable, "-m", "uv", "pip", "install", "--offline", "--no-deps", "-p", python, wheel)
    # Python reads no .pth file in a folder added this way, so the editable install stays out.
    libraries = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (libraries / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return python


def test_the_wheel_holds_every_file_of_the_package(source, python):
    where = run_command(python, "-I", "-c", f"import {PACKAGE}; print(*{PACKAGE}.__path__)", cwd="/")
    installed = Path(where.strip())
    assert installed.is_relative_to(python.parents[1])
    assert files_of(installed) == files_of(source / PACKAGE) >= {"py.typed", "wrapper/main.sh"}


def test_the_demo_runs_its_jobs_from_the_wheel(python, tmp_path):
    # The caller's own Airflow settings must not reach the demo.
    env = {**os.environ, "AIRFLOW_CONN_HPC_DEFAULT": "not a connection"}
    demo = REPOSITORY / "scripts/demo.py"
    output = run_command(python, demo, "run", "--folder=.", cwd=tmp_path, env=env)

    _, jobs, results, trace, ending = output.split("\n\n")
    assert {tuple(line.split()[1:4:2]) for line in jobs.splitlines()[2:]} == {("local", "completed")}
    assert jobs.startswith("Jobs (run/airflow-hpc/quickstart/")
    text = (REPOSITORY / "dags_examples/data/cluster_notes.txt").read_text().lower()
    ((word, count),) = Counter(re.findall("[a-z]+", text)).most_common(1)
    assert f"top.txt\n      {count} {word}\n" in results
    assert trace.count("COMPLETED") == len(trace.splitlines()) - 2 > 0
    assert ending.startswith("The run succeeded.")


def test_the_lock_pins_every_requirement_and_names_no_registry():
    lines = (REPOSITORY / "requirements-dev.lock").read_text().splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    assert [line for line in pins if not re.fullmatch(r"[a-z0-9-]+==[\w.]+( ; [^/]+)?", line)] == []
    assert declared_names("google", "dev") - {pin.split("==")[0] for pin in pins} == set()
