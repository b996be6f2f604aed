"""
From a request to a bsub command.

Options that the arguments can also set are settled here and go on the command line, since a site may refuse
a second ``-R``. All other directives stay in the job script, for bsub to read.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.cluster.schedulers.lsf import allocation, naming, requirements
from airflow_hpc_provider.cluster.schedulers.lsf.options import (
    IBM_ONLY_FLAGS,
    Option,
    read_directives,
    read_options,
    settle,
)
from airflow_hpc_provider.cluster.schedulers.lsf.site import Site
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs import shell
from airflow_hpc_provider.jobs.request import Plan, Request, Resources
from airflow_hpc_provider.jobs.units import mebibytes

_SETTLED_HERE = {"-q", "-P", "-m", "-n", "-W", "-M", "-R", "-gpu", "-J", "-Jd"}
# The wrapper does what these ask for; -K asks to wait, which a task does anyway.
_KEPT_FROM_BSUB = {"-o", "-e", "-outdir", "-cwd", "-K"}
_ARGUMENTS = {
    "-n": ("cpus", "ranks", "nodes"),
    "-M": ("memory", "memory_per_cpu"),
    "-gpu": ("gpus", "gpu_type"),
    "tmp": ("disk",),
    "-W": ("time_limit",),
    "-q": ("job_queue",),
    "-P": ("account",),
    "-J": ("job_name",),
    "-m": ("node",),
}
# Left alone, bsub retries for hours, and may make a job each time. These variables silence or block it.
_BSUB = "unset BSUB_QUIET BSUB_QUIET2 BSUB_BLOCK BSUB_CHK_RESREQ\nLSB_NTRIES=1 exec bsub"


def _layers(request: Request) -> tuple[list[Option], ...]:
    """Raw options, strongest first."""
    directives = read_directives(request.script or "")
    return read_options(request.resources.options), directives, read_options(request.defaults.options)


def needs_site(request: Request) -> bool:
    options = [option for layer in _layers(request) for option in layer]
    return (
        request.is_array
        or any(option.flag in IBM_ONLY_FLAGS or option.flag in ("-M", "-R") for option in options)
        or any(option.flag == "-J" and "[" in (option.value or "") for option in options)
        or any(
            level.memory or level.memory_per_cpu or level.disk or level.gpus or level.ranks
            for level in (request.resources, request.defaults)
        )
    )


def make_plan(request: Request, site: Site) -> Plan:
    layers = _layers(request)
    wanted = _with_defaults(request, [*layers[0], *layers[1]])
    settled = settle(*layers)
    strays = " ".join(option.value or "" for option in settled.pop("", ()))
    # Of two equal options, the later wins.
    chosen = {setting: options[-1] for setting, options in settled.items()}
    values = {o.flag: o.value for o in chosen.values() if o.flag in _SETTLED_HERE and o.value is not None}
    raw_requirements = [o.value or "" for layer in layers for o in reversed(layer) if o.flag == "-R"]
    shape = _apply_resources(wanted, values, raw_requirements, site)
    if "-n" in values:
        settled.pop("-n", None)
    passed_on = [
        option
        for setting, options in settled.items()
        for option in options
        if option.flag not in _SETTLED_HERE and setting not in _KEPT_FROM_BSUB
    ]
    if site.volclava and (foreign := [option.flag for option in passed_on if option.flag in IBM_ONLY_FLAGS]):
        raise InvalidArgument(f"volclava's bsub has no option {foreign[0]}, and would misread it. Remove it.")

    name, own_array = _choose_name(request, wanted.job_name, values.pop("-J", ""))
    # A user, a site's filter or the script itself may choose another name.
    values["-Jd"] = f"{values.get('-Jd', '')} airflow-hpc:{request.folder.token}".strip()
    words = [word for pair in values.items() for word in pair]
    words += [word for option in passed_on if not option.line for word in option.words]
    words += ["-o", request.folder.scheduler_log, "-J"]
    name_word = shell.quote(name + own_array)
    if request.is_array:
        name_word += '"[1-$1]' + (f'%{request.array_limit}"' if request.array_limit else '"')

    stdout, stderr = (_log_pattern(chosen, *stream) for stream in (("-o", "out"), ("-e", "err")))
    resources = allocation.granted(wanted, values, shape, site)
    launcher = ("bash", "-c", wrapper.source("adapters/lsf_launch.sh"), "launch", str(shape.cpus))
    return Plan(
        name=name,
        submission=f"{_BSUB} {shell.join(words)} {name_word}\n",
        resources=resources,
        adapter=_adapter(chosen, resources, shape),
        directives="".join(f"{option.line}\n" for option in passed_on if option.line),
        directory=_directory(chosen.get("-cwd"), request),
        stdout=stdout,
        stderr=stderr or stdout,
        launcher=launcher if request.script is None and (wanted.ranks or wanted.nodes or 1) > 1 else (),
        own_indices=naming.read_indices(own_array, site.max_array_size) if own_array else (),
        first_index=1,
        max_array_size=site.max_array_size,
        notice=f"Ignored in the script's #BSUB lines, as part of no option: {strays}" if strays else None,
    )


def _adapter(chosen: dict[str, Option], resources: Resources, shape: allocation.Shape) -> str:
    flags = {option.flag for option in chosen.values()}
    memory = resources.memory or (resources.memory_per_cpu or 0) * shape.least_per_host
    settings: dict[str, shell.Value] = {
        "lsf_overwrite": "".join(
            descriptor for descriptor, flag in (("1", "-oo"), ("2", "-eo")) if flag in flags
        ),
        "granted_cpus": resources.cpus,
        "granted_memory_mb": mebibytes(memory) or None,
    }
    return f"{shell.assignments(settings)}\n{wrapper.source('adapters/lsf.sh')}"


def _with_defaults(request: Request, options: Sequence[Option]) -> Resources:
    """The arguments, and those of the connection's defaults that no option or directive beats."""
    beaten = {option.setting for option in options}
    for text in [option.value or "" for option in options if option.flag == "-R"]:
        beaten |= {key for name, key in (("mem", "-M"), ("tmp", "tmp")) if requirements.reserved(text, name)}
    defaults: dict[str, Any] = {}
    for setting, names in _ARGUMENTS.items():
        missing = [name for name in names if getattr(request.resources, name) is None]
        # cpus, ranks and nodes complement each other; the other groups are alternatives.
        if setting not in beaten and (setting == "-n" or len(missing) == len(names)):
            defaults |= {name: getattr(request.defaults, name) for name in missing}
    return replace(request.resources, **defaults)


