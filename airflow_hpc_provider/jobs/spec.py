"""Operator arguments, checked and parsed."""

from __future__ import annotations

import difflib
import json
import re
import shlex
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.names import (
    CLOUD_ARGUMENTS,
    INPUT_LISTS,
    JOB_ARGUMENTS,
    OUTPUT_LISTS,
    PAYLOAD_ARGUMENTS,
    XCOM_KEYS,
)
from airflow_hpc_provider.jobs.request import Resources
from airflow_hpc_provider.jobs.secrets import secrets_of_env
from airflow_hpc_provider.jobs.units import parse_count, parse_flag, parse_size, parse_time
from airflow_hpc_provider.staging.entries import (
    Entry,
    as_text,
    flatten,
    parse_entries,
    parse_outputs,
)

MAX_ELEMENTS = 100_000
MAX_SCRIPT_BYTES = 4 * 1024**2

_HEADER = re.compile(r"#(!|SBATCH|BSUB)")

Parsed = TypeVar("Parsed")


class Rungs(NamedTuple):
    """How many steps up each ladder a job has taken."""

    memory: int = 0
    time_limit: int = 0


@dataclass(frozen=True)
class ResourceLadder:
    fixed: Resources
    memory: tuple[int, ...]
    time_limit: tuple[int, ...]

    def at(self, rungs: Rungs) -> Resources:
        def step(ladder: tuple[int, ...], rung: int) -> int | None:
            return ladder[min(rung, len(ladder) - 1)] if ladder else None

        return replace(
            self.fixed,
            memory=step(self.memory, rungs.memory),
            time_limit=step(self.time_limit, rungs.time_limit),
        )


@dataclass(frozen=True)
class Function:
    """A Python program that is written into the job's folder, and run as its command."""

    python: tuple[str, ...]
    source: str
    """The function as its author wrote it, for the trace."""
    files: Mapping[str, bytes]
    """The first is the program."""
    texts: tuple[str, ...] = ()
    """Its source and the text among its arguments, in which to look for secrets and paths."""


@dataclass(frozen=True)
class JobSpec:
    script: str | None
    remote_script: str | None
    function: Function | None
    words: tuple[str, ...]
    """The command, or the script's arguments."""
    env: Mapping[str, str]
    secrets: frozenset[str]
    pre_exec: str | None
    post_exec: str | None
    modules: tuple[str, ...]
    container: str | None
    container_options: tuple[str, ...]
    workdir: str | None
    scratch: str | None
    """"true", a folder, or ``$NAME`` of a variable on the node."""
    stdout: str | None
    stderr: str | None
    colocate: str | None
    resources: ResourceLadder
    defaults: ResourceLadder
    inputs: tuple[Entry, ...]
    outputs: tuple[Entry, ...]
    stage_on_error: bool
    array_size: int | None
    items: tuple[str, ...] | None
    array_limit: int | None
    array_pack: int
    cache: bool
    tag: str | None
    cloud: Mapping[str, Any]


