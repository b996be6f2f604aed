"""The parts of reading a job's arguments that need the worker's disk or Airflow's list of secrets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow.sdk._shared.secrets_masker import redact

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.secrets import secret_parts, url_passwords
from airflow_hpc_provider.jobs.spec import MAX_SCRIPT_BYTES, Function, JobSpec, clean_script, parse_spec
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles

_REDACTED = "***"


def worker_files(base: str) -> WorkerFiles:
    def open_url(url: str) -> Any:
        from airflow.sdk import ObjectStoragePath

        return ObjectStoragePath(url)

    return WorkerFiles(base, open_url)


def read_spec(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], base: str, function: Function | None = None
) -> JobSpec:
    if arguments.get("script_file") is not None and arguments.get("script") is None:
        path = Path(base, Path(arguments["script_file"]).expanduser())
        try:
            with path.open("rb") as file:
                text = file.read(MAX_SCRIPT_BYTES + 1).decode(errors="surrogateescape")
        except OSError as error:
            raise InvalidArgument(
                f"Could not read script_file {path}: {error.strerror}. A relative path starts beside the DAG "
                "file; for a file on the cluster, use remote_script."
            ) from None
        arguments = {**arguments, "script_file": None, "script": clean_script(f"script_file {path}", text)}
    spec = parse_spec(arguments, defaults, function)
    texts = [
        spec.script,
        spec.pre_exec,
        spec.post_exec,
        spec.tag,
        *spec.words,
        *spec.env.values(),
        *(function.texts if function else ()),
    ]
    return replace(
        spec, secrets=spec.secrets.union(*(_secrets_in(text) | url_passwords(text) for text in texts if text))
    )


def _secrets_in(text: str) -> set[str]:
    """What Airflow's masker hides on this worker. The triggerer's masker has never heard of them."""
    if (redacted := str(redact(text))) == text:
        return set()
    found = re.fullmatch("(.+?)".join(map(re.escape, redacted.split(_REDACTED))), text, re.DOTALL)
    return {part for secret in (found.groups() if found else [text]) for part in secret_parts(secret)}
