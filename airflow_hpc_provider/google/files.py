"""The half of the Google backend that handles files."""

from __future__ import annotations

import collections
import fnmatch
import functools
import glob
import io
import itertools
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError
from airflow_hpc_provider.google.bucket import Buckets, Entry
from airflow_hpc_provider.google.paths import SCHEME, mounted, split_url, unmounted
from airflow_hpc_provider.jobs.backend import Backend, Chunk, FileStream, Pattern, Span
from airflow_hpc_provider.jobs.layout import JobFolder, digest

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 16
_SMALL_FILE_BYTES = 1024**2
_MARKER_SECONDS = 2.0
_MARKER_LIFE_SECONDS = 86400
_MANIFEST = JobFolder("").manifest
_CONTROL = JobFolder("").file("")


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like ``map``, working a bounded way ahead. Each request takes tens of milliseconds."""
    with ThreadPoolExecutor(_THREADS, "hpc-google") as pool:
        started: collections.deque[Future[_Result]] = collections.deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > 2 * _THREADS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def for_each(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    return list(in_parallel(function, items))


class BucketFiles(Backend):
    file_delay = 0.0

    def __init__(self, buckets: Buckets, work_dir: str | None, marker_seconds: float) -> None:
        self._buckets = buckets
        self._work_dir = work_dir
        self._marker_seconds = min(marker_seconds, _MARKER_SECONDS)
        self._closed = threading.Event()

    @property
    def work_dir(self) -> str:
        if not (self._work_dir or "").startswith(SCHEME):
            raise InvalidArgument(
                'The Google connection needs a folder for its jobs. Add the extra "work_dir": "gs://BUCKET/PATH".'
            )
        return str(self.absolute(str(self._work_dir)))

    def absolute(self, path: str) -> str | None:
        if not re.match(r"/|~|\w+://", path):
            return None
        bucket, name = split_url(unmounted(path))
        return f"{SCHEME}{bucket}{posixpath.normpath('/' + name.lstrip('/')).rstrip('/')}"

    def node_path(self, path: str) -> str:
        return mounted(path)

    def backend_path(self, node_path: str) -> str:
        return unmounted(node_path)

    def read_texts(self, paths: Sequence[str]) -> list[str | None]:
        contents = for_each(self._buckets.read, paths)
        return [None if data is None else data.decode(errors="surrogateescape") for data in contents]

    def read_spans(self, spans: Sequence[Span]) -> list[Chunk]:
        return for_each(self._read_span, spans)

    def _read_span(self, span: Span) -> Chunk:
        start = span.offset
        if not span.limit or not span.path.startswith(SCHEME):
            return Chunk(start, b"")
        if span.from_end and (file := self._buckets.describe(span.path)):
            start = max(start, file.size - span.limit)
        return Chunk(start, self._buckets.read(span.path, start, span.limit) or b"")

    def write_texts(self, files: Mapping[str, str]) -> None:
        for_each(lambda path: self._write_text(path, files[path]), files)

    def _write_text(self, path: str, text: str) -> None:
        folder, control, _ = path.rpartition(_CONTROL)
        if control and not self._buckets.has_folder(JobFolder(folder).control):
            raise RemoteError(f"Could not write {path}: the job's folder is gone.")
        self._buckets.write_bytes(path, text.encode(errors="surrogateescape"))

    def list_folders(self, paths: Sequence[str]) -> list[list[str] | None]:
        return for_each(self._names, paths)

    def _names(self, folder: str) -> list[str] | None:
        names = [entry.url[len(folder) + 1 :] for entry in self._buckets.entries(folder)]
        return [name for name in names if name] if names else None

    def match(self, patterns: Sequence[Pattern]) -> list[list[str]]:
        return for_each(self._match, patterns)

    def _match(self, pattern: Pattern) -> list[str]:
        if self._buckets.resolve(pattern.text):
            return [pattern.text]
        if not pattern.is_glob:
            return []
        bucket, name = split_url(pattern.text)
        *parents, last = name.split("/")
        folders = [SCHEME + bucket]
        for part in parents:
            folders = self._descend(folders, part, to_folders=True)
        return sorted(set(self._descend(folders, last, to_folders=False)))

    def _descend(self, folders: list[str], part: str, to_folders: bool) -> list[str]:
        """One step of a glob, by bash's rules. Only the folders that it passes through are listed."""
        if to_folders and not glob.has_magic(part):
            return [f"{folder}/{part}" for folder in folders]
        if part == "**":
            visible = functools.partial(self._visible_below, to_folders=to_folders)
            below = [url for urls in in_parallel(visible, folders) for url in urls]
            return [*folders, *below] if to_folders else below
        children = functools.partial(self._children, part=part, to_folders=to_folders)
        return [url for urls in in_parallel(children, folders) for url in urls]

    def _visible_below(self, folder: str, to_folders: bool) -> set[str]:
        """As bash's ``**`` does, this enters neither links nor hidden folders."""
        urls: set[str] = set()
        for entry in self._buckets.entries(folder, deep=True):
            names = entry.url[len(folder) + 1 :].split("/")
            if to_folders and not entry.is_folder:
                names.pop()
            visible = list(itertools.takewhile(lambda name: name and name[0] != ".", names))
            urls.update("/".join([folder, *visible[:depth]]) for depth in range(1, len(visible) + 1))
        return urls

    def _children(self, folder: str, part: str, to_folders: bool) -> list[str]:
        start = re.split(r"[*?[]", part)[0]
        entries = self._buckets.entries(real := folder, start=start)
        if not entries and (linked := self._buckets.resolve(folder)) and linked.url != folder:
            entries = self._buckets.entries(real := linked.url, start=start)
        children = []
        for entry in entries:
            name = entry.url[len(real) + 1 :]
            if name and fnmatch.fnmatchcase(name, part) and (part[0] == "." or name[0] != "."):
                target = self._buckets.resolve(entry.link) if entry.link else entry
                if target and (target.is_folder or not to_folders):
                    children.append(f"{folder}/{name}")
        return children

    def fingerprint(self, paths: Sequence[str]) -> list[str | None]:
        return for_each(self._fingerprint, paths)

    def _fingerprint(self, path: str) -> str | None:
        versions = [(name, entry.generation) for name, entry in self._buckets.walk(path)]
        return digest(*versions, length=32) if versions else None

    def remove(self, paths: Sequence[str]) -> None:
        deleted = for_each(self._buckets.delete, paths)
        folders = [path for path, was_file in zip(paths, deleted, strict=True) if not was_file]
        for entries in in_parallel(functools.partial(self._buckets.entries, deep=True), folders):
            for_each(self._buckets.delete, [entry.url + "/" * entry.is_folder for entry in entries])

    def put(self, files: Iterable[FileStream], *, fresh: str, targets: Sequence[str] = ()) -> None:
        """Each object appears whole or not at all. A bucket cannot promise that of a folder."""
        manifests: list[tuple[str, bytes]] = []

        def small_files() -> Iterator[tuple[str, bytes]]:
            for file in files:
                if file.open is None:
                    yield f"{file.path}/", b""
                    continue
                with file.open() as content:
                    if file.path == fresh + _MANIFEST:
                        manifests.append((file.path, content.read()))
                    elif file.size > _SMALL_FILE_BYTES:
                        self._buckets.write(file.path, content, file.size)
                    else:
                        yield file.path, content.read()

        for_each(self._put_small, small_files())
        for_each(self._put_small, manifests)

    def _put_small(self, file: tuple[str, bytes]) -> None:
        # Many tasks make the same folders, and an object takes only one write a second.
        self._buckets.write_bytes(*file, only_if_new=file[0].endswith("/"))

    def get(self, sources: Sequence[str]) -> Iterator[tuple[int, FileStream]]:
        def files() -> Iterator[tuple[int, str, Entry]]:
            for position, found in enumerate(in_parallel(lambda url: list(self._buckets.walk(url)), sources)):
                if not found:
                    raise RemoteError(f"{sources[position]} does not exist.")
                yield from ((position, path, entry) for path, entry in found)

        return in_parallel(self._fetch, files())

    def _fetch(self, file: tuple[int, str, Entry]) -> tuple[int, FileStream]:
        position, path, entry = file
        if entry.is_folder:
            return position, FileStream(path)
        if entry.size > _SMALL_FILE_BYTES:
            return position, FileStream(path, entry.size, 0o644, lambda: self._buckets.open(entry))
        data = self._buckets.open(entry).read()
        return position, FileStream(path, entry.size, 0o644, lambda: io.BytesIO(data))

    def markers(self, folder: str) -> Iterator[list[str]]:
        seen: set[str] = set()
        while not self._closed.is_set():
            files = [entry for entry in self._buckets.entries(folder) if not entry.is_folder]
            names = {entry.url[len(folder) + 1 :] for entry in files}
            yield sorted(names - seen)
            seen = names
            # Nobody removes the markers of a job that nobody waits for.
            oldest = time.time() - _MARKER_LIFE_SECONDS
            for_each(self._buckets.delete, [entry.url for entry in files if entry.written < oldest])
            self._closed.wait(self._marker_seconds)

    def close(self) -> None:
        self._closed.set()
        self._buckets.close()
