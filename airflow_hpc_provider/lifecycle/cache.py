"""``cache=True``: reusing an earlier success. Any doubt is a miss."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace

from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError, StagingFailed
from airflow_hpc_provider.jobs import layout
from airflow_hpc_provider.jobs.backend import Backend
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.lifecycle.draft import Draft
from airflow_hpc_provider.lifecycle.mentions import mentioned_paths, states_of
from airflow_hpc_provider.lifecycle.results import Results, read_ended
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles
from airflow_hpc_provider.staging.entries import Directive
from airflow_hpc_provider.staging.transfers import is_absolute, relative_to, under

_KEY_LENGTH = 32
_LONGEST_PATH = 4096


def look_up(backend: Backend, worker: WorkerFiles, draft: Draft, log: TaskLog) -> Results | None:
    """An earlier job's results. The draft's details gain what ``keep`` needs to store this job's."""
    if doubt := _doubt(draft):
        log.info("Cache miss: %s.", doubt)
        return None
    manifest = draft.manifest
    parts = _key_parts(backend, worker, draft)
    entry = layout.cache_entry(
        backend.work_dir, manifest.deployment, layout.digest(parts, length=_KEY_LENGTH)
    )
    last = layout.last_cache_key(
        backend.work_dir, manifest.deployment, manifest.dag_id, manifest.task_id, manifest.map_index
    )
    words = {word for variant in draft.elements.variants.values() for word in variant.words}
    mentions = states_of(backend, mentioned_paths(backend, draft.spec, words))
    draft.details = replace(draft.details, cache_entry=entry, mentions=mentions)
    kept, last_parts = (json.loads(text or "{}") for text in backend.read_texts([entry, last]))
    if parts != last_parts:
        with suppress(RemoteError):
            backend.write_texts({last: json.dumps(parts)})
    if not kept:
        changed = ", ".join(name for name, part in parts.items() if last_parts.get(name, part) != part)
        log.info(
            "Cache miss: %s.",
            f"changed since the last run: {changed}" if changed else "no equal job has succeeded",
        )
        return None
    for path, then in kept["mentions"].items():
        if mentions.get(path, then) != then:
            log.info("Cache miss: %s, which the job mentions, has changed.", path)
            return None
    for (path, then), now in zip(
        kept["outputs"].items(), backend.fingerprint(list(kept["outputs"])), strict=True
    ):
        if now is None or now != then:
            log.info("Cache miss: the earlier output %s %s.", path, "has changed" if now else "is gone")
            return None
    try:
        results = read_ended(backend, JobFolder(kept["folder"]))
    except StagingFailed:
        results = None
    if results is None:
        log.info("Cache miss: the records in %s are gone.", kept["folder"])
        return None
    log.info(
        "Cache hit: job %s had the same script, arguments, environment, container and inputs, and its "
        "outputs are intact in %s",
        *(results.outcome.job_id, results.manifest.directory),
    )
    for element in results.elements:
        # Downloads go where this task wants them.
        element.outputs = draft.details.outputs_of(element.index)
    return replace(results, details=replace(results.details, gathered=draft.details.gathered), cached=True)


def keep(backend: Backend, results: Results) -> None:
    if results.cached or not (entry := results.details.cache_entry):
        return
    paths = set()
    for element in results.with_outputs:
        in_own_folder = element.directory == element.folder.path or relative_to(
            element.folder.path, element.directory
        )
        # Later tasks can reach anything in the job's folder through $Task_..., declared or not.
        paths.update([element.folder.path] if in_own_folder else [path for _, path in element.files])
        for transfer in element.transfers():
            if transfer.action == "move":
                paths.discard(transfer.source)
            if transfer.action != "download":
                paths.add(transfer.target)
    with suppress(RemoteError):
        outputs = dict(zip(sorted(paths), backend.fingerprint(sorted(paths)), strict=True))
        before = results.details.mentions
        unchanged = dict(before.items() & states_of(backend, before).items())
        kept = {"folder": results.manifest.path, "outputs": outputs, "mentions": unchanged}
        backend.write_texts({entry: json.dumps(kept)})


