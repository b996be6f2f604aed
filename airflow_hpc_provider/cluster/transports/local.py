"""Runs scripts on this machine."""

from __future__ import annotations

import threading
from weakref import WeakSet

from airflow_hpc_provider.cluster.transports.base import Process, Transport
from airflow_hpc_provider.cluster.transports.bootstrap import BASH_ARGUMENTS, BashProcess, Script
from airflow_hpc_provider.cluster.transports.pipes import ChildStreams, environment_without_airflow
from airflow_hpc_provider.exceptions import RemoteError, Unreachable

# The profile of Airflow's own account may set them again.
_FORGET_AIRFLOW = 'unset "${!AIRFLOW@}" "${!_AIRFLOW@}"; '


class LocalTransport(Transport):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processes: WeakSet[Process] = WeakSet()

    def start(self, script: str, *, login: bool = False) -> Process:
        prepared = Script(_FORGET_AIRFLOW + script, login=login)
        try:
            streams = ChildStreams(BASH_ARGUMENTS, environment_without_airflow())
        except FileNotFoundError:
            raise RemoteError("bash is not on this machine's PATH. Install bash 4.2 or later.") from None
        except OSError as error:
            raise Unreachable(f"Could not start bash on this machine: {error}") from error
        process = BashProcess(streams, prepared, "this machine")
        with self._lock:
            self._processes.add(process)
        return process

    def close(self) -> None:
        with self._lock:
            processes = list(self._processes)
        for process in processes:
            process.close()
