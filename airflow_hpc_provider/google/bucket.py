"""Single objects in Cloud Storage, seen as the files, folders and links that gcsfuse makes of them."""

from __future__ import annotations

import contextlib
import io
import posixpath
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from google.api_core.exceptions import NotFound, PreconditionFailed, RequestRangeNotSatisfiable
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Blob, Client  # type: ignore[import-untyped]
from google.cloud.storage.retry import DEFAULT_RETRY  # type: ignore[import-untyped]
from requests.adapters import HTTPAdapter

from airflow_hpc_provider.exceptions import RemoteError
from airflow_hpc_provider.google.errors import translated
from airflow_hpc_provider.google.paths import SCHEME, mounted, split_url, unmounted

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

_CHUNK_BYTES = 32 * 1024**2
_CONNECTIONS = 32
_MOST_LINKS = 20
_RETRY = DEFAULT_RETRY.with_timeout(30)


class Entry(NamedTuple):
    url: str
    size: int = 0
    generation: int | None = None
    """None for a folder."""
    link: str | None = None
    """Where a symbolic link leads: a URL, or a path that only a VM had."""
    written: float = 0

    @property
    def is_folder(self) -> bool:
        return self.generation is None


def _entry(blob: Blob) -> Entry:
    url = f"{SCHEME}{blob.bucket.name}/{blob.name}"
    if url.endswith("/"):
        return Entry(url[:-1])
    metadata = blob.metadata or {}
    target = metadata.get("gcsfuse_symlink_target")
    # Google's transfer tools write only this newer form, which gcsfuse also follows.
    if not target and metadata.get("goog-reserved-file-is-symlink") == "true":
        target = blob.download_as_text(retry=_RETRY)
    if target:
        target = unmounted(posixpath.normpath(posixpath.join(posixpath.dirname(mounted(url)), target)))
    return Entry(url, blob.size, blob.generation, target, blob.updated.timestamp())


class Buckets:
    """Each method makes one request, or one per page, unless it follows links."""

    def __init__(self, credentials: Credentials, endpoint: str | None) -> None:
        session = AuthorizedSession(credentials)  # type: ignore[no-untyped-call]
        for scheme in ("https://", "http://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
        self._client = Client(None, credentials, _http=session, client_options={"api_endpoint": endpoint})

    def close(self) -> None:
        self._client.close()

    def _blob(self, url: str, **options: Any) -> Blob:
        bucket, name = split_url(url)
        return self._client.bucket(bucket).blob(name, **options)

    def read(self, url: str, start: int = 0, limit: int = 0, generation: int | None = None) -> bytes | None:
        """None if there is no such object."""
        span = {"start": start, "end": start + limit - 1, "checksum": None} if limit else {}
        blob = self._blob(url, generation=generation)
        with translated(f"read {url}"):
            try:
                return bytes(blob.download_as_bytes(raw_download=True, retry=_RETRY, **span))
            except RequestRangeNotSatisfiable:
                return b""
            except NotFound:
                return None

    def open(self, file: Entry) -> IO[bytes]:
        return io.BufferedReader(_Download(self, file), min(file.size, _CHUNK_BYTES) or 1)

    def write(self, url: str, content: IO[bytes], size: int, *, only_if_new: bool = False) -> bool:
        """False if ``only_if_new`` kept it from being written."""
        blob = self._blob(url, chunk_size=_CHUNK_BYTES)
        with translated(f"write {url}"):
            try:
                blob.upload_from_file(
                    content, size=size, if_generation_match=0 if only_if_new else None, retry=_RETRY
                )
            except PreconditionFailed:
                return False
        return True

    def write_bytes(self, url: str, data: bytes, *, only_if_new: bool = False) -> bool:
        return self.write(url, io.BytesIO(data), len(data), only_if_new=only_if_new)

    def delete(self, url: str) -> bool:
        with translated(f"delete {url}"), contextlib.suppress(NotFound):
            self._blob(url).delete(retry=_RETRY)
            return True
        return False

    def entries(
        self, folder: str, *, deep: bool = False, start: str = "", limit: int | None = None
    ) -> list[Entry]:
        """What is in a folder with a name that begins with ``start``. The folder itself may be among them."""
        bucket, prefix = split_url(f"{folder}/{start}")
        with translated(f"list {folder}"), contextlib.suppress(NotFound):
            pages = self._client.list_blobs(
                bucket, prefix=prefix, delimiter=None if deep else "/", max_results=limit, retry=_RETRY
            )
            files = [_entry(blob) for blob in pages]
            folders = [Entry(f"{SCHEME}{bucket}/{name[:-1]}") for name in pages.prefixes]
            return sorted(files + folders, key=lambda entry: entry.url)
        return []

    def describe(self, url: str) -> Entry | None:
        """The object of exactly this name."""
        bucket, name = split_url(url)
        with translated(f"look up {url}"):
            blob = self._client.bucket(bucket).get_blob(name, retry=_RETRY) if name else None
            return _entry(blob) if blob else None

    def has_folder(self, url: str) -> bool:
        return bool(self.entries(url, deep=True, limit=1))

    def resolve(self, url: str) -> Entry | None:
        """The file or folder that a job would find at ``url``, following links."""
        for _ in range(_MOST_LINKS):
            if not url.startswith(SCHEME):
                break
            if entry := self.describe(url):
                if not entry.link:
                    return entry
                url = entry.link
            elif self.has_folder(url):
                return Entry(url)
            else:
                url = self._through_linked_parent(url)
        return None

    def _through_linked_parent(self, url: str) -> str:
        parent = url
        while split_url(parent)[1]:
            parent = parent.rpartition("/")[0]
            if entry := self.describe(parent):
                return entry.link + url.removeprefix(parent) if entry.link else ""
            if self.has_folder(parent):
                break
        return ""

    def walk(self, url: str, links: int = 0) -> Iterator[tuple[str, Entry]]:
        """What is at and under ``url``, by relative path, following links. A dangling one is passed over."""
        if links > _MOST_LINKS:
            raise RemoteError(f"The links under {url} form a loop.")
        if (top := self.resolve(url)) is None:
            return
        yield "", top
        for entry in self.entries(top.url, deep=True) if top.is_folder else ():
            path = entry.url[len(top.url) + 1 :]
            if path and {"", ".", ".."} & set(path.split("/")):
                raise RemoteError(
                    f"No file can have the name of the object {entry.url}. Rename or delete it."
                )
            if entry.link:
                for inner, target in self.walk(entry.link, links + 1):
                    yield posixpath.join(path, inner).rstrip("/"), target
            elif path:
                yield path, entry


class _Download(io.RawIOBase):
    """Reads one generation of an object, so that a change in mid-transfer is an error and not a mixture."""

    def __init__(self, buckets: Buckets, file: Entry) -> None:
        self._buckets = buckets
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (wanted := min(len(buffer), self._file.size - self._position)):
            return 0
        if not (data := self._buckets.read(self._file.url, self._position, wanted, self._file.generation)):
            raise RemoteError(f"{self._file.url} was replaced or deleted while it was being read.")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(min(self._file.size, _CHUNK_BYTES)), b""))