def _doubt(draft: Draft) -> str | None:
    spec, manifest = draft.spec, draft.manifest
    if draft.details.earlier:
        return "an earlier try has done part of the work"
    if spec.container and not _is_image_file(spec.container):
        tag = re.search(r"[:@]([^/]*)$", spec.container)
        if not tag or tag[1] == "latest":
            return f"the image {spec.container} may have changed; name it by a version or digest"
    is_elsewhere = manifest.directory != manifest.path and not relative_to(manifest.path, manifest.directory)
    if is_elsewhere and not (spec.inputs and spec.outputs):
        return "the job runs outside its own folder, and does not declare both its inputs and its outputs"
    if any(entry.action == "move" for entry in spec.inputs):
        return "a job that moves its inputs always runs"
    return None


def _is_image_file(image: str) -> bool:
    return image.startswith("/")


def _named_paths(backend: Backend, draft: Draft) -> set[str]:
    """Whatever a word, an item or a function's argument names may be an input, unless it is an output."""
    spec, directory, variants = draft.spec, draft.manifest.directory, draft.elements.variants.values()
    texts = {*(word for variant in variants for word in variant.words), *(spec.items or ())}
    texts.update(spec.function.texts if spec.function else ())
    paths = set()
    for text in {*texts, *(text.partition("=")[2] for text in texts)}:
        if not text.isprintable() or not text.strip("/.") or len(text) > _LONGEST_PATH:
            continue
        with suppress(InvalidArgument):
            path = backend.absolute(backend.backend_path(text) if text.startswith("/") else text)
            paths.add(path or (spec.workdir and under(directory, text)))
    outputs = {under(directory, output.source) for variant in variants for output in variant.outputs}
    outputs |= {under(directory, output.source) for output in draft.elements.gathered}
    return {path for path in paths - outputs if path}


def _without_downloads_targets(outputs: list[Directive]) -> list[Directive]:
    return [output._replace(target="") if output.action == "download" else output for output in outputs]


def _key_parts(backend: Backend, worker: WorkerFiles, draft: Draft) -> dict[str, str]:
    spec, manifest, variants = draft.spec, draft.manifest, draft.elements.variants.values()
    uploads = {upload.target: upload.source for upload in draft.elements.uploads}
    inputs = [transfer for variant in variants for transfer in variant.inputs]
    local = sorted(set(uploads.values()))
    remote = {
        t.source for t in inputs if t.action != "upload" and t.source not in uploads and is_absolute(t.source)
    }
    remote |= _named_paths(backend, draft)
    shell_text = (
        f"{spec.script}{spec.pre_exec}{spec.post_exec}{spec.words}{spec.function and spec.function.source}"
    )
    if "HPC_SHARED" in shell_text:
        remote.add(manifest.shared)
    contents = dict(zip(sorted(remote), backend.fingerprint(sorted(remote)), strict=True))
    # Of a path that names nothing, the text says all.
    remote = {path for path in remote if contents[path]}
    contents |= {source: worker.digest(source) for source in local}
    image = (
        backend.fingerprint([spec.container]) if spec.container and _is_image_file(spec.container) else None
    )
    resources = draft.plans[0].resources
    parts = {
        "script": (spec.script, spec.function, spec.pre_exec, spec.post_exec),
        "arguments": (
            [variant.words for variant in variants],
            spec.array_size,
            spec.items,
            manifest.own_indices,
        ),
        "environment": (
            *(sorted(spec.env.items()), spec.modules, spec.workdir and manifest.directory),
            *(spec.resources.fixed.options, spec.defaults.fixed.options, resources.ranks, resources.nodes),
        ),
        "container": (spec.container, spec.container_options, image),
        "inputs": (
            [(t.target, contents.get(uploads.get(t.source, t.source))) for t in inputs],
            [(path, contents[path]) for path in sorted(remote)],
        ),
        "outputs": (
            [(variant.logs, _without_downloads_targets(variant.outputs)) for variant in variants],
            _without_downloads_targets(draft.elements.gathered),
        ),
    }
    return {name: layout.digest(part, length=_KEY_LENGTH) for name, part in parts.items()}
