"""What a task does on a worker whatever its job is: remembering it, waiting for it and cancelling it."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.lifecycle.blocking import cancel_within, despite_outages
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.orphans import UNCOLLECTED_KEY
from airflow_hpc_provider.triggers.hpc import ConnectedTrigger, restore_trigger

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

    from airflow_hpc_provider.lifecycle.session import Access

_KEEP_STATE = timedelta(days=365)


class Visit:
    """One visit of a task to a worker: before it defers, or after."""

    def __init__(self, operator: BaseOperator, context: Context) -> None:
        self._task, self._context = operator, context
        self._ti: Any = context["ti"]
        self._store: Any = context["task_state_store"]
        self._log = TaskLog(operator.log.log)
        self._access: Access | None = None
        self._uncollected: ConnectedTrigger | None = None
        self._killed = False

    def _remember(self, key: str, **job: Any) -> None:
        self._store.set(key, {**job, "max_tries": self._ti.max_tries}, retention=_KEEP_STATE)

    def _may_adopt(self, remembered: dict[str, Any] | None) -> bool:
        """``max_tries`` stays the same on a retry, and rises on every clear."""
        return remembered is not None and bool(remembered["max_tries"] == self._ti.max_tries)

    def _answer_for(self, trigger: ConnectedTrigger) -> None:
        """Call it before submitting. From then on, however the task ends, the job is cancelled."""
        self._uncollected = trigger
        self._store.set(UNCOLLECTED_KEY, list(trigger.serialize()), retention=_KEEP_STATE)

    def _note_job_ended(self) -> None:
        self._uncollected = None
        self._store.delete(UNCOLLECTED_KEY)

    def _wait(self, trigger: ConnectedTrigger, *, deferrable: bool) -> dict[str, Any]:
        if deferrable:
            if self._was_ended_by_hand():
                self.kill()
            self._task.defer(trigger=trigger, method_name="execute_complete")
        return asyncio.run(trigger.follow())

    def _was_ended_by_hand(self) -> bool:
        """A task that is marked between two heartbeats gets no signal, and then no trigger either."""
        ti = self._ti
        map_index = -1 if ti.map_index is None else ti.map_index
        with suppress(Exception):
            states = ti.get_task_states(ti.dag_id, map_index, task_ids=[ti.task_id], run_ids=[ti.run_id])
            return list(states[ti.run_id].values()) in (["failed"], ["success"], ["skipped"])
        return False

    @property
    def _deadline(self) -> float | None:
        """Airflow does not enforce ``execution_timeout`` while a task is deferred."""
        timeout = self._task.execution_timeout
        return None if timeout is None else float((self._ti.start_date + timeout).timestamp())

    @property
    def _timeout(self) -> AirflowTaskTimeout:
        return AirflowTaskTimeout(
            f"The task ran past its execution_timeout of {self._task.execution_timeout}."
        )

    @property
    def _will_be_retried(self) -> bool:
        return bool(self._ti.try_number <= self._ti.max_tries)

    def give_up(self) -> None:
        """A retry adopts the job. Without one, nobody would ever collect it."""
        if not self._will_be_retried:
            self._cancel_remembered()

    def _cancel_remembered(self) -> None:
        if self._uncollected is None and (stored := self._store.get(UNCOLLECTED_KEY)):
            self._uncollected = restore_trigger(*stored)
            self._access = self._uncollected.hook().access()
        self.kill()

    def kill(self) -> None:
        """May run in a signal handler, so it uses a connection of its own and asks Airflow nothing."""
        self._killed = True
        trigger, access = self._uncollected, self._access
        if trigger is None or access is None:
            return

        def cancel() -> None:
            with access.open() as backend:
                cancel_within(backend, trigger.cancel)

        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(despite_outages, cancel, TaskLog(SILENT), 30).result()
        except HpcError as error:
            self._log.warning(
                "Could not cancel %s: %s\nA triggerer tries again once the run has ended.", trigger.job, error
            )
        else:
            self._log.info("Cancelled %s", trigger.job)
