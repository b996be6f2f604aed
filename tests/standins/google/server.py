"""The stand-in's process, which ``GoogleStandIn`` starts."""

import datetime
import ipaddress
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.standins.google.batch import Cloud
from tests.standins.google.lab import BUCKETS, Levers
from tests.standins.google.mount import BucketMount
from tests.standins.google.objects import Objects
from tests.standins.google.storage import StorageServer


def self_signed():
    """(key, certificate) for 127.0.0.1, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Batch stand-in")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def main(folder):
    for name in ("buckets", "disks"):
        (folder / name).mkdir()
    objects = Objects(BUCKETS)
    mount = BucketMount(objects)
    in_background(mount.serve, folder / "buckets")
    storage = StorageServer(objects)
    in_background(storage.serve_forever)

    cloud = Cloud(folder / "buckets", folder / "disks", storage)
    key, certificate = self_signed()
    (folder / "certificate.pem").write_bytes(certificate)
    batch = grpc.server(ThreadPoolExecutor(8), [cloud.handler()])
    port = batch.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    batch.start()

    Levers.register("cloud", lambda: cloud)
    Levers.register("objects", lambda: objects)
    levers = Levers(("127.0.0.1", 0), (folder / "password").read_bytes()).get_server()
    if not mount.ready.wait(30):
        sys.exit("Could not mount the buckets. The stand-in needs libfuse 3 and access to /dev/fuse.")
    addresses = {"batch": f"127.0.0.1:{port}", "storage": storage.url, "levers": levers.address[1]}
    (folder / "draft").write_text(json.dumps(addresses))
    (folder / "draft").rename(folder / "addresses.json")
    levers.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
