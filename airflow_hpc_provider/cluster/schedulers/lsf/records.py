"""Reading bjobs and bhist."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_hpc_provider.cluster.schedulers.lsf.site import read_size

# Free text comes last. A job of ours has its token in the last two, however they are split.
FIELDS = (
    *("jobid", "stat", "user", "queue", "exec_host", "exit_code", "submit_time", "start_time"),
    *("finish_time", "max_mem", "exit_reason", "pend_reason", "job_name", "job_description"),
)
DELIMITER = "^"

_INDEX = re.compile(r"(.*)\[(\d+)\]")
_NOT_FOUND = re.compile(r"^Job <(.*?)> is not found", re.MULTILINE)
_NONE_FOUND = re.compile(r"^No (?:\w+ )?job found", re.MULTILINE)
_TIME = re.compile(r"([A-Z][a-z]{2}) +(\d+) (\d\d:\d\d)(:\d\d)?(?: (\d{4}))?")
_HEADER = re.compile(r"^Job ?<(\d+)(?:\[(\d+)\])?>,", re.MULTILINE)
_EVENT = re.compile(
    r"^[A-Z][a-z]{2} ([A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d(?: \d{4})?): (?:\[\d+\] ?)?(.*)", re.MULTILINE
)
# Long forms break lines anywhere, and indent the rest by the width of a date.
_WRAP = re.compile(r"\n(?: {26}| {21})")
_STATUS_AFTER = {
    "Submitted": "PEND",
    "Pending": "PEND",
    "Dispatched": "RUN",
    "Start": "RUN",
    "start": "RUN",
    "Running": "RUN",
    "Suspended": "SSUSP",
    "Unknown": "UNKWN",
    "Done": "DONE",
    "Completed<done>": "DONE",
    "Exited": "EXIT",
    "Completed<exit>": "EXIT",
}


@dataclass(slots=True)
class Record:
    """One job or array element, in LSF's own terms. Times are epoch seconds."""

    job_id: str
    status: str | None = None
    index: int | None = None
    name: str | None = None
    label: str = ""
    """The text in which a token is looked for."""
    user: str | None = None
    queue: str | None = None
    hosts: tuple[str, ...] = ()
    exit_code: int | None = None
    exit_reason: str | None = None
    wait_reason: str | None = None
    submit_time: int | None = None
    start_time: int | None = None
    end_time: int | None = None
    run_limit: float | None = None
    memory_limit: int | None = None
    max_memory: int | None = None
    signalled: str | None = None
    """From bhist: the last request to kill or requeue the latest run."""

    @property
    def is_done(self) -> bool:
        return self.status in ("DONE", "PDONE", "POST_DONE")

    @property
    def is_to_be_requeued(self) -> bool:
        return "REQUEUE" in (self.signalled or "")


def read_unknown(text: str) -> set[str]:
    """The ids or names that bjobs says it does not know."""
    return set(_NOT_FOUND.findall(text))


def says_no_jobs(text: str) -> bool:
    return bool(_NONE_FOUND.search(text) or _NOT_FOUND.search(text))


def read_rows(text: str, now: float, fields: tuple[str, ...] = FIELDS) -> list[Record]:
    """The output of ``bjobs -o``. Notices and headers are passed over."""
    records = []
    for line in text.splitlines():
        values = [value.strip() for value in line.split(DELIMITER, len(fields) - 1)]
        if len(values) != len(fields) or not values[0].isdigit():
            continue
        row = {field: value for field, value in zip(fields, values, strict=True) if value not in ("", "-")}
        name, index = _split_index(row.get("job_name"))
        code = row.get("exit_code", "")
        records.append(
            Record(
                values[0],
                row.get("stat"),
                index,
                name,
                label=f"{row.get('job_name')} {row.get('job_description')}",
                user=row.get("user"),
                queue=row.get("queue"),
                hosts=_hosts(row.get("exec_host", "").split(":")),
                exit_code=int(code) if code.isdigit() else None,
                exit_reason=row.get("exit_reason"),
                wait_reason=row.get("pend_reason"),
                submit_time=read_time(row.get("submit_time", ""), now),
                start_time=read_time(row.get("start_time", ""), now),
                end_time=read_time(row.get("finish_time", ""), now),
                max_memory=read_size(row.get("max_mem", ""), None),
            )
        )
    return records


def read_long(text: str, now: float) -> list[Record]:
    """The output of ``bjobs -l``, ``bjobs -UF`` or ``bhist -l``."""
    _, *parts = _HEADER.split(_WRAP.sub("", text))
    return [
        _read_record(job_id, index, body, now)
        for job_id, index, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]


