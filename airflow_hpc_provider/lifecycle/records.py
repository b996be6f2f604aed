"""Trace records, from journals and the scheduler's figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from airflow_hpc_provider.jobs.journal import ElementResult, Fields, Journal
from airflow_hpc_provider.jobs.manifest import Group, Manifest
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.verdicts import Ending, Verdict
from airflow_hpc_provider.trace.fields import FIELDS

Record = dict[str, Any]

_COUNTERS = ("rchar", "wchar", "syscr", "syscw", "read_bytes", "write_bytes", "vol_ctxt", "inv_ctxt")
_PEAKS = ("rss", "vmem", "peak_rss", "peak_vmem", "%mem")
# USER_HZ is 100 on every Linux that runs a cluster.
_MS_PER_TICK = 10


def status_of(state: State) -> str:
    return {State.COMPLETED: "COMPLETED", State.CANCELLED: "ABORTED"}.get(state, "FAILED")


def job_record(
    manifest: Manifest, group: Group, known: Mapping[str, Any], element: int | None = None
) -> Record:
    """The fields that do not depend on how the job ran."""
    token = manifest.folder.token
    labels = [manifest.map_index if manifest.map_index >= 0 else None, element, known.get("tag")]
    suffix = " / ".join(str(label) for label in labels if label is not None)
    return {
        **dict.fromkeys(FIELDS),
        **known,
        "task_id": token if element is None else f"{token}.{element}",
        "hash": f"{token[:2]}/{token[2:8]}",
        "process": manifest.task_id,
        "name": f"{manifest.task_id} ({suffix})" if suffix else manifest.task_id,
        "attempt": manifest.try_number,
        "workdir": manifest.directory,
        "queue": manifest.job_queue,
        "cpus": group.cpus,
        "memory": group.memory,
        "disk": group.disk,
        "time": group.time_limit and group.time_limit * 1000,
        "accelerator": group.gpus,
        "accelerator_type": group.gpu_type,
        "executor": manifest.backend,
    }


def run_record(
    journal: Journal, result: ElementResult | None, ending: Ending, verdict: Verdict, submit: int | None
) -> Record:
    """The fields that tell how one element ran."""
    fields, run = (result.fields, result.start) if result else (Fields(), journal.start)
    is_alone = (run.number("elements") or 1) == 1
    start = fields.number("start")
    if start is None and is_alone:
        start = run.number("at") or (ending.start_time and ending.start_time * 1000)
    complete = fields.number("complete") or (ending.end_time and max(ending.end_time * 1000, start or 0))
    realtime = fields.number("realtime")
    if realtime is None and start and complete and result is None:
        realtime = complete - start
    usage = dict(ending.usage)
    measured = _measured(fields)
    steps = (journal.end or Fields()).get("steps")
    if steps == "nodes" or (steps and usage.get("steps") != 0):
        # The wrapper saw only itself and a launcher.
        own_peak, measured = measured.get("peak_rss"), {"cpu_ms": usage.get("cpu_ms")} if is_alone else {}
        if is_alone and usage.get("peak_rss"):
            measured["peak_rss"] = max(usage["peak_rss"], own_peak or 0)
    cpu_ms, total_memory = measured.pop("cpu_ms", None), run.number("total_memory_kb")
    record = {
        "status": status_of(verdict.state),
        "exit": verdict.exit_code,
        "submit": submit,
        "start": start,
        "complete": complete,
        "duration": max(complete - submit, realtime or 0) if complete and submit else None,
        "realtime": realtime,
        "%cpu": round(100 * cpu_ms / realtime, 1) if cpu_ms is not None and realtime else None,
        "hostname": run.get("node") or ending.nodes,
        "cpu_model": run.get("cpu_model") or None,
        "scratch": fields.get("scratch"),
        **measured,
    }
    if total_memory and record.get("peak_rss"):
        record["%mem"] = round(100 * record["peak_rss"] / (total_memory * 1024), 1)
    told = {name.removeprefix("trace."): value for name, value in run.items() if name.startswith("trace.")}
    for name, value in (told | usage).items():
        if name in FIELDS and record.get(name) is None and (is_alone or FIELDS[name] == "str"):
            record[name] = value
    return record


def _measured(fields: Fields) -> Record:
    def size(*names: str) -> int | None:
        return max(*(fields.number(name) or 0 for name in names), 0) * 1024 or None

    ticks = fields.number("cpu_ticks")
    peak = size("rss_kb", "peak_kb", "time_peak_kb", "cgroup_peak_kb")
    return {
        "cpu_ms": None if ticks is None else ticks * _MS_PER_TICK,
        "peak_rss": peak,
        "rss": size("rss_kb") or peak,
        "vmem": size("vmem_kb"),
        "peak_vmem": size("peak_vmem_kb"),
        **{name: fields.number(name) for name in _COUNTERS},
    }


def _time_at_work(elements: Sequence[Record]) -> int | None:
    """The time during which any element ran, and so without waits in the queue or between tries."""
    spans = sorted((e["start"], e["complete"]) for e in elements if e["start"] and e["complete"])
    total = reached = 0
    for start, complete in spans:
        total += max(complete - max(start, reached), 0)
        reached = max(reached, complete)
    return total if spans else None


def array_record(whole: Record, elements: Sequence[Record]) -> tuple[Record, list[Record]]:
    """The array's own record, and for each element the fields that not all share with it."""

    def values(name: str) -> list[Any]:
        return [value for element in elements if (value := element[name]) is not None]

    whole = dict(whole)
    for name in FIELDS:
        if whole[name] is None and all(element[name] == elements[0][name] for element in elements):
            whole[name] = elements[0][name]
    whole |= {name: sum(found) if (found := values(name)) else None for name in _COUNTERS}
    whole |= {name: max(values(name), default=None) for name in (*_PEAKS, "complete")}
    whole |= {name: min(values(name), default=None) for name in ("submit", "start")}
    whole["duration"] = whole["complete"] - whole["submit"] if whole["complete"] and whole["submit"] else None
    whole["realtime"] = _time_at_work(elements)
    busy = [(e["%cpu"], e["realtime"]) for e in elements if e["%cpu"] is not None and e["realtime"]]
    whole["%cpu"] = round(fmean(*zip(*busy, strict=True)), 1) if busy else None
    differing = [name for name in FIELDS if any(element[name] != whole[name] for element in elements)]
    return whole, [{name: element[name] for name in differing} for element in elements]
