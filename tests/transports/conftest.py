import os
import resource
from contextlib import ExitStack, closing

import pytest

from airflow_hpc_provider.cluster.transports import open_transport
from tests.labs.sshd import SshLab
from tests.transports.support import CLIENTS, transport_to


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The private home folder of Airflow's account."""
    folder = tmp_path / "home"
    (folder / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("SHELL", "/bin/bash")
    return folder


@pytest.fixture(scope="module")
def lab():
    with SshLab() as lab:
        yield lab


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def connect(keep):
    return lambda *arguments, **extras: keep(transport_to(*arguments, **extras))


@pytest.fixture
def local(keep):
    return keep(open_transport(None, None, None, None, {}))


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    yield
    for descriptor in descriptors:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
