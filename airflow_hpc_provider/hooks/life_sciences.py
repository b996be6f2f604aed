"""The hook for Google Batch, reached with the credentials of a ``google_cloud_platform`` connection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google import google_libraries
from airflow_hpc_provider.hooks.hpc import GOOGLE, HpcHook
from airflow_hpc_provider.jobs.settings import parse_defaults, parse_seconds

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from airflow_hpc_provider.google.backend import GoogleBackend


class LifeSciencesHook(HpcHook):
    """
    ``HpcHook`` for a Google connection.

    A bare job id is looked for in the connection's project and default location. For any other, give the
    id that ``submit`` returned, or the job's full name: ``projects/PROJECT/locations/REGION/jobs/ID``.
    """

    scheduler = GOOGLE


def google_backend(connection: Connection, impersonation_chain: str | Sequence[str] | None) -> GoogleBackend:
    if connection.conn_type != "google_cloud_platform":
        raise InvalidArgument(
            f"The connection {connection.conn_id!r} is of type {connection.conn_type}, but a Google job "
            "needs one of type google_cloud_platform."
        )
    with google_libraries():
        from airflow.providers.google.common.hooks.base_google import GoogleBaseHook

        from airflow_hpc_provider.google.backend import GoogleBackend
        from airflow_hpc_provider.google.errors import translated

    class CredentialsHook(GoogleBaseHook):
        @classmethod
        def get_connection(cls, conn_id: str) -> Connection:
            # A kill opens a backend in a signal handler, where Airflow must not be asked anything.
            return connection

    extras = connection.extra_dejson
    defaults = parse_defaults(extras)
    with translated(f"get the credentials of the connection {connection.conn_id!r}"):
        hook = CredentialsHook(connection.conn_id, impersonation_chain or defaults.get("impersonation_chain"))
        credentials, project = hook.get_credentials_and_project_id()
    return GoogleBackend(
        credentials,
        project,
        work_dir=extras.get("work_dir"),
        defaults=defaults,
        poll_interval=parse_seconds(extras, "poll_interval", 60),
        api_endpoint=extras.get("api_endpoint") or None,
        storage_endpoint=extras.get("storage_endpoint") or None,
    )
