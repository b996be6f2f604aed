"""Files to and from a cluster as one tar stream, in constant memory."""

from __future__ import annotations

import io
import struct
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, cast

from airflow_hpc_provider.cluster.shell import decode
from airflow_hpc_provider.cluster.transports.base import Process
from airflow_hpc_provider.exceptions import RemoteError, StagingFailed
from airflow_hpc_provider.jobs.backend import FileStream

SILENCE_SECONDS = 600
_BUFFER_BYTES = 1 << 20
# Small enough that the other end unpacks while we still read.
_SEND_BYTES = 1 << 18
_HEADER = struct.Struct("100s 7s 17x 12s 20x c 100x 8s 247x")


class _Pipe(io.RawIOBase):
    def __init__(self, process: Process) -> None:
        self._process = process

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._process.read(len(buffer), SILENCE_SECONDS)
        buffer[: len(data)] = data
        return len(data)


class _Member(io.RawIOBase):
    """One file's share of the stream."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self.left = stream, size

    def read(self, size: int = -1) -> bytes:
        wanted = self.left if size < 0 else min(size, self.left)
        if len(data := self._stream.read(wanted)) < wanted:
            raise RemoteError("The archive from the cluster ended in the middle of a file.")
        self.left -= wanted
        return data


def send_archive(process: Process, files: Iterable[FileStream]) -> None:
    pending = bytearray()
    # If the other end stops reading, its own message says why.
    with suppress(BrokenPipeError):
        for piece in _archive(files):
            pending += piece
            if len(pending) >= _SEND_BYTES:
                process.write(bytes(pending), SILENCE_SECONDS)
                pending.clear()
        process.write(bytes(pending), SILENCE_SECONDS)
        process.close_input()
    check_exit(process)


def _archive(files: Iterable[FileStream]) -> Iterator[bytes]:
    for file in files:
        header = tarfile.TarInfo(file.path)
        header.size, header.mode = file.size, file.mode
        header.type = tarfile.REGTYPE if file.open else tarfile.DIRTYPE
        yield header.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
        if file.open:
            with file.open() as stream:
                left = file.size
                while left and (piece := stream.read(min(left, _BUFFER_BYTES))):
                    left -= len(piece)
                    yield piece
                if left or stream.read(1):
                    raise StagingFailed(
                        f"The source of {file.path} changed size while it was being uploaded."
                    )
            yield bytes(-file.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def receive_archive(process: Process, sources: Sequence[str]) -> Iterator[tuple[int, FileStream]]:
    """The members must be ``sources`` in order, each followed by what it holds."""
    stream = io.BufferedReader(_Pipe(process), _BUFFER_BYTES)
    position, previous_was_folder, seen = -1, False, set[str]()
    try:
        for name, mode, size, kind in _headers(stream):
            is_folder = kind == tarfile.DIRTYPE
            relative = name.removeprefix(sources[position]) if previous_was_folder else name
            is_inside = (
                previous_was_folder and relative.startswith("/") and relative != name and name not in seen
            )
            if not is_inside:
                position, relative, previous_was_folder, seen = position + 1, "", is_folder, set()
                if position == len(sources) or name != sources[position]:
                    raise tarfile.ReadError(f"{name} was not asked for")
            # A later source may lie inside this one, and then comes twice.
            if position + 1 < len(sources) and name == sources[position + 1] and is_inside:
                seen.add(name)
            if not (is_folder or kind == tarfile.REGTYPE):
                raise StagingFailed(f"{name} is neither a file nor a folder, so it cannot be downloaded.")
            member = _Member(stream, size)
            opener = None if is_folder else lambda member=member: cast("IO[bytes]", member)
            yield position, FileStream(relative[1:], size, mode, opener)
            while member.left:
                member.read(_BUFFER_BYTES)
            stream.read(-size % tarfile.BLOCKSIZE)
    except tarfile.TarError as error:
        # tar passes over a file that it cannot read, and says so when it ends.
        while stream.read(_BUFFER_BYTES):
            pass
        check_exit(process)
        raise RemoteError(f"The archive from the cluster is damaged: {error}") from None
    stream.read()
    check_exit(process)
    if position != len(sources) - 1:
        raise RemoteError(f"{sources[position + 1]} did not arrive.")


def _headers(stream: IO[bytes]) -> Iterator[tuple[str, int, int, bytes]]:
    """
    Each member's name, mode, size and type.

    ``tarfile`` keeps every header in memory, and takes as long to read one as we do to write a small file.
    """
    long_name = None
    while any(block := stream.read(tarfile.BLOCKSIZE)):
        try:
            name, mode, size, kind, magic = _HEADER.unpack(block)
            # From 8 GB on, a size is in binary.
            size = int.from_bytes(size[1:]) if size[0] & 0x80 else int(size[:11], 8)
            mode = int(mode, 8)
        except (struct.error, ValueError) as error:
            raise tarfile.ReadError(error) from None
        if magic != tarfile.GNU_MAGIC:
            raise tarfile.ReadError("a header is not GNU tar's")
        if kind == tarfile.GNUTYPE_LONGNAME:
            long_name = stream.read(min(size + -size % tarfile.BLOCKSIZE, _BUFFER_BYTES))
            continue
        yield decode((long_name or name).partition(b"\0")[0]).rstrip("/"), mode, size, kind
        long_name = None


def check_exit(process: Process) -> None:
    status, stderr = process.wait(SILENCE_SECONDS)
    if status:
        raise RemoteError(stderr.strip() or f"The transfer ended with status {status}.")
