"""What LSF's commands say about a request. Their exit codes decide nothing: nearly every error is 255."""

from __future__ import annotations

import re

from airflow_hpc_provider.cluster.schedulers.base import COMMAND_SECONDS, Reply
from airflow_hpc_provider.jobs.states import Accepted, Answer, Busy, Refused, Unclear

_SUBMITTED = re.compile(r"Job <([1-9]\d*)> is submitted.*")
_QUOTA = re.compile(r"threshold reached|reached its job limit", re.IGNORECASE)
_NEVER_ARRIVED = re.compile(
    r"Connection refused|LIM is down|non-LSF host|Cannot locate master|Master LIM is unknown"
    r"|No job Id can be used",
    re.IGNORECASE,
)
_WAITED = re.compile(r"Please wait|still trying|LSF is down|Cannot connect to LSF", re.IGNORECASE)
_BROKE_OFF = re.compile(
    r"time ?out|timed out|XDR|protocol error|internal error|End of file|System call failed|not connected"
    r"|cannot fork|Cannot allocate|library call(?!: Unable to open file)",
    re.IGNORECASE,
)
_USAGE = re.compile(r"^\s*Usage:.*", re.DOTALL | re.MULTILINE)
_MISUSE = re.compile(r"(?:illegal|invalid) option|option (?:cannot have|requires) an argument", re.IGNORECASE)
_KILL_SETTLED = re.compile(
    r"Job <(\d+(?:\[\d+\])?)>"
    r"(?: is being |: (?:Job has already finished|No matching job|Operation is in progress))"
)
_SETUP = "Put the line that loads LSF, such as 'source /path/to/profile.lsf', in the connection's setup."
_ADVICE = {
    "No such queue": "Check job_queue against the output of bqueues.",
    "User cannot use the queue": "'bqueues -u $USER' lists the queues that are open to you.",
    "Queue has been closed": "Choose another job_queue, or try again when it is open.",
    "hard limit": "Ask for less, or choose another job_queue; 'bqueues -l' shows the limits.",
    "Too many processors": "Lower cpus or ranks; bhosts shows the slots of each host.",
    "lsf.conf": _SETUP,
    "bsub: not found": _SETUP,
}


def is_outage(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_NEVER_ARRIVED, _WAITED, _BROKE_OFF))


def complaint(reply: Reply) -> str:
    """A command's own words, each line once."""
    words = _condense(reply.stderr) or _condense(reply.stdout[-500:])
    if reply.status in (124, 137):
        return f"no reply within {COMMAND_SECONDS} s. {words}".strip()
    return f"{words}\n{_SETUP}" if "lsf.conf" in words else words or f"exit status {reply.status}"


def _condense(text: str) -> str:
    lines = dict.fromkeys(line.rstrip() for line in _USAGE.sub("", text).splitlines())
    return "\n".join(filter(None, lines))


def read_submission(reply: str, status: int) -> Answer:
    if submitted := _SUBMITTED.search(reply):
        return Accepted(submitted[1], warning=_condense(_SUBMITTED.sub("", reply)))
    message = _condense(reply) or f"bsub printed nothing, and its exit status was {status}"
    # What comes before the last line may be a site's own text.
    verdict = reply.strip().rpartition("\n")[2]
    if status in (124, 137):
        return Unclear(f"bsub did not finish in time: {message}")
    if _QUOTA.search(verdict) and "not submitted" in verdict:
        return Busy(message, quota=True)
    if _NEVER_ARRIVED.search(verdict) and not _WAITED.search(reply):
        return Busy(message)
    # "Job not submitted" can be false after a time-out. A name before a colon is the user's own.
    if is_outage(re.sub(r"^\S+: ", "", verdict)):
        return Unclear(message)
    if "not submitted" in verdict or _MISUSE.search(reply) or _USAGE.search(reply) or status in (126, 127):
        advice = next((fix for cause, fix in _ADVICE.items() if cause in message), "")
        return Refused(f"{message}\n{advice}".strip())
    return Unclear(message)


def read_kills(text: str) -> set[str]:
    """The ids that bkill has dealt with, or that need nothing. An array may be answered for by element."""
    settled = set(_KILL_SETTLED.findall(text))
    return settled | {job_id.partition("[")[0] for job_id in settled}
