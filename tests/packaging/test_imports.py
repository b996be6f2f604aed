"""Imports point one way: Airflow's face, then the backends, then jobs, staging and trace."""

import ast
import pkgutil
import re
import sys
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

import pytest

from tests.labs.base import REPOSITORY, run_command
from tests.packaging.requirements import declared_names, project_name

PACKAGE = "airflow_hpc_provider"
CORE = {"exceptions", "jobs", "staging", "trace", "wrapper"}
# Each part that is free of Airflow, and the other parts that it may import.
INNER_PARTS = {
    "exceptions": set(),
    "provider_info": set(),
    "wrapper": set(),
    "staging": CORE,
    "jobs": CORE,
    "trace": CORE,
    "lifecycle": CORE,
    "cluster": CORE,
    "google": CORE,
}
FACE = {
    "cli",
    "decorators",
    "hooks",
    "links",
    "operators",
    "orphans",
    "plugin",
    "sensors",
    "triggers",
    "ui",
    "xcom",
}
IO_MODULES = {"asyncio", "http", "paramiko", "shutil", "socket", "subprocess", "tempfile"}


def imports_of(source, package):
    """Every module that the source may import, those inside functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names if alias.name != "__version__")


def imports_under(part=""):
    """Pairs of a file and the dotted parts of a name that it imports."""
    top = REPOSITORY / PACKAGE / part
    files = sorted(top.rglob("*.py")) if top.is_dir() else [top.with_suffix(".py")]
    for file in files:
        path = file.relative_to(REPOSITORY)
        for name in imports_of(file.read_text(), ".".join(path.parent.parts)):
            yield str(path), name.split(".")


def modules_loaded_by(code):
    output = run_command(sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)")
    return set(output.splitlines()[-1].split())


def test_relative_and_lazy_imports_are_seen():
    source = "def f():\n    from .. import hooks\n    import airflow.sdk"
    assert list(imports_of(source, f"{PACKAGE}.jobs")) == [f"{PACKAGE}.hooks", "airflow.sdk"]


def test_every_part_has_a_layer():
    parts = {module.name for module in pkgutil.iter_modules([str(REPOSITORY / PACKAGE)])}
    assert parts - FACE - INNER_PARTS.keys() == set()


@pytest.mark.parametrize("part", INNER_PARTS)
def test_an_inner_part_imports_neither_airflow_nor_a_part_above_it(part):
    allowed = {part, *INNER_PARTS[part]}
    wrong = [
        (file, ".".join(name))
        for file, name in imports_under(part)
        if name[0] == "airflow" or (name[0] == PACKAGE and name[1:] and name[1] not in allowed)
    ]
    assert wrong == []


@pytest.mark.parametrize("part", ["jobs", "staging", "cluster/schedulers"])
def test_a_pure_part_imports_nothing_that_runs_commands_or_opens_connections(part):
    wrong = [
        (file, ".".join(name))
        for file, name in imports_under(part)
        if name[0] in IO_MODULES or "transports" in name
    ]
    assert wrong == []


def test_every_imported_library_is_declared():
    declared = declared_names("google")
    libraries = {name[0] for _, name in imports_under()} - sys.stdlib_module_names - {PACKAGE, "airflow"}
    owners = packages_distributions()
    assert [name for name in sorted(libraries) if declared.isdisjoint(map(project_name, owners[name]))] == []


def test_provider_discovery_loads_nothing_else_of_the_package():
    loaded = modules_loaded_by(f"import {PACKAGE}.provider_info")
    assert {name for name in loaded if name.startswith("airflow")} == {PACKAGE, f"{PACKAGE}.provider_info"}


def test_what_a_dag_file_imports_loads_neither_paramiko_nor_google():
    modules = [
        ".".join(file.relative_to(REPOSITORY).with_suffix("").parts)
        for file in (REPOSITORY / PACKAGE).glob("*/*.py")
        if re.search(r"^class \w+(Operator|Sensor)\b", file.read_text(), re.MULTILINE)
    ]
    assert f"{PACKAGE}.operators.hpc" in modules
    loaded = modules_loaded_by(f"import {', '.join(modules)}")
    heavy = {
        "paramiko",
        "plotly",
        "grpc",
        "google.auth",
        "google.api_core",
        "airflow.providers.google.common",
    }
    assert loaded & heavy == set()
