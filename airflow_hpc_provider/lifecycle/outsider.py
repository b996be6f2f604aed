"""Jobs that have no folder of ours, known only by their id."""

from __future__ import annotations

import time
from collections.abc import Sequence

from airflow_hpc_provider.exceptions import JobNotFound
from airflow_hpc_provider.jobs.states import JobInfo, JobRef, State
from airflow_hpc_provider.lifecycle.judge import MAY_BE_REQUEUED
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.watcher import Subscription, Watcher

_MISSES = 3


def ref_by_id(job_id: object, cluster: str | None = None) -> JobRef:
    """Takes ``812;cluster`` too, as ``sbatch --parsable`` prints it."""
    number, _, named_cluster = str(job_id).strip().partition(";")
    return JobRef(number, cluster=named_cluster or cluster)


def whole_job(rows: Sequence[JobInfo]) -> JobInfo:
    """An array runs while any element does, and has completed only if all have."""
    return min(
        rows, key=lambda row: (row.state is not State.RUNNING, row.state.ended, row.state is State.COMPLETED)
    )


async def follow_outsider(watcher: Watcher, ref: JobRef, log: TaskLog) -> JobInfo:
    subscription = Subscription(lambda: [ref], log.trouble)
    last: JobInfo | None = None
    misses, since = 0, time.monotonic()
    with watcher.subscribed(subscription):
        watcher.hurry(subscription, 0)
        while True:
            await subscription.wake.wait()
            subscription.wake.clear()
            if subscription.error:
                raise subscription.error
            answer, subscription.rows = subscription.rows, None
            if (rows := (answer or {}).get(ref)) is None:
                continue
            if not rows:
                misses += 1
                if misses >= _MISSES:
                    raise JobNotFound(
                        f"{watcher.session.backend.name} knows no job {ref.job_id}. The id is wrong, or "
                        "the job ended too long ago for the scheduler to remember how."
                    )
                watcher.hurry(subscription, watcher.spacing)
                continue
            job, misses = whole_job(rows), 0
            for level, note in (note for row in rows for note in row.notes):
                log.once(note, "%s", note, level=level)
            if last is None or (job.state, job.reason) != (last.state, last.reason):
                log.info("Job %s is %s%s", ref.job_id, job.state, f": {job.reason}" if job.reason else "")
                since = time.monotonic()
            last = job
            if job.state in MAY_BE_REQUEUED and time.monotonic() - since < watcher.spacing:
                watcher.hurry(subscription, watcher.spacing)
            elif job.state.ended:
                return job
