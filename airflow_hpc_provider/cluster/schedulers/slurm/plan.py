"""A request, as sbatch's arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.cluster.schedulers.slurm.options import (
    Directives,
    Option,
    directive,
    option,
    parse_options,
    variables_for,
)
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.ranges import expand_ranges
from airflow_hpc_provider.jobs.request import Plan, Request, Resources
from airflow_hpc_provider.jobs.shell import join, quote
from airflow_hpc_provider.jobs.spec import MAX_ELEMENTS
from airflow_hpc_provider.jobs.units import MEBIBYTE, mebibytes

# They would make sbatch block, or keep the job's id to itself.
_DROPPED = {"wait", "quiet"}
_REFUSED = {"wrap": "give the command as script=", "test-only": "it submits nothing"}


def plan_job(request: Request, site: Mapping[str, Any]) -> Plan:
    directives = Directives(request.script or "")
    given = _options_of(request.resources)
    own_folder = {o.name: o.value for o in (*directives.options, *given)}.get("chdir")
    if request.workdir and not request.yields_to(own_folder):
        given.append(option("chdir", request.workdir))
    if request.resources.gpus:
        given = _with_other_gres(given, [*_raw_options(request.defaults), *directives.options])
    above_directives = (
        {o.family for o in given} | _DROPPED | ({"gpus"} if request.resources.gpus == 0 else set())
    )
    own = [o for o in directives.options if o.family not in above_directives]
    taken = above_directives | {o.family for o in own}
    command_line = [*(o for o in _options_of(request.defaults) if o.family not in taken), *given]
    values = {o.name: o.value for o in (*own, *command_line)}
    for name in _REFUSED.keys() & values.keys():
        raise InvalidArgument(f"--{name} cannot be used here: {_REFUSED[name]}.")
    if request.is_array and "array" in values:
        raise InvalidArgument("The job has both array= and its own --array; keep one.")

    ours = _our_options(request, values)
    truncates_logs = (request.resumes_own_array or request.is_array) and values.get("open-mode") != "append"
    words = ["sbatch", "--parsable", *(word for o in (*command_line, *ours) for word in o.words)]
    if directives.is_heterogeneous:
        # On the command line they would apply to the last component.
        header = "".join(f"{directive([o])}\n" for o in (*command_line, *ours))
        words, lines = words[:2], header + directives.without(above_directives | {o.family for o in ours})
    else:
        lines = directives.without(above_directives)
    limit = f"%{request.array_limit}" if request.array_limit else ""
    array = f' "--array=0-$(($1 - 1)){limit}"' if request.is_array else ""
    unset = variables_for({"wait", "array", *(o.family for o in (*own, *command_line, *ours))})
    folders = "" if request.is_array else _log_folders(values)
    resources = _effective(values, request)
    is_parallel = (resources.ranks or 1) > 1 or (resources.nodes or 1) > 1
    launcher = ("srun", "--export=ALL", "--kill-on-bad-exit=1", f"--cpus-per-task={resources.cpus or 1}")
    return Plan(
        name=values.get("job-name", request.name),
        submission=f"unset {' '.join(unset)}\n{folders}{join(words)}{array}\n",
        resources=resources,
        adapter=wrapper.source("adapters/slurm.sh") + "truncate_logs=1\n" * truncates_logs,
        directives=lines,
        directory=values.get("chdir"),
        stdout=values.get("output"),
        stderr=values.get("error", values.get("output")),
        launcher=launcher if is_parallel else (),
        own_indices=_own_indices(values.get("array")),
        max_array_size=site.get("max_array_size", 1000),
        cluster=values.get("clusters") if "," not in values.get("clusters", "") else None,
    )


def _raw_options(resources: Resources) -> list[Option]:
    options = [o for o in parse_options(resources.options) if o.family not in _DROPPED]
    for stray in (o for o in options if not o.name):
        raise InvalidArgument(
            f"{stray.value!r} in options belongs to no option. Quote a value that holds spaces, and write a "
            "heterogeneous job with '#SBATCH hetjob' in its script."
        )
    return options


def _resource_options(resources: Resources) -> list[Option]:
    gpu = ":".join(filter(None, ("gpu", resources.gpu_type, str(resources.gpus))))
    values = {
        "cpus-per-task": resources.cpus,
        "ntasks": resources.ranks,
        "nodes": resources.nodes,
        "mem": resources.memory and f"{mebibytes(resources.memory)}M",
        "mem-per-cpu": resources.memory_per_cpu and f"{mebibytes(resources.memory_per_cpu)}M",
        "gres": resources.gpus and gpu,
        "tmp": resources.disk and f"{mebibytes(resources.disk)}M",
        "time": resources.time_limit and _format_time(resources.time_limit),
        "partition": resources.job_queue,
        "account": resources.account,
        "job-name": resources.job_name,
        "nodelist": resources.node,
    }
    return [option(name, value) for name, value in values.items() if value]


def _options_of(resources: Resources) -> list[Option]:
    """
    An argument removes its rivals from options. sbatch lets the last of a repeated option win by itself.
    """
    arguments = _resource_options(resources)
    rivals = {o.family for o in arguments} & {"mem", "gpus"} | ({"gpus"} if resources.gpus == 0 else set())
    return [*(o for o in _raw_options(resources) if o.family not in rivals), *arguments]


def _with_other_gres(given: list[Option], lower: list[Option]) -> list[Option]:
    """sbatch keeps only the last --gres, and ours should replace no more than its GPUs."""
    *earlier, ours = (o for o in (*lower, *given) if o.name == "gres")
    others = [part for o in earlier[-1:] for part in o.value.split(",") if part.partition(":")[0] != "gpu"]
    return [option("gres", ",".join([o.value, *others])) if o is ours else o for o in given]


def _our_options(request: Request, values: Mapping[str, str]) -> list[Option]:
    token = request.folder.token
    if "job-name" in values:
        ours = [option("comment", f"{values.get('comment', '')} airflow-hpc:{token}".strip())]
    else:
        ours = [option("job-name", request.name)]
    # A backslash turns off patterns, and is itself dropped.
    log = request.folder.scheduler_log
    log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    if request.is_array:
        # SLURM would put its own index into the script's patterns, so the wrapper fills them in.
        return [*ours, option("output", log), option("error", log), option("open-mode", "append")]
    if "output" not in values:
        ours.append(option("output", log))
    if request.resumes_own_array or values.keys().isdisjoint({"output", "error", "open-mode"}):
        ours.append(option("open-mode", "append"))
    return ours


def _log_folders(values: Mapping[str, str]) -> str:
    """Before 23.02, a job whose log folder is missing dies without a word."""
    lines = ""
    for pattern in filter(None, (values.get("output"), values.get("error"))):
        folder = pattern.rpartition("/")[0].replace("%%", "\0")
        folder = folder.replace("%x", values.get("job-name", "%x"))
        if folder and not re.search(r"%\d*[^u]", folder):
            parts = (quote(part.replace("\0", "%")) for part in folder.split("%u"))
            lines += "mkdir -p -- " + '"$(id -un)"'.join(parts) + "\n"
    return f"(cd -- {quote(values.get('chdir', '.'))} || exit\n{lines})\n" if lines else ""


def _own_indices(text: str | None) -> tuple[int, ...]:
    try:
        return expand_ranges((text or "").partition("%")[0].strip("[]"), MAX_ELEMENTS)
    except ValueError as error:
        raise InvalidArgument(f"--array={text} cannot be used: {error}.") from None


def _format_time(seconds: int) -> str:
    return f"{seconds // 86400}-{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def parse_slurm_time(text: str) -> int | None:
    """Seconds; None for no limit, and for text that sbatch will refuse."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return (
        int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
        or None
    )


