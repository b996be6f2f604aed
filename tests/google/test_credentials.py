"""Credentials come from the connection alone. Nothing here makes a request."""

import json

import pytest
from airflow.sdk import Connection
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from airflow_hpc_provider.exceptions import AccessDenied
from airflow_hpc_provider.hooks.life_sciences import google_backend

ACCOUNT = "jobs@other-project.iam.gserviceaccount.com"


def connection(**extras):
    return Connection.from_json(json.dumps({"conn_type": "google_cloud_platform", "extra": extras}), "google")


@pytest.mark.parametrize(("argument", "defaults"), [(ACCOUNT, {}), (None, {"impersonation_chain": ACCOUNT})])
def test_the_backend_acts_as_the_impersonated_account(google_site, monkeypatch, argument, defaults):
    monkeypatch.setattr("airflow_hpc_provider.google.backend.GoogleBackend", lambda *given, **_: given)
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {
        "client_email": "airflow@test-project.iam.gserviceaccount.com",
        "private_key": pem.decode(),
        "token_uri": google_site.lab.addresses["storage"],
    }
    credentials, project = google_backend(connection(keyfile_dict=key, defaults=defaults), argument)
    assert (credentials.service_account_email, project) == (ACCOUNT, "other-project")


def test_a_connection_without_credentials_is_named():
    import google.auth

    assert google.auth.default.__name__ == "_refuse", "the tests' guard against discovery is missing"
    with pytest.raises(AccessDenied, match="credentials of the connection 'google'"):
        google_backend(connection(), None)
