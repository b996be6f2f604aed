"""Uploads and downloads through a real tar."""

import io
import os
import tarfile
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.backend import ClusterBackend
from airflow_hpc_provider.cluster.schedulers.local import Local
from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.exceptions import HpcError, RemoteError, StagingFailed
from airflow_hpc_provider.jobs.backend import FileStream, Pattern
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles

PIECES = [*" \t\n'\"\\$*?[]%-;é日", "$(id)", "x" * 60]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
worker = WorkerFiles("/", None)


@pytest.fixture(scope="module")
def backend():
    with ClusterBackend(Local, open_transport(None, None, None, None, {}), {}, "") as backend:
        yield backend


def answering(command, folder, monkeypatch):
    """A backend on which ``command`` takes the place of tar."""
    (folder / "tar").write_text(f"#!/bin/sh\n{command}\n")
    (folder / "tar").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return ClusterBackend(Local, open_transport(None, None, None, None, {}), {}, "")


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(names, st.dictionaries(names, st.binary(max_size=600), max_size=4))
def test_any_names_make_the_round_trip(backend, tmp_path_factory, top, files):
    base = tmp_path_factory.mktemp("trip")
    (base / "here/empty").mkdir(parents=True)
    for name, data in files.items():
        (base / "here" / name).write_bytes(data)
    there = f"{base}/there/{top}"

    backend.put(worker.read(f"{base}/here", there), fresh=f"{base}/job", targets=[there])
    worker.write(backend.get([there]), [f"{base}/back"])

    assert tree(base / "back") == tree(base / "here")
    assert os.listdir(base / "there") == [top]
    assert backend.match([Pattern(f"{base}/there/*", True), Pattern(there, False)]) == [[there]] * 2


def test_a_source_inside_an_earlier_one_arrives_twice(backend, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").write_text("f")
    sources = [f"{tmp_path}/d", f"{tmp_path}/d/f", f"{tmp_path}/d/f", f"{tmp_path}/d"]

    worker.write(backend.get(sources), [f"{tmp_path}/out/{number}" for number in range(4)])

    assert tree(tmp_path / "out") == {"0": False, "0/f": b"f", "1": b"f", "2": b"f", "3": False, "3/f": b"f"}


def test_a_folder_is_merged_into_an_existing_one_without_following_its_links(backend, tmp_path):
    for folder in ("result/sub", "target", "outside"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "result/sub/new").write_text("new")
    (tmp_path / "target/mine").write_text("mine")
    (tmp_path / "target/sub").symlink_to(tmp_path / "outside")

    worker.write(backend.get([f"{tmp_path}/result"]), [f"{tmp_path}/target"])

    assert tree(tmp_path / "target") == {"mine": b"mine", "sub": False, "sub/new": b"new"}
    assert tree(tmp_path / "outside") == {}


def test_a_download_that_fails_halfway_changes_no_target(backend, tmp_path):
    (tmp_path / "good").write_text("new")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").write_text("old")

    with pytest.raises(RemoteError, match="gone"):
        worker.write(
            backend.get([f"{tmp_path}/good", f"{tmp_path}/gone"]), [f"{tmp_path}/out/{n}" for n in "ab"]
        )

    assert tree(tmp_path / "out") == {"a": b"old"}


def test_an_upload_that_fails_halfway_changes_no_target(backend, tmp_path):
    (tmp_path / "a").write_text("old")
    whole = FileStream(f"{tmp_path}/a", 3 << 20, 0o644, lambda: io.BytesIO(bytes(3 << 20)))
    shrunk = FileStream(f"{tmp_path}/b", 9, 0o644, io.BytesIO)

    with pytest.raises(StagingFailed, match="changed size"):
        backend.put([whole, shrunk], fresh=f"{tmp_path}/job", targets=[whole.path, shrunk.path])

    assert (tmp_path / "a").read_text() == "old" and not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("/d/../escaped", tarfile.REGTYPE), ("/escaped", tarfile.REGTYPE), ("/d/escaped", tarfile.SYMTYPE)],
)
def test_what_a_cluster_sends_cannot_leave_its_target(tmp_path, monkeypatch, name, kind):
    with tarfile.open(tmp_path / "reply.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for member_name, member_kind in (("/d", tarfile.DIRTYPE), (name, kind)):
            member = tarfile.TarInfo(member_name)
            member.type = member_kind
            archive.addfile(member)

    with answering(f"cat {tmp_path}/reply.tar", tmp_path, monkeypatch) as backend:  # noqa: SIM117
        with pytest.raises(HpcError, match="escaped"):
            worker.write(backend.get(["/d"]), [f"{tmp_path}/out/target"])

    assert tree(tmp_path / "out") == {}


@pytest.mark.parametrize("size", [8**11 - 1, 8**11, 300 * 1024**3])
def test_a_huge_file_arrives_with_its_size_and_mode(backend, tmp_path, size):
    (tmp_path / "sparse").touch(0o640)
    os.truncate(tmp_path / "sparse", size)

    with closing(backend.get([f"{tmp_path}/sparse"])) as files:
        _, file = next(files)

    assert (file.size, file.mode) == (size, 0o640)


@pytest.mark.parametrize("reply", ["Welcome", "1" * 512])
def test_a_reply_that_is_no_archive_is_called_damaged(tmp_path, monkeypatch, reply):
    with (
        answering(f"echo {reply}", tmp_path, monkeypatch) as backend,
        pytest.raises(HpcError, match="damaged"),
    ):
        list(backend.get(["/d"]))