def parse_slurm_size(text: str, bare_unit: int = MEBIBYTE) -> int | None:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGTP])B?)?", text, re.IGNORECASE)):
        return None
    return (
        int(float(found[1]) * (1024 ** ("KMGTP".index(found[2].upper()) + 1) if found[2] else bare_unit))
        or None
    )


def _effective(values: Mapping[str, str], request: Request) -> Resources:
    def count(*names: str) -> int | None:
        texts = (values.get(name, "").rpartition(":")[2].partition("-")[0] for name in names)
        return next((int(text) for text in texts if text.isdecimal()), None)

    per_node, nodes = count("ntasks-per-node", "tasks-per-node"), count("nodes")
    has_gpu_gres = values.get("gres", "").startswith("gpu")
    return Resources(
        cpus=count("cpus-per-task"),
        ranks=count("ntasks") or (per_node and per_node * (nodes or 1)) or nodes,
        nodes=nodes,
        memory=parse_slurm_size(values.get("mem", "")),
        memory_per_cpu=parse_slurm_size(values.get("mem-per-cpu", "")),
        gpus=count("gpus-per-node", "gpus", "gpus-per-task")
        or ((count("gres") or 1) if has_gpu_gres else None),
        gpu_type=request.resources.gpu_type or request.defaults.gpu_type,
        disk=parse_slurm_size(values.get("tmp", "")),
        time_limit=parse_slurm_time(values.get("time", "")),
        job_queue=values.get("partition"),
        account=values.get("account"),
    )