def _apply_resources(
    wanted: Resources, values: dict[str, str], raw_requirements: Sequence[str], site: Site
) -> allocation.Shape:
    shape = allocation.choose_shape(wanted, values.get("-n"), " ".join(raw_requirements), site)
    sections = [f"span[{shape.span}]"] if shape.span else []
    if wanted.cpus or wanted.ranks or wanted.nodes:
        values["-n"] = str(shape.slots)
    if wanted.memory or wanted.memory_per_cpu:
        values["-M"], reservation = allocation.write_memory(wanted, shape, site)
        sections.append(f"rusage[mem={reservation}]")
    if wanted.disk:
        shares = shape.least_per_host if shape.slots > 1 and site.is_reserved_per_slot() else 1
        sections.append(f"rusage[tmp={site.write_disk(-(-wanted.disk // shares))}]")
    if wanted.gpus:
        values["-gpu"] = allocation.write_gpus(wanted, site)
    if wanted.time_limit:
        values["-W"] = str(-(-wanted.time_limit // 60))
    named = {"-q": wanted.job_queue, "-P": wanted.account, "-m": wanted.node}
    values |= {flag: value for flag, value in named.items() if value}
    if requirement := requirements.merge([*sections, *raw_requirements]):
        values["-R"] = requirement
    return shape


def _choose_name(request: Request, job_name: str | None, option: str) -> tuple[str, str]:
    """The name, and the script's own array."""
    name, own_array = naming.split_name(option)
    name = job_name or name or request.name
    naming.check_name(name)
    if own_array and request.is_array:
        raise InvalidArgument(f"The job has an array of its own (-J {option}) as well as array=. Remove one.")
    return name, own_array


def _log_pattern(chosen: dict[str, Option], setting: str, extension: str) -> str | None:
    pattern = chosen[setting].value if setting in chosen else None
    if pattern and pattern.endswith("/"):
        pattern += f"%J.{extension}"
    if pattern and "-outdir" in chosen:
        return posixpath.join(chosen["-outdir"].value or "", pattern)
    return pattern


def _directory(option: Option | None, request: Request) -> str | None:
    if not option or not request.yields_to(option.value):
        return None
    if re.search(r"%(?:[JIUPGH]|E[JI])", option.value or ""):
        if request.workdir:
            return None
        raise InvalidArgument(
            f"-cwd {option.value} holds a pattern, but a job's folder must be known before it is submitted. "
            "Pass workdir=, which replaces it."
        )
    return option.value
