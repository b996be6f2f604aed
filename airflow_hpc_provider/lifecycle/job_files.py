"""The files of ``.hpc/`` that tell the wrapper what to run."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.jobs.backend import Backend, FileStream
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.request import Plan
from airflow_hpc_provider.jobs.shell import Value, assignments, quote
from airflow_hpc_provider.jobs.spec import JobSpec
from airflow_hpc_provider.jobs.units import mebibytes
from airflow_hpc_provider.lifecycle.elements import Elements, Variant
from airflow_hpc_provider.lifecycle.output import HEAD_BYTES
from airflow_hpc_provider.staging.transfers import is_absolute

_LIBRARY = ("journal.sh", "measure.sh", "files.sh", "staging.sh", "launch.sh")
_ELEMENTS_PER_FILE = 1000
_STARTS_STEPS = re.compile(r"^[^#\n]*\b(srun|blaunch|jsrun)\b", re.MULTILINE)
_DIRECTIVE = re.compile(r"^#(SBATCH|BSUB|PBS)\b", re.MULTILINE)
_OUTPUT_ACTIONS = {"link": "link", "copy": "copy", "move": "move-out"}

# POSIX, since LSF may ignore the first line. NFS may not show a new folder to the node at once.
_JOB_SCRIPT = """#!/bin/bash
{directives}hpc_control={control}
for _ in $(seq {patience}); do
  [ -r "$hpc_control/run.sh" ] && break
  ls "${{hpc_control%/*/*}}" "${{hpc_control%/*}}" >/dev/null 2>&1
  sleep 1
done
exec bash "$hpc_control/run.sh\""""


