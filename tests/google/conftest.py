import secrets
from contextlib import ExitStack

import pytest

from tests.labs.base import wait_until


@pytest.fixture
def cloud(google_site):
    """The stand-in's levers. Its faults end with the test, and no job may outlive it."""
    google_site.cloud.reset()
    yield google_site.cloud
    google_site.cloud.reset()
    for job_id in google_site.live_jobs():
        google_site.cancel(job_id)
    wait_until(lambda: not google_site.live_jobs(), "the jobs to end")


@pytest.fixture
def open_backend(google_site):
    """Opens the site's connection, with other extras if given."""
    from airflow.sdk import Connection

    from airflow_hpc_provider.hooks.life_sciences import google_backend

    def open_with(**extras):
        connection = Connection.from_json(google_site.connection_with(**extras), google_site.conn_id)
        return opened.enter_context(google_backend(connection, None))

    with ExitStack() as opened:
        yield open_with


@pytest.fixture
def backend(open_backend):
    return open_backend()


@pytest.fixture
def folder():
    return f"gs://data/{secrets.token_hex(4)}"
