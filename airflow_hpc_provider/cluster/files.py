"""A cluster's files, reached through a transport."""

from __future__ import annotations

import base64
import io
import posixpath
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.cluster.archive import receive_archive, send_archive
from airflow_hpc_provider.cluster.shell import ShellPool, decode
from airflow_hpc_provider.cluster.transports.base import Process, Transport
from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument, RemoteError, Unreachable
from airflow_hpc_provider.jobs.backend import Backend, Chunk, FileStream, Pattern, Span
from airflow_hpc_provider.jobs.shell import join, quote
from airflow_hpc_provider.staging.transfers import is_url, parents

_FILE_SECONDS = 60
_SLOW_FILE_SECONDS = 900
# The listener speaks every ten seconds.
_LISTENER_SECONDS = 35
# bash takes time in proportion to the square of a function's arguments to shift through them.
_WORDS_PER_CALL = 1000


class ClusterFiles(Backend):
    """The file half of a cluster backend."""

    def __init__(self, transport: Transport, work_dir: str) -> None:
        self._transport = transport
        self._given_work_dir = work_dir
        self._functions = wrapper.source("files.sh") + wrapper.source("login.sh")
        self._files = ShellPool(self._start, self._functions, size=2)
        self._starting = threading.Lock()
        self._refusal: AccessDenied | None = None
        self._closed = self._has_logged_in = False

    def _start(self, script: str, *, login: bool = False) -> Process:
        # At first one at a time, so that a wrong password is tried once rather than once per thread.
        with nullcontext() if self._has_logged_in else self._starting:
            if self._closed:
                raise Unreachable("The connection has been closed.")
            if self._refusal:
                raise AccessDenied(str(self._refusal))
            try:
                process = self._transport.start(script, login=login)
            except AccessDenied as refusal:
                self._refusal = refusal
                raise
            self._has_logged_in = True
            return process

    def close(self) -> None:
        self._closed = True
        self._transport.close()

    def _call(self, function: str, words: Sequence[str], timeout: float = _FILE_SECONDS) -> list[bytes]:
        if not words:
            return []
        calls = (
            f"{function} {join(words[start : start + _WORDS_PER_CALL])} || exit"
            for start in range(0, len(words), _WORDS_PER_CALL)
        )
        reply = self._files.run("\n".join(calls), timeout)
        if reply.status:
            raise RemoteError(reply.stderr.strip() or f"{function} ended with status {reply.status}")
        return reply.stdout.split(b"\0")[:-1]

    def _optional(
        self, function: str, paths: Sequence[str], timeout: float = _FILE_SECONDS
    ) -> list[str | None]:
        return [
            None if reply == b"-" else decode(reply[1:]) for reply in self._call(function, paths, timeout)
        ]

    @cached_property
    def _home(self) -> str:
        return decode(self._files.run('printf %s "${HOME:-$PWD}"', _FILE_SECONDS).stdout).rstrip("/")

    @cached_property
    def work_dir(self) -> str:
        if "$" in self._given_work_dir:
            raise InvalidArgument(
                f"work_dir is {self._given_work_dir!r}, but variables are not expanded there. Write the path "
                "in full, or start it with ~."
            )
        return self.absolute(self._given_work_dir) or posixpath.normpath(
            f"{self._home}/{self._given_work_dir}"
        )

    def absolute(self, path: str) -> str | None:
        if is_url(path):
            raise InvalidArgument(
                f"{path} is a URL, which a job on {self.name} cannot reach. Only the source of an upload and "
                "the target of a download may be one."
            )
        if path == "~" or path.startswith("~/"):
            path = self._home + path[1:]
        # ".." is left to the cluster, since it may follow a link.
        return (
            "/" + "/".join(p for p in path.split("/") if p not in {"", "."}) if path.startswith("/") else None
        )

    def read_texts(self, paths: Sequence[str]) -> list[str | None]:
        return self._optional("read_texts", paths)

    def read_spans(self, spans: Sequence[Span]) -> list[Chunk]:
        words = [word for s in spans for word in (s.path, str(s.offset), str(s.limit), "1" * s.from_end)]
        replies = (reply.partition(b" ") for reply in self._call("read_spans", words))
        return [Chunk(int(start), base64.b64decode(data)) for start, _, data in replies]

    def write_texts(self, files: Mapping[str, str]) -> None:
        self._call("write_texts", list(chain.from_iterable(files.items())))

    def list_folders(self, paths: Sequence[str]) -> list[list[str] | None]:
        listings = self._optional("list_folders", paths)
        return [None if names is None else [name for name in names.split("/") if name] for names in listings]

    def match(self, patterns: Sequence[Pattern]) -> list[list[str]]:
        # bash would read a backslash in a pattern as an escape.
        words = [
            word
            for text, is_glob in patterns
            for word in ((text.replace("\\", "[\\\\]"), "g") if is_glob else (text, ""))
        ]
        matches: list[list[str]] = [[]]
        for path in self._call("match_patterns", words, _SLOW_FILE_SECONDS):
            if path:
                matches[-1].append(decode(path))
            else:
                matches.append([])
        return [sorted(found) for found in matches[:-1]]

    def fingerprint(self, paths: Sequence[str]) -> list[str | None]:
        return self._optional("fingerprints", paths, _SLOW_FILE_SECONDS)

    def remove(self, paths: Sequence[str]) -> None:
        self._call("remove_paths", paths, _SLOW_FILE_SECONDS)

    def are_links(self, paths: Sequence[str]) -> list[bool]:
        return [reply == b"1" for reply in self._call("are_links", paths)]

    def remove_empty(self, paths: Sequence[str]) -> None:
        self._call("remove_empty", paths)

    def put(self, files: Iterable[FileStream], *, fresh: str, targets: Sequence[str] = ()) -> None:
        hidden_name, whole = f".hpc-partial.{secrets.token_hex(6)}", set(targets)

        def hide(file: FileStream) -> FileStream:
            if not whole or not (
                target := next((p for p in (file.path, *parents(file.path)) if p in whole), None)
            ):
                return file
            parent = posixpath.dirname(target)
            return replace(file, path=f"{parent}/{hidden_name}{file.path[len(parent) :]}")

        folders = sorted({posixpath.dirname(target) for target in targets})
        words = [fresh, *(word for folder in folders for word in (f"{folder}/{hidden_name}", folder))]
        receipt = FileStream(f"{fresh}/.hpc-received", 0, 0o600, io.BytesIO)
        # A folder such as a workdir may exist already as a link, which tar would replace.
        files, existing = map(hide, files), [fresh]
        while (first := next(files, None)) and not first.open and first.mode == 0o777:
            existing.append(first.path)
        script = f"{self._functions}\nmkdir -p -- {join(existing)} && receive_files {join(words)}"
        with closing(self._start(script)) as process:
            send_archive(process, chain([first] if first else [], files, [receipt]))

    def get(self, sources: Sequence[str]) -> Iterator[tuple[int, FileStream]]:
        tar = "tar -cPhf - -b 256 --format=gnu --hard-dereference --exclude=.hpc --no-unquote --null -T -"
        with closing(self._start(f"printf '%s\\0' {join(sources)} | {tar}")) as process:
            yield from receive_archive(process, sources)

    def markers(self, folder: str) -> Iterator[list[str]]:
        with closing(self._start(f"{self._functions}\nlisten {quote(folder)}")) as process:
            pending, names = b"", []
            while data := process.read(1 << 16, _LISTENER_SECONDS):
                *lines, pending = (pending + data).split(b"\n")
                names += [decode(line) for line in lines if line]
                if b"" in lines:
                    yield names
                    names = []
