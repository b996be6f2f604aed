"""The backend's file operations, against the stand-in's storage and against an independent emulator."""

import glob
import io
import os
import random
import subprocess

import pytest

from airflow_hpc_provider.exceptions import AccessDenied, InvalidArgument, RemoteError, Unreachable
from airflow_hpc_provider.jobs.backend import Chunk, FileStream, Pattern, Span
from airflow_hpc_provider.jobs.layout import JobFolder
from tests.labs.base import free_port
from tests.standins.google.objects import IS_LINK, LINK_TARGET

TREE = [
    "a.txt",
    "b.txt",
    ".hidden.txt",
    "x[1].txt",
    "sub/c.txt",
    "sub/deep/d.txt",
    ".git/e.txt",
    "sub2/c.bam",
]


@pytest.fixture(scope="module")
def emulator():
    from gcp_storage_emulator.server import create_server

    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="data"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(params=["stand-in", "emulator"])
def either(request, open_backend):
    extras = {"storage_endpoint": request.getfixturevalue("emulator")} if request.param == "emulator" else {}
    return open_backend(**extras)


def stream(path, data):
    return FileStream(path, len(data), open=lambda: io.BytesIO(data))


def fetch(backend, *sources):
    return {
        (position, file.path): file.open and file.open().read() for position, file in backend.get(sources)
    }


def test_files_and_folders_come_back_as_they_were_put(either, folder, monkeypatch):
    monkeypatch.setattr("airflow_hpc_provider.google.bucket._CHUNK_BYTES", 1024**2)
    files = {
        "empty": b"",
        "two words/é $x?#%2F.txt": b"\xff\0",
        "large": random.Random(1).randbytes(2_500_000),
    }
    streams = [stream(f"{folder}/in/{name}", data) for name, data in files.items()]
    either.put([*streams, FileStream(f"{folder}/in/hollow"), stream(f"{folder}/in2", b"x")], fresh=folder)

    assert fetch(either, f"{folder}/in", f"{folder}/in2") == {
        (0, ""): None,
        (0, "hollow"): None,
        **{(0, name): data for name, data in files.items()},
        (1, ""): b"x",
    }


def test_texts_spans_and_listings(either, folder):
    either.write_texts({f"{folder}/log": "0123456789", f"{folder}/sub/odd": "caf\udce9"})

    assert either.read_texts([f"{folder}/sub/odd", f"{folder}/none"]) == ["caf\udce9", None]
    assert either.list_folders([folder, f"{folder}/none"]) == [["log", "sub"], None]
    spans = {
        Span(f"{folder}/log", 2, 3): Chunk(2, b"234"),
        Span(f"{folder}/log", 8, 5): Chunk(8, b"89"),
        Span(f"{folder}/log", 10, 5): Chunk(10, b""),
        Span(f"{folder}/log", 0, 4, from_end=True): Chunk(6, b"6789"),
        Span(f"{folder}/log", 8, 4, from_end=True): Chunk(8, b"89"),
        Span(f"{folder}/none", 3, 4, from_end=True): Chunk(3, b""),
    }
    assert either.read_spans(list(spans)) == list(spans.values())


def test_globs_match_what_bash_matches(either, folder, tmp_path):
    either.write_texts({f"{folder}/{name}": "" for name in TREE})
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    globs = [
        "*",
        "*.txt",
        ".*.txt",
        "?.txt",
        "[ab].txt",
        "[!a].txt",
        "*/c.*",
        "**/*.txt",
        "sub*/**/?.txt",
        "no/*",
    ]
    globs += ["**", "**/.*.txt", "**/deep", glob.escape("x[1]") + "*", "s*/deep/d.txt"]

    found = either.match([Pattern(f"{folder}/{text}", True) for text in globs])

    for text, urls in zip(globs, found, strict=True):
        script = f'shopt -s globstar nullglob; for path in {text}; do echo "$path"; done'
        expected = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).split()
        assert [url.removeprefix(f"{folder}/") for url in urls] == sorted(expected), text


def test_a_literal_name_is_not_a_glob_or_a_prefix(either, folder):
    either.write_texts({f"{folder}/{name}": "" for name in TREE})
    names = ["x[1].txt", "sub", "su", "*.txt"]
    found = either.match([Pattern(f"{folder}/{name}", False) for name in names])
    assert found == [[f"{folder}/x[1].txt"], [f"{folder}/sub"], [], []]


def test_removing_a_folder_spares_a_neighbour_with_a_longer_name(either, folder):
    either.put(
        [FileStream(f"{folder}/sub"), *(stream(f"{folder}/{name}", b"") for name in TREE)], fresh=folder
    )
    either.remove([f"{folder}/sub", f"{folder}/a.txt", f"{folder}/none"])
    assert either.list_folders([folder]) == [[".git", ".hidden.txt", "b.txt", "sub2", "x[1].txt"]]


def test_a_fingerprint_follows_changes_deep_in_a_folder(backend, folder):
    backend.write_texts({f"{folder}/in/deep/a": "1", f"{folder}/other": "1"})
    paths = [f"{folder}/in", f"{folder}/other", f"{folder}/none"]
    before = backend.fingerprint(paths)
    backend.write_texts({f"{folder}/in/deep/a": "2"})
    after = backend.fingerprint(paths)
    assert after[0] != before[0] and after[1] == before[1] and after[2] is None


