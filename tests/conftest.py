import json
import os
from functools import partial

import pytest

from tests.jobs import run_job
from tests.labs import dagtest
from tests.labs.airflow import AirflowLab
from tests.labs.base import Lab
from tests.labs.isolation import isolate
from tests.labs.sites import LocalSite, Site, SlurmSite
from tests.labs.slurm import SlurmLab
from tests.labs.software import apptainer, module_path  # noqa: F401
from tests.labs.sshd import SshLab
from tests.standins.google.lab import GoogleSite, GoogleStandIn, trust_only_the_stand_in
from tests.standins.lsf.lab import LsfLab, LsfSite

isolate()
trust_only_the_stand_in()

# Each has a session fixture named <name>_site.
SITES = [
    "local",
    "slurm",
    "lsf",
    "volclava",
    "google",
]


def connection_variable(conn_id):
    return f"AIRFLOW_CONN_{conn_id.upper()}"


def define(site):
    """Give the rest of the session a site's connection."""
    os.environ[connection_variable(site.conn_id)] = site.connection
    return site


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "airflow_lab" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("airflow"))


@pytest.fixture(scope="session")
def ssh_lab():
    with SshLab() as lab:
        yield lab


@pytest.fixture(scope="session")
def slurm_lab():
    with SlurmLab() as lab:
        yield lab


@pytest.fixture(scope="session")
def airflow_lab():
    with AirflowLab() as lab:
        yield lab


@pytest.fixture(scope="session")
def local_site():
    with Lab() as lab:
        site = LocalSite(lab.folder)
        yield define(site)
        site.close()


@pytest.fixture(scope="session")
def slurm_site(slurm_lab):
    return define(SlurmSite(slurm_lab))


@pytest.fixture(scope="session")
def google_site():
    with GoogleStandIn() as lab:
        yield define(GoogleSite(lab))


@pytest.fixture(scope="session")
def lsf_site():
    with LsfLab("lsf") as lab:
        yield define(LsfSite(lab))


@pytest.fixture(scope="session")
def volclava_site():
    with LsfLab("volclava") as lab:
        yield define(LsfSite(lab))


@pytest.fixture(params=SITES)
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture(scope="session")
def run_dag():
    dagtest.prepare_database()
    return dagtest.run_dag


@pytest.fixture
def job(run_dag, site):
    """Run one ``HpcOperator`` on each site."""
    return partial(run_job, run_dag, site)


@pytest.fixture
def slurm_job(run_dag, slurm_site):
    return partial(run_job, run_dag, slurm_site)


@pytest.fixture
def local_job(run_dag, local_site):
    return partial(run_job, run_dag, local_site)


@pytest.fixture
def add_connection(request, monkeypatch):
    """Define a connection, as JSON or a dict, for ``run_dag`` and for ``airflow_lab`` if the test uses it."""

    def add(conn_id, connection):
        text = connection if isinstance(connection, str) else json.dumps(connection)
        monkeypatch.setenv(connection_variable(conn_id), text)
        if "airflow_lab" in request.fixturenames:
            request.getfixturevalue("airflow_lab").add_connection(conn_id, text)
        return conn_id

    return add


@pytest.fixture(autouse=True)
def _ready_airflow_lab(request):
    """Start each test of the full Airflow with one triggerer, and the connections of its sites."""
    if "airflow_lab" not in request.fixturenames:
        return
    lab = request.getfixturevalue("airflow_lab")
    lab.restore_triggerer()
    for name in list(request.fixturenames):
        if name.endswith("site") and isinstance(site := request.getfixturevalue(name), Site):
            lab.add_connection(site.conn_id, site.connection)
