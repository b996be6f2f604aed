"""The objects of all buckets, in memory, under keys of the form ``BUCKET/NAME``."""

import bisect
import itertools
import posixpath
import threading
import time
from dataclasses import dataclass, field

AFTER_ALL = "\U0010ffff"
LINK_TARGET = "gcsfuse_symlink_target"
IS_LINK = {"goog-reserved-file-is-symlink": "true"}


class PreconditionFailed(Exception):
    pass


@dataclass(frozen=True)
class StoredObject:
    data: bytes
    generation: int
    metadata: dict = field(default_factory=dict)


class Objects:
    def __init__(self, buckets):
        self.buckets = set(buckets)
        self._objects = {}
        self._keys = []
        self._lock = threading.RLock()
        self._generation = 0

    def get(self, key):
        return self._objects.get(key)

    def follow(self, key):
        """The object at the end of any links."""
        while (stored := self.get(key)) and (target := stored.metadata.get(LINK_TARGET)):
            key = posixpath.normpath(posixpath.join(posixpath.dirname(key), target)).removeprefix(
                "/mnt/disks/"
            )
        return stored

    def put(self, key, data, metadata=None, if_generation=None):
        with self._lock:
            old = self._objects.get(key)
            if if_generation is not None and if_generation != (old.generation if old else 0):
                raise PreconditionFailed(key)
            if old is None:
                bisect.insort(self._keys, key)
            self._generation = max(self._generation + 1, time.time_ns() // 1000)
            self._objects[key] = StoredObject(bytes(data), self._generation, metadata or {})
            return self._objects[key]

    def delete(self, key):
        with self._lock:
            if self._objects.pop(key, None) is None:
                return False
            del self._keys[bisect.bisect_left(self._keys, key)]
            return True

    def list(self, prefix, delimiter="", after="", limit=None):
        """Sorted (key, object) pairs. A group of keys that the delimiter folds has no object."""
        with self._lock:
            return list(itertools.islice(self._walk(prefix, delimiter, after), limit))

    def _walk(self, prefix, delimiter, after):
        position = max(bisect.bisect_left(self._keys, prefix), bisect.bisect_right(self._keys, after))
        while position < len(self._keys) and (key := self._keys[position]).startswith(prefix):
            if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
                yield key[: end + 1], None
                position = bisect.bisect_left(self._keys, key[: end + 1] + AFTER_ALL)
            else:
                yield key, self._objects[key]
                position += 1