def parse_spec(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], function: Function | None = None
) -> JobSpec:
    """``script_file`` has been read into ``script`` by now. None means that an argument was not given."""
    arguments, defaults = _given(arguments, ""), _given(defaults, " in the connection's defaults")
    if arguments.keys() & {"location", "zones"}:
        defaults = {name: value for name, value in defaults.items() if name not in ("location", "zones")}
    merged = {**defaults, **arguments}
    _check_payload(merged, function)

    def read(name: str, parse: Callable[[str, Any], Parsed]) -> Parsed | None:
        return parse(name, merged[name]) if name in merged else None

    env = _parse_env(defaults.get("env", {})) | _parse_env(arguments.get("env", {}))
    size, items = read("array", _parse_array) or (None, None)
    if size is None and (orphan := next((n for n in ("array_limit", "array_pack") if n in arguments), None)):
        raise InvalidArgument(f"{orphan} needs array=.")
    outputs = parse_outputs(merged.get("outputs", {}))
    if taken := XCOM_KEYS.intersection(entry.target for entry in outputs):
        raise InvalidArgument(f"outputs cannot be named {min(taken)!r}, which is an XCom key already.")
    return JobSpec(
        script=read("script", clean_script),
        remote_script=read("remote_script", as_text),
        function=function,
        words=read("command", _parse_command) or read("arguments", _parse_words) or (),
        env=env,
        secrets=frozenset(secrets_of_env(env)),
        pre_exec=read("pre_exec", _parse_lines) or None,
        post_exec=read("post_exec", _parse_lines) or None,
        modules=tuple(word for text in read("modules", _parse_words) or () for word in text.split()),
        container=read("container", as_text) or None,
        container_options=read("container_options", _parse_options) or (),
        workdir=read("workdir", as_text) or None,
        scratch=read("scratch", _parse_scratch),
        stdout=read("stdout", as_text) or None,
        stderr=read("stderr", as_text) or None,
        colocate=read("colocate", as_text) or None,
        resources=_parse_resources(arguments),
        defaults=_parse_resources(defaults),
        inputs=tuple(entry for name in INPUT_LISTS for entry in parse_entries(name, merged.get(name))),
        outputs=(
            *(entry for name in OUTPUT_LISTS for entry in parse_entries(name, merged.get(name))),
            *outputs,
        ),
        stage_on_error=read("stage_on_error", parse_flag) or False,
        array_size=size,
        items=items,
        array_limit=read("array_limit", parse_count) if size else None,
        array_pack=(read("array_pack", parse_count) if size else None) or 1,
        cache=read("cache", parse_flag) or False,
        tag=read("tag", as_text),
        cloud={name: merged[name] for name in CLOUD_ARGUMENTS if name in merged},
    )


def clean_script(name: str, value: object) -> str:
    script = as_text(name, value).removeprefix("\ufeff").replace("\r\n", "\n")
    if len(script) > MAX_SCRIPT_BYTES:
        raise InvalidArgument(f"{name} is longer than 4 MB. Stage its data as a file instead.")
    if "\0" in script:
        raise InvalidArgument(
            f"{name} holds NUL bytes, so it is a program or was saved as UTF-16. Save it as UTF-8, or run a "
            "program with command=."
        )
    if "\r" in script and "\n" not in script.rstrip("\n"):
        script = script.replace("\r", "\n")
    if not any(line.strip() and not line.lstrip().startswith("#") for line in script.split("\n")):
        raise InvalidArgument(f"{name} is empty: it has no command to run.")
    # A script in a Python string often starts below the quotes, indented, where directives would be ignored.
    return (
        textwrap.dedent(script).lstrip() if _HEADER.match(script.lstrip()) and script[0].isspace() else script
    )


def _given(arguments: Mapping[str, Any], where: str) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if value is not None}
    if "partition" in given and given.setdefault("job_queue", given["partition"]) != given.pop("partition"):
        raise InvalidArgument(f"partition and job_queue{where} are two names for one thing; give one.")
    known = JOB_ARGUMENTS + CLOUD_ARGUMENTS
    for name in given.keys() - known:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, n=1))
        raise InvalidArgument(f"{name!r}{where} is not an argument of a job.{guess}")
    return given


def _check_payload(given: Mapping[str, Any], function: Function | None) -> None:
    payloads = [name for name in PAYLOAD_ARGUMENTS if name in given] + ["a function"] * bool(function)
    if len(payloads) != 1:
        raise InvalidArgument(
            f"Give exactly one of {', '.join(PAYLOAD_ARGUMENTS)}; this job has "
            f"{' and '.join(payloads) or 'none'}."
        )
    if "arguments" in given and (function or "command" in given):
        raise InvalidArgument(f"arguments is for a script, and this job has {payloads[0]}.")
    if "container_options" in given and "container" not in given:
        raise InvalidArgument("container_options needs container=.")


def _parse_words(name: str, value: object) -> tuple[str, ...]:
    return tuple(as_text(name, word) for word in flatten(value))