def job_files(
    backend: Backend,
    spec: JobSpec,
    manifest: Manifest,
    plans: Sequence[Plan],
    elements: Elements,
    paths: Sequence[str],
) -> Iterator[FileStream]:
    folder, on_node = manifest.folder, _on_node(backend)
    # Scripts and values may hold secrets.
    yield FileStream(folder.control, mode=0o700)
    for path in (folder.attempts, folder.journals, folder.logs):
        yield FileStream(path)
    units_per_file = max(1, _ELEMENTS_PER_FILE // manifest.pack)
    program = _program(spec, plans[0], on_node(folder.control))
    settings = _settings(backend, spec, manifest, plans[0], paths) | {"units_per_file": units_per_file}
    if not elements.vary:
        settings |= _variant_values(elements.of(0), program, on_node)
    parts = [
        wrapper.source("environment.sh"),
        wrapper.source("defaults.sh"),
        plans[0].adapter,
        *map(wrapper.source, _LIBRARY),
        assignments(settings),
    ]
    texts = {
        folder.wrapper: "\n".join(["#!/bin/bash", *parts, wrapper.source("main.sh")]),
        folder.submitter: wrapper.source("submit.sh"),
        folder.file("script"): spec.script,
        folder.file("pre_exec"): spec.pre_exec,
        folder.file("post_exec"): spec.post_exec,
        folder.file("env"): "".join(
            f"export {name}={quote(value)} || return\n" for name, value in spec.env.items()
        ),
        folder.secrets: spec.secrets and json.dumps(sorted(spec.secrets)),
    }
    for number, plan in enumerate(plans):
        texts[folder.submission(number)] = plan.submission
        texts[folder.job_script(number)] = _JOB_SCRIPT.format(
            directives=plan.directives,
            control=quote(on_node(folder.control)),
            patience=max(1, int(backend.file_delay)),
        )
    for path, text in texts.items():
        if text:
            yield text_file(path, text)
    for name, data in spec.function.files.items() if spec.function else ():
        yield FileStream(folder.file(name), len(data), 0o600, partial(io.BytesIO, data))
    for first in range(0, manifest.units, units_per_file):
        numbers = range(first, min(first + units_per_file, manifest.units))
        lines = (_unit_line(number, spec, manifest, elements, program, on_node) for number in numbers)
        yield text_file(folder.units(first // units_per_file), "".join(lines))


def text_file(path: str, text: str) -> FileStream:
    data = text.encode(errors="surrogateescape")
    return FileStream(path, len(data), 0o600, partial(io.BytesIO, data))


def _on_node(backend: Backend) -> Callable[[str], str]:
    return lambda path: backend.node_path(path) if is_absolute(path) else path


def _program(spec: JobSpec, plan: Plan, control: str) -> list[str]:
    """The words before the user's own."""
    if spec.function:
        return [*spec.function.python, f"{control}/{next(iter(spec.function.files))}"]
    if spec.script is None:
        return []
    if spec.script.startswith("#!"):
        # As the kernel reads it: an interpreter and at most one argument. The folder may be mounted noexec.
        interpreter = spec.script[2:].partition("\n")[0].strip().split(None, 1) or ["bash"]
    else:
        interpreter = ["bash"] if _DIRECTIVE.search(spec.script) else ["bash", "-eo", "pipefail"]
    return [*interpreter, f"{control}/script"]


def _settings(
    backend: Backend, spec: JobSpec, manifest: Manifest, plan: Plan, paths: Sequence[str]
) -> dict[str, Value]:
    launcher = plan.launcher if spec.script is None else ()
    shell_text = "\n".join(filter(None, (spec.script, spec.pre_exec, spec.post_exec, " ".join(spec.words))))
    return {
        "hpc_control": backend.node_path(manifest.folder.control),
        "token": manifest.folder.token,
        "events": backend.node_path(manifest.events),
        "shared": backend.node_path(manifest.shared),
        "base_directory": backend.node_path(manifest.directory),
        "is_array": manifest.is_array,
        "own_folders": manifest.is_array and not manifest.own_indices,
        "array_size": manifest.elements,
        "own_indices": [str(index) for index in manifest.own_indices],
        "first_index": manifest.first_index,
        "live_logs": not manifest.is_array,
        "live_log_bytes": HEAD_BYTES,
        "log_patterns": [plan.stdout or "", plan.stderr or ""],
        "file_delay": int(backend.file_delay),
        "scratch": spec.scratch,
        "has_workdir": bool(spec.workdir),
        "stage_on_error": spec.stage_on_error,
        "uses_steps": bool(launcher or _STARTS_STEPS.search(shell_text)),
        "cpus": spec.resources.fixed.cpus or (plan.resources.cpus if spec.defaults.fixed.cpus else None),
        "hpc_env_names": list(spec.env),
        "hpc_modules": spec.modules,
        "hpc_pre_exec": bool(spec.pre_exec),
        "hpc_post_exec": bool(spec.post_exec),
        "hpc_named_stdout": bool(spec.stdout or plan.stdout),
        "hpc_launcher": launcher,
        "hpc_container": None if plan.runs_container else spec.container,
        "hpc_container_options": spec.container_options,
        "hpc_gpus": bool(plan.resources.gpus),
        "hpc_binds": [backend.node_path(path) for path in paths] if spec.container else (),
    }


def _variant_values(variant: Variant, program: list[str], on_node: Callable[[str], str]) -> dict[str, Value]:
    inputs = [
        (t.action, "" if t.action == "upload" else on_node(t.source), on_node(t.target))
        for t in variant.inputs
    ]
    outputs = [
        (
            _OUTPUT_ACTIONS.get(output.action, "find"),
            "g" * output.is_glob + "o" * output.optional + "i" * output.into,
            on_node(output.source.replace("\\", "[\\\\]") if output.is_glob else output.source),
            on_node(output.target) if output.action in _OUTPUT_ACTIONS else "",
        )
        for output in variant.outputs
    ]
    return {
        "words": [*program, *variant.words],
        "log_names": [on_node(path) for path in variant.logs],
        "inputs": [word for words in inputs for word in words],
        "outputs": [word for words in outputs for word in words],
    }


def _unit_line(
    unit: int,
    spec: JobSpec,
    manifest: Manifest,
    elements: Elements,
    program: list[str],
    on_node: Callable[[str], str],
) -> str:
    """Bash that sets ``elements``: for each, its index and then bash that sets what is particular to it."""
    lines = []
    for index in manifest.indices_of(unit):
        values = _variant_values(elements.of(index), program, on_node) if elements.vary else {}
        if spec.items:
            values["item"] = spec.items[index]
        lines.append(f"{index} {assignments(values, ' ')}")
    memory = manifest.group_of(unit).memory
    return assignments({"memory_mb": memory and mebibytes(memory), "elements": lines}, " ") + "\n"
