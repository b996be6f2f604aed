"""Google Batch, reached with the credentials of a ``google_cloud_platform`` connection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.jobs.settings import parse_defaults, parse_seconds

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from airflow_hpc_provider.google.backend import GoogleBackend


def google_backend(connection: Connection, impersonation_chain: str | Sequence[str] | None) -> GoogleBackend:
    try:
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

        from airflow_hpc_provider.google.backend import GoogleBackend
        from airflow_hpc_provider.google.errors import translated
    except ImportError as error:
        raise HpcError(
            f"Google jobs need Google's libraries, and {error.name} is missing. On every worker and "
            "triggerer, run: pip install 'airflow-hpc-provider[google]'"
        ) from error

    class Credentials(GoogleBaseHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Connection:
            # The watcher opens backends outside any task, where Airflow may not answer.
            return connection

    with translated(f"get the credentials of connection {connection.conn_id!r}"):
        credentials, project = Credentials(
            connection.conn_id, impersonation_chain
        ).get_credentials_and_project_id()
    extras = connection.extra_dejson
    return GoogleBackend(
        credentials,
        project,
        work_dir=extras.get("work_dir"),
        defaults=parse_defaults(extras),
        poll_interval=parse_seconds(extras, "poll_interval", 60),
        api_endpoint=extras.get("api_endpoint"),
        storage_endpoint=extras.get("storage_endpoint"),
    )
