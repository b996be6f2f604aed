"""From LSF's record of a job to its state and cause."""

from __future__ import annotations

from airflow_hpc_provider.cluster.schedulers.lsf.records import Record
from airflow_hpc_provider.jobs.states import JobInfo, State
from airflow_hpc_provider.jobs.units import mebibytes

_LIVE_STATES = {
    "PEND": State.PENDING,
    "PROV": State.PENDING,
    "WAIT": State.PENDING,
    "PSUSP": State.HELD,
    "USUSP": State.SUSPENDED,
    "SSUSP": State.SUSPENDED,
}
_REQUEUES = ("REQUEUE_OWNER", "REQUEUE_ADMIN", "REQUEUE_RC", "CHKPNT", "OTHER", "MC_RECALL")
_CAUSES = {
    f"TERM_{reason}": state
    for state, reasons in {
        State.TIME_LIMIT: ("RUNLIMIT", "CPULIMIT", "DEADLINE"),
        State.OUT_OF_MEMORY: ("MEMLIMIT", "SWAP"),
        State.CANCELLED: ("OWNER", "ADMIN", "FORCE_OWNER", "FORCE_ADMIN", "BUCKET_KILL"),
        State.PREEMPTED: ("PREEMPT", "LOAD", "WINDOW", "RC", *_REQUEUES),
        State.NODE_FAILURE: ("ZOMBIE", "REMOVE_HUNG_JOB"),
    }.items()
    for reason in reasons
}
_RUN_LIMIT_CODE = 140
_SCHEDULER_TICK = 60


def _term(record: Record) -> str | None:
    reason = record.exit_reason or ""
    return reason.partition(":")[0].strip() if reason.startswith("TERM_") else None


def lacks_cause(record: Record) -> bool:
    return record.status == "EXIT" and not _term(record)


def looks_successful(record: Record) -> bool:
    return record.is_done and not _term(record)


def may_return(record: Record) -> bool:
    """It reads as ended, but LSF may be about to queue it again, or to hear from its host."""
    if record.status != "EXIT" and not record.is_done:
        return record.status == "ZOMBI"
    return (_term(record) or "").removeprefix("TERM_") in _REQUEUES or record.is_to_be_requeued


def job_info(record: Record, *, give_time: bool = False) -> JobInfo:
    """With ``give_time``, a job that may return counts as suspended."""
    ended = (record.is_done or record.status in ("EXIT", "ZOMBI")) and not give_time
    if ended:
        state, reason = _ending(record)
    elif give_time:
        state, reason = State.SUSPENDED, _ending(record)[1]
    else:
        # An unknown word is not a final state.
        state = _LIVE_STATES.get(record.status or "", State.RUNNING)
        reason = "LSF has lost contact with its host" if record.status == "UNKWN" else record.wait_reason
    return JobInfo(
        record.job_id,
        state,
        record.index,
        name=record.name,
        user=record.user,
        job_queue=record.queue,
        native_state=record.status,
        reason=reason and reason.rstrip("; "),
        hopeless=state is State.PENDING and "never satisfied" in (reason or ""),
        exit_code=0 if state is State.COMPLETED else record.exit_code if ended else None,
        nodes=",".join(record.hosts) or None,
        submit_time=record.submit_time,
        # Until then, LSF shows estimates.
        start_time=None if state in (State.PENDING, State.HELD) else record.start_time,
        end_time=record.end_time if ended else None,
        usage=_usage(record) if ended else None,
    )


def _usage(record: Record) -> dict[str, int | float | str | None]:
    """The wrapper measures its own host better than LSF's samples do, but cannot see the others."""
    return {"peak_rss": record.max_memory} if record.max_memory and len(record.hosts) > 1 else {}


def _ending(record: Record) -> tuple[State, str | None]:
    if record.status == "ZOMBI":
        return State.NODE_FAILURE, "LSF gave it up on a host that does not answer; its processes may live on"
    # A killed job can be DONE, after "bkill -d" or if it trapped the signal.
    if term := _term(record):
        return _CAUSES.get(term, State.FAILED), record.exit_reason
    if record.is_to_be_requeued:
        return State.PREEMPTED, record.signalled
    if record.is_done:
        return State.COMPLETED, None
    return _weigh_evidence(record)


def _weigh_evidence(record: Record) -> tuple[State, str | None]:
    """volclava names no cause, and ends a job in the same way for bkill and for its memory."""
    if record.signalled:
        return State.CANCELLED, record.signalled
    code = record.exit_code or 0
    if record.run_limit and record.start_time and record.end_time and code > 128:
        slack = _SCHEDULER_TICK if code == _RUN_LIMIT_CODE else 0
        if record.end_time - record.start_time >= record.run_limit - slack:
            return State.TIME_LIMIT, f"ended by a signal at its run limit of {record.run_limit / 60:g} min"
    if record.memory_limit and record.max_memory and record.max_memory >= record.memory_limit and code > 128:
        used, limit = mebibytes(record.max_memory), mebibytes(record.memory_limit)
        return State.OUT_OF_MEMORY, f"ended by a signal after using {used} MB, with a limit of {limit} MB"
    if record.start_time is None and not code and not record.exit_reason:
        return State.CANCELLED, "removed from the queue before it started"
    return State.FAILED, record.exit_reason