def _parse_command(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not (words := _parse_words(name, value)) or not words[0]:
        raise InvalidArgument("command is a list of words, like ['echo', 'hi']. For shell text, use script=.")
    return words


def _parse_lines(name: str, value: object) -> str:
    return "\n".join(_parse_words(name, value)).replace("\r\n", "\n")


def _parse_options(name: str, value: object) -> tuple[str, ...]:
    """Text is split as a shell would. An item of a list is one word, unless it is like ``-p short``."""
    try:
        if isinstance(value, str):
            return tuple(shlex.split(value))
        return tuple(
            word
            for item in _parse_words(name, value)
            for word in (shlex.split(item) if re.match(r"--?[\w-]+\s", item) else [item])
        )
    except ValueError as error:
        raise InvalidArgument(f"{name}={value!r} cannot be split into words: {error}") from None


def _parse_env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InvalidArgument("env must map names to values, like {'SAMPLE': 'a1'}.")
    for name, item in value.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)) or name.startswith("hpc_"):
            raise InvalidArgument(f"{name!r} in env cannot be the name of a variable.")
        if item is None:
            raise InvalidArgument(f"{name} in env is None; give it text, or leave it out.")
        if name.endswith("PATH") and re.search(rf"(^|:)\$\{{?{name}\}}?(:|$)", str(item)):
            raise InvalidArgument(
                f"{name} in env holds ${name}, but values are not expanded. To add to it, write "
                f"pre_exec='export {name}=...:${name}'."
            )
    return {name: _text_or_json(item) for name, item in value.items()}


def _text_or_json(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, Mapping | list | tuple) else str(value)


def _parse_scratch(name: str, value: object) -> str | None:
    if isinstance(value, str) and (variable := re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", value, re.ASCII)):
        return f"${variable[1]}"
    if str(value).startswith("/"):
        return str(value)
    try:
        return "true" if parse_flag(name, value) else None
    except InvalidArgument:
        raise InvalidArgument(
            f"scratch={value!r} must be True, an absolute folder, or a variable of the node like '$TMPDIR'."
        ) from None


def _parse_array(name: str, value: object) -> tuple[int, tuple[str, ...] | None]:
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else None
    try:
        size = parse_count(name, value, least=0) if items is None else len(items)
    except InvalidArgument:
        raise InvalidArgument(
            f"array={str(value)[:60]!r} is neither a count nor a list of items. A template gives a list only "
            "in a DAG with render_template_as_native_obj=True."
        ) from None
    if size > MAX_ELEMENTS:
        raise InvalidArgument(
            f"array has {size:,} elements, and the limit is {MAX_ELEMENTS:,}. Give each element more work, "
            "or split the list over mapped tasks."
        )
    if items and None in items:
        raise InvalidArgument("array holds None, as for an optional output that was not made. Filter it out.")
    return size, None if items is None else tuple(map(_text_or_json, items))


def _parse_resources(given: Mapping[str, Any]) -> ResourceLadder:
    if "memory" in given and "memory_per_cpu" in given:
        raise InvalidArgument(
            "Give memory or memory_per_cpu, not both. None turns off one from default_args."
        )
    parsers: dict[str, Callable[[str, Any], Any]] = {
        **dict.fromkeys(("cpus", "ranks", "nodes"), parse_count),
        **dict.fromkeys(("memory_per_cpu", "disk"), parse_size),
        **dict.fromkeys(("job_queue", "account", "job_name"), _parse_label),
        "options": _parse_options,
    }
    values = {name: parse(name, given[name]) for name, parse in parsers.items() if name in given}
    if "gpus" in given:
        kind, _, count = str(given["gpus"]).rpartition(":")
        if not re.fullmatch(r"[\w.-]*", kind) or not count.strip().isdecimal():
            raise InvalidArgument(
                f"gpus={given['gpus']!r} must be a count, or a type and count like 'a100:4'."
            )
        values.update(gpus=int(count), gpu_type=kind or None)
    return ResourceLadder(
        Resources(**values),
        tuple(parse_size("memory", rung) for rung in flatten(given.get("memory"))),
        tuple(parse_time("time_limit", rung) for rung in flatten(given.get("time_limit"))),
    )


def _parse_label(name: str, value: object) -> str:
    text = as_text(name, value)
    if not text.strip() or not text.isprintable():
        raise InvalidArgument(f"{name}={value!r} must be one line of text.")
    return text