def test_a_listing_longer_than_a_page_is_whole(backend, google_site, folder):
    names = [f"{number:04}" for number in range(1100)]
    for name in names:
        google_site.write(f"{folder}/{name}/file" if name.endswith("9") else f"{folder}/{name}", "")
    assert backend.list_folders([folder]) == [names]


@pytest.mark.parametrize("form", ["older", "standard"])
def test_links_are_followed_as_gcsfuse_follows_them(backend, google_site, folder, form):
    backend.write_texts({f"{folder}/real/a.txt": "a"})
    key = folder.removeprefix("gs://")
    links = {"out/dir": f"/mnt/disks/{key}/real", "out/file": "../real/a.txt", "out/dangling": "/tmp/gone"}
    for name, target in links.items():
        stored = (b"", {LINK_TARGET: target}) if form == "older" else (target.encode(), IS_LINK)
        google_site.lab.objects.put(f"{key}/{name}", *stored)

    assert fetch(backend, f"{folder}/out") == {
        (0, ""): None,
        (0, "dir"): None,
        (0, "dir/a.txt"): b"a",
        (0, "file"): b"a",
    }
    patterns = [Pattern(f"{folder}/out/{text}", True) for text in ("dir/a.txt", "*/*.txt", "dangling")]
    assert backend.match(patterns) == [[f"{folder}/out/dir/a.txt"], [f"{folder}/out/dir/a.txt"], []]


def test_a_link_to_its_own_folder_ends_a_glob_and_fails_a_download(backend, google_site, folder):
    backend.write_texts({f"{folder}/a.txt": "a"})
    google_site.lab.objects.put(f"{folder.removeprefix('gs://')}/loop", b"", {LINK_TARGET: "."})
    assert backend.match([Pattern(f"{folder}/**/*.txt", True)]) == [[f"{folder}/a.txt"]]
    with pytest.raises(RemoteError, match="form a loop"):
        fetch(backend, folder)


def test_an_object_name_cannot_lead_a_download_out_of_its_target(backend, google_site, folder):
    google_site.write(f"{folder}/../outside", "x")
    with pytest.raises(RemoteError, match="No file can have the name"):
        fetch(backend, folder)


def test_a_file_replaced_in_mid_download_is_an_error(backend, google_site, folder):
    google_site.write(f"{folder}/large", os.urandom(2 * 1024**2))
    ((_, file),) = backend.get([f"{folder}/large"])
    google_site.write(f"{folder}/large", os.urandom(2 * 1024**2))
    with pytest.raises(RemoteError, match="replaced or deleted"):
        file.open().read()


def test_the_manifest_is_written_after_everything_else(backend, google_site, folder):
    names = [f"{folder}/{number}" for number in range(50)]
    backend.put([stream(path, b"x") for path in (*names, JobFolder(folder).manifest)], fresh=folder)
    stored = dict(google_site.lab.objects.list(folder.removeprefix("gs://")))
    assert len(stored) == 51
    assert max(stored, key=lambda key: stored[key].generation).endswith("job.json")


def test_a_deleted_job_folder_is_not_made_again(backend, google_site, folder):
    with pytest.raises(RemoteError, match="is gone"):
        backend.write_texts({JobFolder(folder).outcome: "{}"})
    assert not google_site.exists(folder)


def test_markers_are_reported_once_until_the_backend_closes(backend, google_site, folder):
    google_site.write(f"{folder}/first", "")
    markers = backend.markers(folder)
    assert next(markers) == ["first"]
    google_site.write(f"{folder}/second", "")
    assert next(markers) == ["second"]
    backend.close()
    assert list(markers) == []


def test_markers_that_nobody_collects_are_deleted_by_age(backend, google_site, folder, monkeypatch):
    backend.put([FileStream(folder), stream(f"{folder}/marker", b"")], fresh=folder)
    markers = backend.markers(folder)
    assert (next(markers), next(markers), backend.list_folders([folder])) == (["marker"], [], [["marker"]])
    monkeypatch.setattr("airflow_hpc_provider.google.files._MARKER_LIFE_SECONDS", -60)
    next(markers)
    assert backend.list_folders([folder]) == [[]]


@pytest.mark.parametrize(("status", "error"), [(503, Unreachable), (429, Unreachable), (403, AccessDenied)])
def test_a_failing_service_is_never_taken_for_a_missing_file(
    backend, cloud, folder, monkeypatch, status, error
):
    from google.cloud.storage.retry import DEFAULT_RETRY

    monkeypatch.setattr("airflow_hpc_provider.google.bucket._RETRY", DEFAULT_RETRY.with_timeout(0))
    cloud.fail_storage(status)
    for call in (backend.read_texts, backend.list_folders, backend.fingerprint, backend.remove):
        with pytest.raises(error, match=folder):
            call([folder])


def test_a_missing_bucket_is_named(backend):
    with pytest.raises(RemoteError, match=r"gs://absent/file.*bucket does not exist"):
        backend.write_texts({"gs://absent/file": "text"})


def test_paths(backend):
    assert backend.absolute("results/a") is None
    assert backend.absolute("gs://data//a/./b/../c/") == "gs://data/a/c"
    assert backend.absolute("gs://data") == "gs://data"
    assert backend.backend_path(backend.node_path("gs://data/a")) == "gs://data/a"
    for path in ("/refs/hg38.fa", "~/reads", "s3://data/a"):
        with pytest.raises(InvalidArgument, match="gs://BUCKET/PATH"):
            backend.absolute(path)
