"""Relaying a job's output to the task log: each line once, the head live and the tail at the end."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from airflow_hpc_provider.exceptions import RemoteError
from airflow_hpc_provider.jobs.backend import Chunk, Span
from airflow_hpc_provider.jobs.journal import Journal
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.lifecycle.session import Session
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.trace.formats import format_memory

HEAD_BYTES = 512 * 1024
TAIL_BYTES = 32 * 1024
STREAMS = ("stdout", "stderr")

_READ_BYTES = 64 * 1024
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def readable(data: bytes) -> str:
    text = data.decode(errors="replace")
    # As in a terminal, a progress bar that redraws its line leaves only its last state.
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return _CONTROL.sub("\ufffd", _COLOUR.sub("", text)).removesuffix("\n")


def whole_lines(chunk: Chunk, offset: int) -> bytes:
    """Drop the part of a line that a tail starts with. It could be the rest of a secret."""
    return chunk.data if chunk.start <= offset else chunk.data.partition(b"\n")[2] or chunk.data[1024:]


def log_location(folder: JobFolder, journal: Journal, index: int, stream: str) -> tuple[str, int]:
    """The path, as a node or the backend names it, and the offset at which this job's text starts."""
    return journal.logs.get((index, stream)) or (folder.log(index, stream), 0)


@dataclass(slots=True)
class _Stream:
    label: str
    offset: int
    head_left: int
    run: int


class OutputRelay:
    def __init__(
        self, session: Session, folder: JobFolder, try_number: int, log: TaskLog, shares: int
    ) -> None:
        """The caps are divided into ``shares``, for the elements of an array."""
        self._session, self._folder, self._log = session, folder, log
        self._record = folder.shown(try_number)
        self._head, self._tail = HEAD_BYTES // shares, TAIL_BYTES // shares
        self._streams: dict[str, _Stream] = {}
        self._saved = "{}"

    @property
    def record_path(self) -> str:
        return self._record

    def restore(self, saved: str | None) -> None:
        self._saved = saved or "{}"
        self._streams = {path: _Stream(*values) for path, values in json.loads(self._saved).items()}

    async def relay(self, journal: Journal, index: int, prefix: str, *, final: bool) -> None:
        paths = [self._track(journal, index, stream, prefix) for stream in STREAMS]
        unread = paths = list(dict.fromkeys(paths))
        while unread := [path for path in unread if self._streams[path].head_left > 0]:
            chunks = await self._session.read_spans(
                [Span(path, self._streams[path].offset, _READ_BYTES) for path in unread]
            )
            unread = [
                p
                for p, chunk in zip(unread, chunks, strict=True)
                if self._show_head(p, chunk.data, final=final)
            ]
        if final and (capped := [path for path in paths if self._streams[path].head_left <= 0]):
            chunks = await self._session.read_spans(
                [Span(path, self._streams[path].offset, self._tail, from_end=True) for path in capped]
            )
            for path, chunk in zip(capped, chunks, strict=True):
                self._show_tail(path, chunk)

    def unsaved(self) -> list[tuple[str, str]]:
        """The file that lets another triggerer carry on where this one stopped, if it has changed."""
        state = {p: [s.label, s.offset, s.head_left, s.run] for p, s in self._streams.items() if s.offset}
        previous, self._saved = self._saved, json.dumps(state)
        return [] if previous == self._saved else [(self._record, self._saved)]

    async def save(self) -> None:
        with suppress(RemoteError):
            await self._session.write_texts(self.unsaved())

    def _track(self, journal: Journal, index: int, name: str, prefix: str) -> str:
        path, start = log_location(self._folder, journal, index, name)
        if (index, name) in journal.logs:
            path = self._session.backend.backend_path(path)
        stream = self._streams.setdefault(path, _Stream(prefix + name, start, self._head, journal.runs))
        if stream.run != journal.runs and (index, name) in journal.logs and not prefix:
            # The scheduler truncates a script's own log on a requeue.
            stream.offset = min(stream.offset, start)
        stream.run = journal.runs
        return path

    def _show_head(self, path: str, data: bytes, *, final: bool) -> bool:
        """Returns whether there may be more."""
        stream, is_full = self._streams[path], len(data) == _READ_BYTES
        if is_full or not final:
            line_end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            data = data[: line_end or (len(data) if is_full else 0)]
        self._write(stream, data)
        stream.offset += len(data)
        stream.head_left -= len(data)
        if stream.head_left <= 0 and is_full:
            self._log.warning(
                "No more of %s is shown until the job ends. All of it is in %s", stream.label, path
            )
        return is_full

    def _show_tail(self, path: str, chunk: Chunk) -> None:
        stream = self._streams[path]
        if chunk.start > stream.offset:
            left_out = format_memory(chunk.start - stream.offset)
            self._log.warning("%s of %s is left out here; see %s", left_out, stream.label, path)
        self._write(stream, whole_lines(chunk, stream.offset))
        stream.offset = chunk.start + len(chunk.data)

    def _write(self, stream: _Stream, data: bytes) -> None:
        if data:
            prefix = f"[{stream.label}] "
            self._log.info("%s", prefix + readable(data).replace("\n", f"\n{prefix}"))
