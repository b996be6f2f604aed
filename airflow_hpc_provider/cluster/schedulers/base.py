"""What a scheduler module provides. It builds bash and reads text, and does no I/O itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.states import Answer, JobInfo, JobRef

COMMAND_SECONDS = 45
BOUNDED = f"timeout -k 5 {COMMAND_SECONDS}"
"""Goes before every scheduler command, since they hang during an outage."""


class Reply(NamedTuple):
    stdout: str
    stderr: str = ""
    status: int = 0


Result = TypeVar("Result")
Dialogue = Generator[str, Reply, Result]
"""Yields bash, which runs in a subshell of a login shell, and is sent each reply."""


class Scheduler(ABC):
    """
    The methods mean what their namesakes in ``Backend`` do.

    A dialogue raises ``Unreachable``, quoting the scheduler, where it got no answer. A command that is
    not found is reported by the backend.
    """

    name: ClassVar[str]
    file_delay: ClassVar[float] = 120

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """``settings`` are the connection's extras, with ``work_dir`` absolute."""
        self.settings = settings

    def needs_site(self, request: Request) -> bool:
        """Whether planning this request depends on ``inspect_site``."""
        return request.is_array

    @abstractmethod
    def inspect_site(self) -> Dialogue[dict[str, Any]]:
        """Facts about the site, as JSON values. The backend keeps them for a day."""

    @abstractmethod
    def plan(self, request: Request, site: Mapping[str, Any]) -> Plan: ...

    @abstractmethod
    def read_answer(self, reply: str, status: int) -> Answer:
        """``reply`` holds both streams. The status is 124 or 137 where the command hit its time bound."""

    @abstractmethod
    def query(self, jobs: Sequence[JobRef]) -> Dialogue[dict[JobRef, list[JobInfo]]]: ...

    @abstractmethod
    def find(self, job: JobRef) -> Dialogue[list[str]]: ...

    @abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> Dialogue[None]: ...

    @abstractmethod
    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> Dialogue[list[JobInfo]]: ...

    @abstractmethod
    def describe(self) -> Dialogue[str]: ...
