"""
The buckets as a file system, with the limits of gcsfuse.

A write reaches the bucket only when its file is closed. Hard links and special files are refused, modes
and times are not kept, and a symbolic link is an object with metadata. Folders are implicit and
can be renamed, and every mode is 777, as under the provider's mount options.
"""

import errno
import itertools
import os
import stat
import threading
from dataclasses import dataclass

import mfusepy

from tests.standins.google.objects import IS_LINK, LINK_TARGET


def fail(code):
    raise mfusepy.FuseOSError(code)


@dataclass
class OpenFile:
    key: str | None
    """None once it has been deleted."""
    data: bytes | bytearray
    dirty: bool = False

    def edit(self):
        if not self.dirty:
            self.data, self.dirty = bytearray(self.data), True
        return self.data


class BucketMount(mfusepy.Operations):
    use_ns = True

    def __init__(self, objects):
        self.objects = objects
        self.ready = threading.Event()
        self._open = {}
        self._handles = itertools.count(1)

    def serve(self, folder):
        uncached = {"attr_timeout": 0, "entry_timeout": 0, "negative_timeout": 0}
        mfusepy.FUSE(self, str(folder), foreground=True, nothreads=True, hard_remove=True, **uncached)

    def init(self, path):
        self.ready.set()

    def _unpublished(self, key):
        return next((file for file in self._open.values() if file.key == key and file.dirty), None)

    def _is_folder(self, key):
        return not key or key in self.objects.buckets or bool(self.objects.list(f"{key}/", limit=1))

    def getattr(self, path, fh=None):
        key = (path or "")[1:]
        stored = self.objects.get(key)
        file = self._open.get(fh) or self._unpublished(key) or stored
        if file is None:
            if not self._is_folder(key):
                fail(errno.ENOENT)
            return {"st_mode": stat.S_IFDIR | 0o777, "st_nlink": 1}
        kind = stat.S_IFLNK if stored and LINK_TARGET in stored.metadata else stat.S_IFREG
        changed = stored.generation * 1000 if stored else 0
        return {"st_mode": kind | 0o777, "st_nlink": 1, "st_size": len(file.data), "st_mtime": changed}

    def readdir(self, path, fh):
        prefix = f"{path[1:]}/"
        names = {key[len(prefix) :].rstrip("/") for key, _ in self.objects.list(prefix, "/")}
        return [".", "..", *sorted(names - {""})]

    def mkdir(self, path, mode):
        self.objects.put(f"{path[1:]}/", b"")

    def rmdir(self, path):
        if any(key != f"{path[1:]}/" for key, _ in self.objects.list(f"{path[1:]}/", limit=2)):
            fail(errno.ENOTEMPTY)
        self.objects.delete(f"{path[1:]}/")

    def _add(self, file):
        handle = next(self._handles)
        self._open[handle] = file
        return handle

    def create(self, path, mode, flags=0):
        return self._add(OpenFile(path[1:], bytearray(), dirty=True))

    def open(self, path, flags):
        source = self._unpublished(path[1:]) or self.objects.get(path[1:]) or fail(errno.ENOENT)
        file = OpenFile(path[1:], bytes(source.data))
        if flags & os.O_TRUNC:
            file.edit().clear()
        return self._add(file)

    def read(self, path, size, offset, fh):
        return bytes(self._open[fh].data[offset : offset + size])

    def write(self, path, data, offset, fh):
        content = self._open[fh].edit()
        content.extend(bytes(max(offset - len(content), 0)))
        content[offset : offset + len(data)] = data
        return len(data)

    def truncate(self, path, length, fh=None):
        handle = fh or self.open(path, os.O_WRONLY)
        content = self._open[handle].edit()
        content[:] = content[:length].ljust(length, b"\0")
        if not fh:
            self.release(path, handle)

    def flush(self, path, fh):
        file = self._open[fh]
        if file.dirty and file.key:
            self.objects.put(file.key, file.data)
            file.dirty = False

    def release(self, path, fh):
        self.flush(path, fh)
        del self._open[fh]

    def _rekey(self, old, new):
        for file in self._open.values():
            if file.key == old:
                file.key = new

    def unlink(self, path):
        self._rekey(path[1:], None)
        self.objects.delete(path[1:])

    def rename(self, old, new):
        if old.split("/")[1] != new.split("/")[1]:
            fail(errno.EXDEV)
        for key in [old[1:], *(key for key, _ in self.objects.list(f"{old[1:]}/"))]:
            moved = new[1:] + key.removeprefix(old[1:])
            if stored := self.objects.get(key):
                self.objects.put(moved, stored.data, stored.metadata)
                self.objects.delete(key)
            self._rekey(key, moved)

    def symlink(self, target, source):
        self.objects.put(target[1:], source.encode(), {LINK_TARGET: source, **IS_LINK})

    def readlink(self, path):
        return self.objects.get(path[1:]).metadata[LINK_TARGET]

    def link(self, target, source):
        fail(errno.ENOTSUP)

    def mknod(self, path, mode, dev):
        fail(errno.ENOTSUP)

    def chmod(self, path, mode):
        pass

    def chown(self, path, uid, gid):
        pass

    def utimens(self, path, times=None):
        pass
