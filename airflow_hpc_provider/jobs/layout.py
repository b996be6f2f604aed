"""Where everything lives under the work folder. ``wrapper/*.sh`` is the other reader of these names."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

FORMAT_VERSION = 1
TOKEN_LENGTH = 12
TRY_FOLDER = re.compile(rf"(\d+)-([0-9a-f]{{{TOKEN_LENGTH}}})")


def digest(*parts: object, length: int = TOKEN_LENGTH) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:length]


def plain_name(text: str, limit: int = 80) -> str:
    """Keep what every scheduler, file system and shell takes as it is."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip(".-")[:limit] or "_"


def _distinct_name(text: str) -> str:
    plain = plain_name(text)
    return plain if plain == text else f"{plain}-{digest(text, length=8)}"


def run_folder(work_dir: str, deployment: str, dag_id: str, run_id: str) -> str:
    return f"{work_dir}/{_distinct_name(dag_id)}/{plain_name(run_id)}-{digest(deployment, run_id, length=8)}"


def task_folder(run: str, task_id: str, instance: str) -> str:
    """``instance`` tells apart the copies of a mapped or looped task. No task id holds an ``@``."""
    return f"{run}/{_distinct_name(task_id)}" + (f"@{instance}" if instance else "")


def shared_prefix(run_key: str) -> str:
    return f"@shared-{digest(run_key, length=6)}-"


def events_folder(work_dir: str, deployment: str) -> str:
    return f"{work_dir}/.events/{deployment}"


def cache_entry(work_dir: str, deployment: str, key: str) -> str:
    return f"{work_dir}/.cache/{deployment}/{key}"


def last_cache_key(work_dir: str, deployment: str, dag_id: str, task_id: str, map_index: int) -> str:
    return cache_entry(work_dir, deployment, f"last-{digest(dag_id, task_id, map_index)}")


def local_jobs(work_dir: str) -> str:
    return f"{work_dir}/.local-jobs"


def site_file(work_dir: str, key: str) -> str:
    return f"{work_dir}/.sites/{key}"


def job_folder_pattern(work_dir_pattern: str) -> str:
    """A glob for the manifest of every job under a work folder."""
    return JobFolder(f"{work_dir_pattern}/*/*/*/*").manifest


@dataclass(frozen=True, slots=True)
class JobFolder:
    """The folder of one try: a path on a cluster, or a ``gs://`` URL."""

    path: str

    @classmethod
    def of_try(cls, task: str, try_number: int, token: str) -> JobFolder:
        return cls(f"{task}/{try_number}-{token}")

    @classmethod
    def of_manifest(cls, manifest: str) -> JobFolder:
        return cls(manifest.rsplit("/", 2)[0])

    @property
    def token(self) -> str:
        return self.path[-TOKEN_LENGTH:]

    @property
    def control(self) -> str:
        return f"{self.path}/.hpc"

    def file(self, name: str) -> str:
        return f"{self.control}/{name}"

    @property
    def manifest(self) -> str:
        """Written last, so a folder that has one is complete."""
        return self.file("job.json")

    @property
    def wrapper(self) -> str:
        """``bash run.sh FIRST_UNIT`` is what every scheduler job runs."""
        return self.file("run.sh")

    @property
    def submitter(self) -> str:
        return self.file("submit.sh")

    @property
    def cancelled(self) -> str:
        return self.file("cancelled")

    @property
    def outcome(self) -> str:
        return self.file("outcome.json")

    @property
    def secrets(self) -> str:
        return self.file("secrets.json")

    @property
    def details(self) -> str:
        """What only the worker needs, to turn the journals into XCom values."""
        return self.file("details.json")

    @property
    def carried(self) -> str:
        """The folders of the elements that earlier tries finished, each followed by NUL."""
        return self.file("carried")

    @property
    def attempts(self) -> str:
        return self.file("attempts")

    @property
    def journals(self) -> str:
        return self.file("journals")

    @property
    def logs(self) -> str:
        return self.file("logs")

    @property
    def scheduler_log(self) -> str:
        """For what the scheduler itself prints. The payload's output goes elsewhere."""
        return f"{self.logs}/scheduler"

    def submission(self, group: int) -> str:
        return self.file(f"submission.{group}")

    def job_script(self, group: int) -> str:
        """Its last line lacks its last word, the first unit, which is added at submission."""
        return self.file(f"job.{group}")

    def units(self, number: int) -> str:
        return self.file(f"units/{number}")

    def attempt(self, number: int) -> str:
        return f"{self.attempts}/{number}"

    def found(self, number: int) -> str:
        """The id of the job that an attempt with an unclear answer turned out to have made."""
        return f"{self.attempt(number)}.found"

    def journal(self, unit: int) -> str:
        return f"{self.journals}/{unit}"

    def log(self, index: int, stream: str) -> str:
        return f"{self.logs}/{index}.{stream}"

    def result(self, index: int) -> str:
        """What a Python function returned or raised."""
        return self.file(f"result.{index}")

    def shown(self, try_number: int) -> str:
        """How much of the output is already in that try's task log."""
        return self.file(f"shown.{try_number}")
