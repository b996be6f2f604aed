"""Ways to run bash on a cluster: on this machine, through paramiko, or through the system's ssh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider.cluster.transports.base import Process, Transport

__all__ = ["Process", "Transport", "open_transport"]


def open_transport(
    host: str | None, login: str | None, password: str | None, port: int | None, extras: Mapping[str, Any]
) -> Transport:
    """The transport for a connection's fields. Checks them, and connects nothing yet."""
    from airflow_hpc_provider.cluster.transports.settings import read_settings

    settings = read_settings(host, login, password, port, extras)
    if not settings.host:
        from airflow_hpc_provider.cluster.transports.local import LocalTransport

        return LocalTransport()
    if settings.transport == "openssh":
        from airflow_hpc_provider.cluster.transports.openssh import OpenSshTransport

        return OpenSshTransport(settings)
    from airflow_hpc_provider.cluster.transports.ssh import ParamikoTransport

    return ParamikoTransport(settings)
