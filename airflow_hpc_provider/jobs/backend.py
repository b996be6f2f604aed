"""The interface between the lifecycle and a place that runs jobs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Self

from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.states import Answer, JobInfo, JobRef


class Span(NamedTuple):
    """Up to ``limit`` bytes of a file, none from before ``offset``: the first such, or the last."""

    path: str
    offset: int
    limit: int
    from_end: bool = False


class Chunk(NamedTuple):
    start: int
    data: bytes


class Pattern(NamedTuple):
    text: str
    is_glob: bool
    """With ``*``, ``**``, ``?`` and ``[...]``, escaped as ``glob.escape`` does."""


@dataclass(frozen=True, slots=True)
class FileStream:
    """A file in transit, or a folder where ``open`` is None."""

    path: str
    size: int = 0
    mode: int = 0o777
    open: Callable[[], IO[bytes]] | None = None


class Batch(NamedTuple):
    """One attempt to submit: so many ``units`` from ``first``, with the resources of ``group``."""

    number: int
    group: int
    first: int
    units: int


class Backend(ABC):
    """
    Every method blocks, and may be called from several threads.

    They raise ``Unreachable`` where there was no answer, ``AccessDenied`` where credentials were refused
    and ``RemoteError`` where the operation ran and failed. After any of them the next call starts afresh.
    """

    name: str
    """As in XCom's ``job.backend`` and the trace's ``executor``."""
    defaults: Mapping[str, Any]
    """Operator arguments from the connection."""
    poll_interval: float
    """Seconds between queries about all waiting jobs."""
    file_delay: float
    """Seconds for which a file that a job has written may stay invisible here."""

    @property
    def home_cluster(self) -> str | None:
        """The ``cluster`` in which a bare job id is looked for."""
        return None

    @property
    @abstractmethod
    def work_dir(self) -> str:
        """Absolute, with no slash at the end."""

    @abstractmethod
    def absolute(self, path: str) -> str | None:
        """A user's path with ``~`` expanded, or None if it is relative."""

    def node_path(self, path: str) -> str:
        """The name that a running job uses for ``path``."""
        return path

    def backend_path(self, node_path: str) -> str:
        """The reverse of ``node_path``."""
        return node_path

    @abstractmethod
    def read_texts(self, paths: Sequence[str]) -> list[str | None]:
        """Whole text files; None for a missing one. Bytes that are not UTF-8 become surrogates."""

    @abstractmethod
    def read_spans(self, spans: Sequence[Span]) -> list[Chunk]:
        """Parts of files; a missing file reads as empty."""

    @abstractmethod
    def write_texts(self, files: Mapping[str, str]) -> None:
        """Replace each small file atomically. A job folder that was deleted is not made again."""

    @abstractmethod
    def list_folders(self, paths: Sequence[str]) -> list[list[str] | None]:
        """The names in each folder, freshly read; None for a missing folder."""

    @abstractmethod
    def match(self, patterns: Sequence[Pattern]) -> list[list[str]]:
        """The existing files and folders that each pattern names, sorted."""

    @abstractmethod
    def fingerprint(self, paths: Sequence[str]) -> list[str | None]:
        """For each file or folder, text that changes whenever anything in it does; None if missing."""

    @abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Delete files, or folders with all they hold. Missing ones are passed over."""

    def are_links(self, paths: Sequence[str]) -> list[bool]:
        """Whether each path is itself a symbolic link."""
        return [False] * len(paths)

    def remove_empty(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Delete those of these folders that are empty, in order."""

    @abstractmethod
    def put(self, files: Iterable[FileStream], *, fresh: str, targets: Sequence[str] = ()) -> None:
        """
        Stream files and folders to their paths, making parents.

        Nothing reads the folder ``fresh`` yet. A file outside it lies at or under one of ``targets``,
        each of which appears whole or not at all.
        """

    @abstractmethod
    def get(self, sources: Sequence[str]) -> Iterator[tuple[int, FileStream]]:
        """
        Stream files and folders back in order, following links.

        Yields the source's position and a file whose path is relative to that source: empty for the
        source itself. Each file must be read before the next is asked for.
        """

    @abstractmethod
    def markers(self, folder: str) -> Iterator[list[str]]:
        """Yield the names that are new in a folder, and an empty list now and then, until closed."""

    @abstractmethod
    def plan(self, request: Request) -> Plan:
        """Raises ``InvalidArgument`` naming whatever it cannot honour."""

    @abstractmethod
    def submit(self, folder: JobFolder, batch: Batch) -> None:
        """
        Make one attempt, unless it is already claimed, and record it as ``jobs.attempts`` describes.

        The attempt's reply is ``attempts.CANCELLED`` if the folder is marked as cancelled.
        """

    @abstractmethod
    def read_answer(self, reply: str, status: int) -> Answer:
        """Interpret a recorded reply. No I/O."""

    @abstractmethod
    def query(self, jobs: Sequence[JobRef]) -> dict[JobRef, list[JobInfo]]:
        """
        Ask about all these jobs at once: a row per job or array element.

        An empty list means that the scheduler does not know the job. A job is left out where there was
        no answer about it.
        """

    @abstractmethod
    def find(self, job: JobRef) -> list[str]:
        """The ids of all jobs that carry ``job.token``, ended ones too. ``job.job_id`` is not known."""

    @abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> None:
        """Ask for these jobs to be ended. One that has ended, or is unknown, is no error."""

    @abstractmethod
    def list_jobs(self, since: int, user: str | None, job_queue: str | None) -> list[JobInfo]:
        """Live jobs, and those that ended in the last ``since`` seconds, ordered by id."""

    def advice_if_unstarted(self, job: JobRef) -> str | None:
        """What to try where a job failed before its wrapper began. No I/O."""
        return None

    def job_url(self, job: JobRef) -> str | None:
        """The job's page in a cloud console. No I/O."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """The scheduler and its version, having checked that it answers."""

    @abstractmethod
    def close(self) -> None:
        """Release connections, and end any ``markers`` iteration."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
