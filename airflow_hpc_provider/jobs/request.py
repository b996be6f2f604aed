"""What is asked of a backend, and its plan for running it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_hpc_provider.jobs.layout import JobFolder


@dataclass(frozen=True)
class Resources:
    """Sizes are bytes and times are seconds. None leaves the choice to the next level of precedence."""

    cpus: int | None = None
    """Per rank, on one host."""
    ranks: int | None = None
    nodes: int | None = None
    memory: int | None = None
    """Per node."""
    memory_per_cpu: int | None = None
    gpus: int | None = None
    """Per node."""
    gpu_type: str | None = None
    disk: int | None = None
    time_limit: int | None = None
    job_queue: str | None = None
    account: str | None = None
    job_name: str | None = None
    node: str | None = None
    """The host to run on, from ``colocate``."""
    options: tuple[str, ...] = ()
    """Raw scheduler arguments, one word each."""


@dataclass(frozen=True)
class Request:
    """
    One job to plan.

    Precedence, highest first: ``resources``, ``resources.options``, the script's directives,
    ``defaults``, ``defaults.options``.
    """

    folder: JobFolder
    name: str
    """The job's name unless the user gave one. It starts with a letter, holds only ``[A-Za-z0-9._-]``
    and ends in the token."""
    script: str | None = None
    """The user's script, with LF line ends. None for a ``command``."""
    resources: Resources = Resources()
    defaults: Resources = Resources()
    workdir: str | None = None
    """The ``workdir`` argument, from which the job is submitted."""
    is_array: bool = False
    """The ``array`` argument was given."""
    array_limit: int | None = None
    """Scheduler jobs of that array that may run at once."""
    container: str | None = None
    container_options: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    """Folders outside the job's own that it reads or writes."""
    cloud: Mapping[str, Any] = field(default_factory=dict)
    """The Google-only arguments that were given."""
    resumes_own_array: bool = False
    """The script's own array is submitted whole, but elements that have succeeded will do nothing, and
    their logs must survive."""

    def yields_to(self, directory: str | None) -> bool:
        """
        Whether a directive's folder counts. ``workdir`` beats an absolute one, and is where a relative one
        starts.
        """
        return bool(directory) and not (self.workdir and (self.resumes_own_array or str(directory)[0] == "/"))


@dataclass(frozen=True)
class Plan:
    """How a backend will run a request."""

    name: str
    submission: str
    """What ``Backend.submit`` reads from the job folder. On a cluster: bash that submits the job script
    on its standard input, as an array of ``$1`` scheduler jobs if the request is an array."""
    resources: Resources
    """What the job gets once precedence is settled, for the trace and the messages."""
    adapter: str
    """Bash that fits the wrapper to this backend; see ``wrapper/defaults.sh``."""
    directives: str = ""
    """Lines that go at the top of the job script, for the scheduler to read."""
    directory: str | None = None
    """Where a directive or option moves the job, perhaps relative to the folder it is submitted from."""
    stdout: str | None = None
    """The script's own log pattern, which the adapter's ``resolve_log`` expands."""
    stderr: str | None = None
    launcher: tuple[str, ...] = ()
    """Words before a ``command`` that start it once per rank."""
    own_indices: tuple[int, ...] = ()
    """The indices of the script's own array, ascending."""
    first_index: int = 0
    """The scheduler's index for the first job of an array made from ``array``."""
    max_array_size: int = 1000
    cluster: str | None = None
    runs_container: bool = False
    """The backend starts the container itself, with the wrapper inside."""
    wants_accounting: bool = False
    """The trace needs ``JobInfo.usage``, so even a success waits for one query."""
    notice: str | None = None
    """Written to the task log before submission."""
