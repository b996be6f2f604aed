"""Following one job from its folder to its outcome. Nothing here is lost in a restart."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from airflow_hpc_provider.exceptions import RemoteError, SubmitRejected
from airflow_hpc_provider.jobs.journal import Journal, parse_journal
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import JobInfo, JobRef, State
from airflow_hpc_provider.jobs.verdicts import CLEAN, Ending, Outcome, Verdict, all_succeeded
from airflow_hpc_provider.lifecycle.batching import in_turns
from airflow_hpc_provider.lifecycle.cancelling import cancel_submissions, end_folderless, mark_cancelled
from airflow_hpc_provider.lifecycle.judge import Judge
from airflow_hpc_provider.lifecycle.ledger import Ledger
from airflow_hpc_provider.lifecycle.output import OutputRelay
from airflow_hpc_provider.lifecycle.report import PROGRESS_SECONDS, Reporter, Status
from airflow_hpc_provider.lifecycle.submitter import Submitter
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Subscription, Watcher

# Seconds until the scheduler is asked again about an ending that only it can explain.
_QUERY_DELAYS = (0.5, 2, 5, 5, 10, 20, 40)
_WHY_PENDING_DELAY = 3
_ELEMENTS_SHOWN = 20
_UNITS_PER_TURN = 250


class Follower:
    def __init__(
        self,
        watcher: Watcher,
        manifest: Manifest,
        log: TaskLog,
        *,
        show_output_in_try: int | None = None,
        on_change: Callable[[Status], None] = lambda _: None,
        on_seen_live: Callable[[], None] | None = None,
        rewind: Callable[[str | None], str | None] = lambda shown: shown,
    ) -> None:
        """
        With ``on_seen_live`` the scheduler is asked at once. It is called if the job is queued or running.

        ``rewind`` is given the record of the output already shown, and may return an earlier one.
        """
        self._watcher, self._manifest, self._log = watcher, manifest, log
        self._session = session = watcher.session
        self._folder = manifest.folder
        self._submitter = Submitter(watcher, manifest, log)
        self._ledger = Ledger(manifest, self._submitter.batches)
        self._subscription = Subscription(self._ledger.refs, log.trouble)
        self._reporter = Reporter(session, manifest, log, on_change)
        self._judge = Judge(session.backend.file_delay, watcher.spacing, manifest.wants_accounting)
        self._output: OutputRelay | None = None
        if show_output_in_try and (manifest.own_indices or manifest.elements <= _ELEMENTS_SHOWN):
            shares = min(manifest.elements, _ELEMENTS_SHOWN)
            self._output = OutputRelay(session, self._folder, show_output_in_try, log, shares)
        self._submission: asyncio.Task[None] | None = None
        self._batch_ended: asyncio.Event | None = None
        self._late_report: asyncio.TimerHandle | None = None
        self._cancelled = False
        self._on_seen_live, self._rewind = on_seen_live, rewind
        self._queries_asked = 0
        self._has_heard_from_scheduler = False

    async def run(self) -> Outcome:
        folder = self._folder
        with self._watcher.subscribed(self._subscription, folder.token, self._manifest.events):
            outcome, secrets, shown = await self._session.read_texts(
                [
                    folder.outcome,
                    folder.secrets,
                    self._output.record_path if self._output else folder.shown(0),
                ]
            )
            self._log.secrets = tuple(json.loads(secrets or "[]"))
            if self._output:
                self._output.restore(self._rewind(shown))
            if outcome:
                return await self._replay(Outcome.from_json(outcome))
            self._restart_submission()
            try:
                while not await self._observe():
                    await self._subscription.wake.wait()
            finally:
                if self._submission:
                    self._submission.cancel()
            return await self._conclude()

    async def cancel(self) -> None:
        """Returns once the scheduler has been told. ``run`` goes on until the job has really ended."""
        await mark_cancelled(self._session, self._folder)
        self._note_cancelled()
        await cancel_submissions(self._watcher, self._manifest)

    def _note_cancelled(self) -> None:
        if not self._cancelled:
            self._cancelled, self._queries_asked = True, 0
            if self._submission:
                self._restart_submission()

    def _restart_submission(self) -> None:
        if self._submission:
            self._submission.cancel()
        self._submission = asyncio.create_task(self._submit())
        self._submission.add_done_callback(lambda _: self._subscription.wake.set())

    async def _submit(self) -> None:
        if not self._cancelled and (await self._session.read_texts([self._folder.cancelled]))[0] is not None:
            self._cancelled = True
        if self._cancelled:
            await self._submitter.account_for_attempts()
            return
        try:
            await end_predecessors(self._watcher, self._manifest, self._log)
            await self._submitter.run(self._await_batch_end, self._subscription.wake.set)
        except SubmitRejected:
            self._cancelled = True
            await mark_cancelled(self._session, self._folder)

    async def _await_batch_end(self) -> None:
        while not self._submitted_has_ended:
            self._batch_ended = asyncio.Event()
            await self._batch_ended.wait()

    @property
    def _submitted_has_ended(self) -> bool:
        ledger, submitter = self._ledger, self._submitter
        return len(ledger.ended) >= submitter.submitted_units and all(
            map(ledger.has_ended, submitter.batches)
        )

    async def _observe(self) -> bool:
        """Take in what the watcher has brought. Returns whether everything has ended."""
        subscription, submitter = self._subscription, self._submitter
        subscription.wake.clear()
        if subscription.error:
            raise subscription.error
        assert self._submission
        if submitted_all := self._submission.done():
            self._submission.result()
        markers, rows, sweep = subscription.markers, subscription.rows, subscription.sweep
        subscription.markers, subscription.rows, subscription.sweep = [], None, False
        job_id = submitter.batches[0].ref.job_id if submitter.batches else None
        self._reporter.submission(job_id, submitter.submit_time, submitter.waiting_for)

        changed = await self._units_with_news(markers, look_at_all=sweep or rows is not None)
        for start in range(0, len(changed), _UNITS_PER_TURN):
            await self._read_journals(changed[start : start + _UNITS_PER_TURN])
        if rows is not None:
            await self._weigh(rows)
        if (all_ended := self._submitted_has_ended) and self._batch_ended:
            self._batch_ended.set()
        finished = submitted_all and all_ended
        if not finished:
            self._reporter.progress(unit.journal for unit in self._ledger.open.values())
            if changed and self._manifest.is_array:
                self._report_again_later()
            self._schedule_query()
            if self._output:
                await self._output.save()
        with suppress(RemoteError):
            await self._session.remove([f"{self._manifest.events}/{name}" for name in markers])
        return finished

    def _report_again_later(self) -> None:
        """Progress that came too soon after the last is told even if nothing else happens."""
        if self._late_report:
            self._late_report.cancel()
        self._late_report = asyncio.get_running_loop().call_later(
            PROGRESS_SECONDS, self._subscription.wake.set
        )

    async def _units_with_news(self, markers: list[str], *, look_at_all: bool) -> list[int]:
        numbers = []
        for _, number, event, *_ in (f"{marker}...".split(".") for marker in markers):
            numbers.append(number)
            if event == "end" and number.isdecimal() and int(number) not in self._ledger.ended:
                # The journal can lag behind its marker.
                self._ledger.unit(int(number)).marked_as_ended = True
                self._queries_asked = 0
        if look_at_all:
            journals, control = await self._session.list_folders(
                [self._folder.journals, self._folder.control]
            )
            numbers += journals or ()
            if self._folder.cancelled.rpartition("/")[2] in (control or ()):
                self._note_cancelled()
        units = {int(number) for number in numbers if number.isdecimal()}
        return sorted(unit for unit in units - self._ledger.ended.keys() if unit < self._manifest.units)

    async def _read_journals(self, numbers: list[int]) -> None:
        texts = await self._session.read_texts([self._folder.journal(number) for number in numbers])
        for number, text in zip(numbers, texts, strict=True):
            if not text:
                continue
            unit = self._ledger.unit(number)
            unit.journal = parse_journal(text)
            self._reporter.started(unit.journal)
            if ending := self._judge.by_journal(unit, time.monotonic()):
                await self._settle(number, ending)
            elif self._output and not self._manifest.is_array and unit.journal.runs:
                await self._output.relay(unit.journal, 0, "", final=False)
            if self._manifest.pack > 1:
                await asyncio.sleep(0)

    async def _weigh(self, answers: dict[JobRef, list[JobInfo]]) -> None:
        manifest, now = self._manifest, time.monotonic()
        self._has_heard_from_scheduler = True
        self._queries_asked += 1
        self._reporter.scheduler_says(
            (row for rows in answers.values() for row in rows),
            has_result=any(unit.journal.end for unit in self._ledger.open.values()),
        )
        if not answers:
            self._log.once(
                "no answer", "Waiting for the scheduler to answer about this job, which is not affected."
            )
        async for number, row in in_turns(self._ledger.rows(answers), _UNITS_PER_TURN):
            is_live = row is not None and not row.state.ended
            known = self._ledger.open.get(number)
            if is_live and self._on_seen_live and (known is None or known.journal.end is None):
                self._on_seen_live()
            if is_live and not known:
                continue
            unit = self._ledger.unit(number)
            # A wrapper that finds the folder marked fails at once, and writes no journal to wait for.
            if self._cancelled and not unit.journal.runs and (row is None or row.state is State.FAILED):
                await self._settle(number, Ending(State.CANCELLED))
            elif ending := self._judge.by_scheduler(unit, row, now, manifest.group_of(number).time_limit):
                await self._settle(number, ending)
        if self._cancelled:
            await self._session.cancel(
                [ref for ref, rows in answers.items() if any(not r.state.ended for r in rows)]
            )

    def _schedule_query(self) -> None:
        in_doubt = any(unit.awaits_scheduler for unit in self._ledger.open.values())
        if self._on_seen_live and self._submitter.batches and not self._has_heard_from_scheduler:
            self._watcher.hurry(self._subscription, 0)
        elif (in_doubt or self._cancelled) and self._queries_asked < len(_QUERY_DELAYS):
            self._watcher.hurry(self._subscription, _QUERY_DELAYS[self._queries_asked])
        elif (
            self._submitter.batches and not self._has_heard_from_scheduler and not self._reporter.status.start
        ):
            self._watcher.hurry(self._subscription, _WHY_PENDING_DELAY)
        elif not (in_doubt or self._cancelled):
            self._watcher.stop_hurrying(self._subscription)
            self._queries_asked = 0

    async def _settle(self, number: int, ending: Ending) -> None:
        journal = self._ledger.unit(number).journal
        if (
            self._cancelled
            and ending.state in (State.COMPLETED, State.FAILED, State.LOST)
            and not all_succeeded(journal)
        ):
            ending = replace(ending, state=State.CANCELLED, reason=None)
        if ending.state is State.CANCELLED and not self._cancelled and self._ends_a_part(number):
            self._log.warning("A part of the array was cancelled, so the rest is not submitted.")
            await mark_cancelled(self._session, self._folder)
            self._note_cancelled()
        job_id = self._ledger.close(number, ending)
        self._watcher.note_job_ended()
        await self._show_output(number, journal)
        await self._reporter.unit_ended(number, job_id, journal, ending)

    def _ends_a_part(self, number: int) -> bool:
        """Cancelling a whole job shows in its last unit, while cancelling one element rarely does."""
        submitter = self._submitter
        return submitter.submitted_units < self._manifest.units and any(
            number == batch.numbers[-1] for batch in submitter.batches
        )

    async def _show_output(self, number: int, journal: Journal) -> None:
        if self._output and journal.runs and number < 5 * _ELEMENTS_SHOWN:
            own = self._manifest.own_indices
            for index in self._manifest.indices_of(number):
                prefix = f"{own[index] if own else index} " if self._manifest.is_array else ""
                await self._output.relay(journal, index, prefix, final=True)

    async def _conclude(self) -> Outcome:
        manifest, submitter = self._manifest, self._submitter
        never_submitted = (
            Ending(State.CANCELLED) if self._cancelled else Ending(State.LOST, "its folder is gone")
        )
        async for number in in_turns(range(submitter.submitted_units, manifest.units), _UNITS_PER_TURN):
            if number not in self._ledger.ended:
                await self._settle(number, never_submitted)
        claimants = self._ledger.claimants
        if submitter.may_have_duplicates:
            await self._session.cancel(
                [ref for ref in await submitter.find_all() if ref.job_id not in claimants]
            )
        verdict, message = self._reporter.conclusion()
        if submitter.rejection:
            verdict, message = Verdict(State.FAILED, "the submission was refused"), submitter.rejection
        status = self._reporter.status
        outcome = Outcome(
            verdict,
            message,
            min(claimants) if claimants and not manifest.is_array else status.job_id,
            status.submit,
            {number: ending for number, ending in self._ledger.ended.items() if ending is not CLEAN},
            tuple((batch.first, batch.units, batch.ref.job_id) for batch in submitter.batches),
            status.queue,
            rejected=bool(submitter.rejection),
        )
        text = await self._session.in_thread(outcome.to_json)
        with suppress(RemoteError):
            await self._session.write_texts(
                [(self._folder.outcome, text), *(self._output.unsaved() if self._output else ())]
            )
        return outcome

    async def _replay(self, outcome: Outcome) -> Outcome:
        """The job had already been followed to its end; show what this try's log still lacks."""
        if self._output:
            numbers = range(min(self._manifest.units, 5 * _ELEMENTS_SHOWN))
            texts = await self._session.read_texts([self._folder.journal(number) for number in numbers])
            for number, text in zip(numbers, texts, strict=True):
                await self._show_output(number, parse_journal(text or ""))
            await self._output.save()
        return outcome


async def end_predecessors(watcher: Watcher, manifest: Manifest, log: TaskLog) -> None:
    """Cancel the jobs of earlier tries, and return once each is known to have ended."""
    folders = list(map(JobFolder, manifest.predecessors))
    texts = await watcher.session.read_texts(
        [path for folder in folders for path in (folder.manifest, folder.outcome)]
    )
    for folder, text, outcome in zip(folders, texts[::2], texts[1::2], strict=True):
        if outcome:
            continue
        log.once(folder.path, "Making sure that the job of an earlier try has ended: %s", folder.path)
        if text is None:
            await end_folderless(watcher, manifest, folder)
            continue
        follower = Follower(watcher, replace(Manifest.from_json(text), predecessors=()), TaskLog(SILENT))
        await follower.cancel()
        await follower.run()