def read_array_signals(text: str, now: float) -> dict[str, list[tuple[int, str]]]:
    """From ``bhist -t``: by job id, the time and words of each request to kill or requeue the whole job."""
    signals = defaultdict(list)
    for stamp, event in _EVENT.findall(text):
        if request := re.match(r"Job <(\d+)>, signal (<(?:KILL|REQUEUE\w*)>)", event):
            signals[request[1]].append(
                (read_time(stamp, now) or 0, f"Signal {request[2]} requested for the array")
            )
    return signals


def _read_record(job_id: str, index: str | None, body: str, now: float) -> Record:
    header, _, rest = body.partition("\n")
    # The name and the command are the user's text, and may imitate anything.
    parts = re.match(r"(?: ?Job ?Name ?<(.*?)>,)? ?[Uu]ser ?<([^>]*)>(.*?)(?:, ?Command ?<|$)", header)
    name, user, facts = parts.groups() if parts else (None, None, "")
    record = Record(job_id, index=int(index) if index else None, name=name, label=header, user=user)
    if index:
        record.name = _split_index(name)[0]
    for stamp, event in _EVENT.findall(rest):
        _apply_event(record, event, read_time(stamp, now))
    record.status = _find(r"Status ?<(\w+)>", facts) or record.status
    record.queue = _find(r"Queue ?<([^>]*)>", facts) or record.queue
    record.wait_reason = _find(r"(?:PENDING|SUSPENDING) REASONS:\n +(.*)", rest)
    if minutes := _find(r"(\S+) min", _limit("RUNLIMIT", rest)):
        record.run_limit = float(minutes) * 60
    record.memory_limit = read_size(_limit("MEMLIMIT", rest), "KB")
    record.max_memory = read_size(_find(r"MAX MEM: ([^;]*)", rest) or "", None)
    return record


def _apply_event(record: Record, event: str, time: int | None) -> None:
    # A space may be lost where the line was broken.
    packed = event.replace(" ", "")
    if re.match(r"Signal<(KILL|REQUEUE\w*)>requested", packed):
        record.signalled = event.rstrip(";. ")
    status = next((status for start, status in _STATUS_AFTER.items() if packed.startswith(start)), None)
    if packed.startswith("Submitted"):
        record.submit_time = time
        record.queue = _find(r"toQueue<([^>]*)>", packed)
    elif status == "PEND" or (status == "RUN" and record.end_time):
        # Only the latest run counts. A job that is requeued after it has ended gets no Pending event.
        record.exit_code = record.exit_reason = record.signalled = record.start_time = record.end_time = None
    if status == "RUN":
        record.start_time = record.start_time or time
        if hosts := _find(r"^(?:Dispatched|[Ss]tarted)[^<]*((?:<[^>]*>)+)", packed):
            record.hosts = _hosts(hosts[1:-1].split("><"))
    elif status in ("DONE", "EXIT"):
        record.end_time = time
        record.exit_reason = _find(r"(TERM_[A-Z_]+[^;.]*)", event) or record.exit_reason
        if code := re.match(r"Exited(?:withexitcode|(bysignal))(\d+)", packed):
            record.exit_code = int(code[2]) + (128 if code[1] else 0)
    record.status = status or record.status


def _limit(name: str, text: str) -> str:
    """Limits are printed as a row of names over a row of values, each a number and a unit."""
    table = re.search(rf"\n((?: +[A-Z]+LIMIT)*) +{name}\b.*\n(.*)", text)
    if not table:
        return ""
    values: list[str] = re.findall(r"(?<!\S)\d+(?:\.\d+)? [A-Za-z]+", table[2])
    return "".join(values[len(table[1].split()) :][:1])


def _find(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


def _split_index(name: str | None) -> tuple[str | None, int | None]:
    element = _INDEX.fullmatch(name or "")
    return (element[1], int(element[2])) if element else (name, None)


def _hosts(slots: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(slot.rpartition("*")[2] for slot in slots if slot))


def read_time(text: str, now: float) -> int | None:
    """A time in UTC. Without a year it is the latest such time that is not days ahead of ``now``."""
    if not (found := _TIME.search(text)):
        return None
    month, day, clock, seconds, year = found.groups()
    latest = now + 2 * 86400
    this_year = datetime.fromtimestamp(latest, UTC).year
    for candidate in [int(year)] if year else [this_year, this_year - 1]:
        with suppress(ValueError):
            number = "JanFebMarAprMayJunJulAugSepOctNovDec".index(month) // 3 + 1
            moment = datetime.fromisoformat(f"{candidate}-{number:02}-{day:0>2}T{clock}{seconds or ''}Z")
            if year or moment.timestamp() <= latest:
                return int(moment.timestamp())
    return None
