"""The worker's end of uploads and downloads: its own disk, or object storage."""

from __future__ import annotations

import glob
import hashlib
import io
import os
import posixpath
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from airflow_hpc_provider.exceptions import HpcError, StagingFailed
from airflow_hpc_provider.jobs.backend import FileStream
from airflow_hpc_provider.staging.transfers import is_url

_COPY_BYTES = 1 << 20
_NO_NAMES = frozenset({"", ".", ".."})


@contextmanager
def _naming(action: str) -> Iterator[None]:
    try:
        yield
    except HpcError:
        raise
    except Exception as error:
        # Each object store's client has errors of its own.
        raise StagingFailed(f"Could not {action}: {error}") from error


class WorkerFiles:
    def __init__(self, base: str, open_url: Callable[[str], Any]) -> None:
        """Relative paths start at ``base``. ``open_url`` gives an object that behaves like a ``Path``."""
        self._base, self._open_url = base, open_url

    def absolute(self, path: str, *, is_glob: bool = False) -> str:
        if is_url(path):
            return path
        base = glob.escape(self._base) if is_glob else self._base
        return str(Path(base, os.path.expanduser(path) if path.partition("/")[0] == "~" else path))

    def _path(self, path: str) -> Any:
        return self._open_url(path) if is_url(path) else Path(path)

    def match(self, pattern: str, *, is_glob: bool) -> list[str]:
        with _naming(f"look for {pattern}"):
            if not (is_glob and is_url(pattern)) and self._path(pattern).exists():
                return [pattern]
            if not is_glob:
                return []
            if not is_url(pattern):
                return sorted(path.rstrip("/") for path in glob.glob(pattern, recursive=True))
            root = re.split(r"[*?\[]", pattern, maxsplit=1)[0].rpartition("/")[0]
            folder = self._path(root)
            found = folder.glob(pattern[len(root) + 1 :])
            return sorted(f"{root}/{posixpath.relpath(path.path, folder.path)}" for path in found)

    def read(self, source: str, target: str) -> Iterator[FileStream]:
        """A file, or a folder and all that it holds, under the path ``target``. Links are followed."""
        with _naming(f"read {source}"):
            yield from (self._read_url if is_url(source) else _read_local)(source, target)

    def _read_url(self, source: str, target: str) -> Iterator[FileStream]:
        path = self._path(source)
        if not path.is_dir():
            yield FileStream(target, path.size(), 0o644, partial(self._open, source))
            return
        yield FileStream(target)
        for name in sorted(entry.name for entry in path.iterdir() if entry != path):
            yield from self._read_url(f"{source}/{name}", f"{target}/{name}")

    def _open(self, source: str) -> Any:
        with _naming(f"read {source}"):
            return self._path(source).open("rb")

    def digest(self, source: str) -> str:
        whole = hashlib.sha256()
        for file in self.read(source, ""):
            whole.update(f"{file.path}\0{file.size}\0".encode(errors="surrogateescape"))
            if file.open:
                with file.open() as stream:
                    while piece := stream.read(_COPY_BYTES):
                        whole.update(piece)
        return whole.hexdigest()

    def write(self, files: Iterable[tuple[int, FileStream]], targets: Sequence[str]) -> None:
        """
        Everything arrives under a hidden name, and is renamed only once the whole transfer has ended well.
        """
        hidden = f".hpc-partial.{secrets.token_hex(6)}"
        landings: list[tuple[str, str]] = []
        try:
            for position, members in groupby(files, itemgetter(0)):
                target = targets[position].removeprefix("file://")
                arrival = f"{posixpath.dirname(target)}/{hidden}.{position}"
                with _naming(f"write {target}"):
                    if not is_url(target):
                        os.makedirs(posixpath.dirname(target), exist_ok=True)
                        landings.append((arrival, target))
                    for inside, file in _checked(members, target):
                        if not is_url(target):
                            _write_local(arrival + inside, file)
                        elif file.open:
                            # Object storage has no folders to rename, so each object lands by itself.
                            landings.append((target + inside + hidden, target + inside))
                            _copy(file, self._path(landings[-1][0]).open("wb"))
            while landings:
                with _naming(f"write {landings[-1][1]}"):
                    self._land(*landings[-1])
                landings.pop()
        finally:
            for arrival, _ in landings:
                with suppress(Exception):
                    shutil.rmtree(arrival) if os.path.isdir(arrival) else self._path(arrival).unlink()

    def _land(self, arrival: str, target: str) -> None:
        """A folder that lands on an existing one is merged into it, so that nothing there is lost."""
        if is_url(target):
            arrived = self._path(arrival)
            arrived.fs.cp_file(arrived.path, self._path(target).path)
            arrived.fs.rm_file(arrived.path)
        elif not os.path.isdir(target):
            os.replace(arrival, target)
        elif not os.path.isdir(arrival):
            raise IsADirectoryError("it is a folder; end the target with / to put the file inside it")
        else:
            for name in os.listdir(arrival):
                # A link in the existing folder could lead outside it.
                if os.path.islink(inside := f"{target}/{name}"):
                    os.unlink(inside)
                self._land(f"{arrival}/{name}", inside)
            os.rmdir(arrival)


def _checked(members: Iterable[tuple[int, FileStream]], target: str) -> Iterator[tuple[str, FileStream]]:
    """Each file with what to append to its target. A job's own files hold its secrets, and stay behind."""
    for _, file in members:
        parts = file.path.split("/")
        if file.path and not _NO_NAMES.isdisjoint(parts):
            raise StagingFailed(f"The cluster sent {file.path!r}, which would lie outside {target}.")
        if ".hpc" not in parts:
            yield file.path and f"/{file.path}", file


def _read_local(source: str, target: str) -> Iterator[FileStream]:
    facts = os.stat(source)
    if stat.S_ISREG(facts.st_mode):
        yield FileStream(target, facts.st_size, facts.st_mode & 0o777 | 0o600, partial(_open_local, source))
    elif stat.S_ISDIR(facts.st_mode):
        yield FileStream(target)
        for name in sorted(os.listdir(source)):
            yield from _read_local(f"{source}/{name}", f"{target}/{name}")
    else:
        raise OSError(f"{source} is neither a file nor a folder")


def _open_local(path: str) -> IO[bytes]:
    try:
        return io.FileIO(path)
    except OSError as error:
        raise StagingFailed(f"Could not read {path}: {error.strerror}") from error


def _write_local(path: str, file: FileStream) -> None:
    if file.open is None:
        os.makedirs(path, exist_ok=True)
    else:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode & 0o777 | 0o600)
        _copy(file, io.BufferedWriter(io.FileIO(descriptor, "w")))


def _copy(file: FileStream, output: IO[bytes]) -> None:
    assert file.open
    with output, file.open() as stream:
        shutil.copyfileobj(stream, output, _COPY_BYTES)
