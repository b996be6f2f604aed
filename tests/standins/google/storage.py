"""
The part of Cloud Storage's JSON API that the provider uses.

``gcp-storage-emulator`` ignores the precondition that makes a claim exclusive, and its objects cannot be
mounted. The bucket tests run against both, which keeps this one honest.
"""

import base64
import json
import re
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from tests.standins.google.objects import AFTER_ALL, PreconditionFailed

PAGE_SIZE = 1000
ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?")


def describe(key, stored):
    bucket, _, name = key.partition("/")
    return {
        "bucket": bucket,
        "name": name,
        "size": str(len(stored.data)),
        "generation": str(stored.generation),
        "crc32c": base64.b64encode(google_crc32c.Checksum(stored.data).digest()).decode(),
        "updated": datetime.fromtimestamp(stored.generation / 1e6, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "metadata": stored.metadata,
    }


class StorageServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, objects):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects = objects
        self.uploads = {}
        self.failure = None
        """An HTTP status to answer everything with."""
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content_Type": "application/json", **headers}
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, message):
        self.answer(status, {"error": {"code": status, "message": message}})

    def serve(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, about_objects, name = ROUTE.fullmatch(url.path).groups()
        if self.server.failure:
            return self.refuse(self.server.failure, "The test asked for this failure.")
        if bucket not in self.server.objects.buckets:
            return self.refuse(404, "The specified bucket does not exist.")
        if not about_objects:
            return self.answer(200, {"name": bucket, "location": "US"})
        if name:
            return self.serve_object(f"{bucket}/{unquote(name)}", query)
        if self.command == "GET":
            return self.list_objects(bucket, query)
        return self.upload(bucket, query, body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def serve_object(self, key, query):
        stored = self.server.objects.get(key)
        if stored is None or int(query.get("generation", stored.generation)) != stored.generation:
            return self.refuse(404, f"No such object: {key}")
        if self.command == "DELETE":
            self.server.objects.delete(key)
            return self.answer(204)
        if query.get("alt") != "media":
            return self.answer(200, describe(key, stored))
        headers = {"X_Goog_Generation": stored.generation}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            checksum = describe(key, stored)["crc32c"]
            return self.answer(200, stored.data, X_Goog_Hash=f"crc32c={checksum}", **headers)
        size = len(stored.data)
        first = int(span[1]) if span[1] else max(size - int(span[2]), 0)
        last = min(int(span[2]), size - 1) if span[1] and span[2] else size - 1
        if first >= size:
            return self.refuse(416, "The requested range cannot be satisfied.")
        headers["Content_Range"] = f"bytes {first}-{last}/{size}"
        return self.answer(206, stored.data[first : last + 1], **headers)

    def list_objects(self, bucket, query):
        limit = min(int(query.get("maxResults", PAGE_SIZE)), PAGE_SIZE)
        prefix = f"{bucket}/{query.get('prefix', '')}"
        found = self.server.objects.list(prefix, query.get("delimiter"), query.get("pageToken", ""), limit)
        page = {
            "items": [describe(key, stored) for key, stored in found if stored],
            "prefixes": [key.partition("/")[2] for key, stored in found if not stored],
        }
        if len(found) == limit:
            key, stored = found[-1]
            page["nextPageToken"] = key if stored else key + AFTER_ALL
        self.answer(200, page)

    def upload(self, bucket, query, body):
        if query["uploadType"] == "multipart":
            boundary = b"--" + self.headers.get_param("boundary").encode()
            resource, data = (part.split(b"\r\n\r\n", 1)[1][:-2] for part in body.split(boundary)[1:3])
            return self.store(bucket, json.loads(resource), data, query)
        if "upload_id" not in query:
            upload_id = uuid.uuid4().hex
            self.server.uploads[upload_id] = json.loads(body), bytearray()
            return self.answer(200, Location=f"{self.server.url}{self.path}&upload_id={upload_id}")
        resource, data = self.server.uploads[query["upload_id"]]
        data += body
        if self.headers["Content-Range"].rpartition("/")[2] != str(len(data)):
            return self.answer(308, Range=f"bytes=0-{len(data) - 1}")
        del self.server.uploads[query["upload_id"]]
        return self.store(bucket, resource, data, query)

    def store(self, bucket, resource, data, query):
        if re.search(r"[\r\n]", resource["name"]):
            return self.refuse(400, "Disallowed unicode characters present in object name")
        key = f"{bucket}/{resource['name']}"
        generation = int(query["ifGenerationMatch"]) if "ifGenerationMatch" in query else None
        try:
            stored = self.server.objects.put(key, data, resource.get("metadata"), generation)
        except PreconditionFailed:
            return self.refuse(412, "At least one of the pre-conditions you specified did not hold.")
        return self.answer(200, describe(key, stored))
