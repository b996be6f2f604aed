"""The task log, as the lifecycle writes to it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable

from airflow_hpc_provider.jobs.secrets import mask


class TaskLog:
    """Masks the job's secrets, and says each thing once."""

    def __init__(self, write: Callable[[int, str], object], secrets: Iterable[str] = ()) -> None:
        self._write = write
        self.secrets = tuple(secrets)
        self._said: set[Hashable] = set()

    def log(self, level: int, template: str, *values: object) -> None:
        self._write(level, mask(template % values, self.secrets))

    def info(self, template: str, *values: object) -> None:
        self.log(logging.INFO, template, *values)

    def warning(self, template: str, *values: object) -> None:
        self.log(logging.WARNING, template, *values)

    def once(self, key: Hashable, template: str, *values: object, level: int = logging.WARNING) -> None:
        if key not in self._said:
            self._said.add(key)
            self.log(level, template, *values)

    def trouble(self, cause: str | None) -> None:
        if cause is None:
            self.info("Contact is restored.")
        else:
            self.warning("Waiting for an answer; the job is not affected. %s", cause)


SILENT: Callable[[int, str], object] = lambda _level, _text: None  # noqa: E731
