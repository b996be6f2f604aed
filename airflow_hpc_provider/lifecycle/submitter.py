"""Submitting a job's units once each, from the worker or the triggerer, whoever died in between."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from enum import Enum, auto
from typing import NamedTuple

from airflow_hpc_provider.exceptions import CannotRun, RemoteError, SubmitRejected
from airflow_hpc_provider.jobs.attempts import CANCELLED, SUBMIT_SECONDS, Attempt, parse_attempt
from airflow_hpc_provider.jobs.backend import Batch
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.states import Accepted, Answer, Busy, JobRef, Refused, Unclear
from airflow_hpc_provider.lifecycle.task_log import TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher

_MOST_UNCLEAR_ANSWERS = 5


class Submitted(NamedTuple):
    first: int
    units: int
    ref: JobRef

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.units)


class Step(Enum):
    DONE = auto()
    READY = auto()
    """The next attempt may be made."""
    BUSY = auto()
    """It may be made once there is room."""
    UNSURE = auto()
    """The last attempt may yet turn out to have made a job."""
    FOLDER_GONE = auto()


class Submitter:
    """Attempt N+1 is claimed only once attempt N is understood, so the accepted ones tile the units."""

    def __init__(self, watcher: Watcher, manifest: Manifest, log: TaskLog) -> None:
        self._watcher, self._manifest, self._log = watcher, manifest, log
        self._session = watcher.session
        self.batches: list[Submitted] = []
        self.submit_time: int | None = None
        self.may_have_duplicates = False
        self.waiting_for: str | None = None
        self._next_attempt = 0
        self._next_size = manifest.max_array_size
        self._last: Answer | None = None
        self._unclear_answers = 0
        self._doubted_since: float | None = None
        self._next_look = 0.0
        """Seconds into the doubt."""
        self._had_doubts = False

    @property
    def submitted_units(self) -> int:
        return self.batches[-1].first + self.batches[-1].units if self.batches else 0

    @property
    def rejection(self) -> str | None:
        if not isinstance(self._last, Refused):
            return None
        return (
            f"{self._manifest.backend} refused the job: {self._last.message}\n"
            f"The submit command is in {self._manifest.folder.submission(0)}"
        )

    async def submit_what_fits(self) -> None:
        """Submit until done, or until something has to be waited for."""
        while await self.read_attempts() is Step.READY and not (
            self.batches and self._manifest.one_batch_at_a_time
        ):
            await self._submit_next()

    async def run(
        self, room_for_batch: Callable[[], Awaitable[None]], on_progress: Callable[[], None]
    ) -> None:
        """Submit everything. ``room_for_batch`` returns once all that is submitted has ended."""
        while (step := await self._read_until_sure()) in (Step.READY, Step.BUSY):
            on_progress()
            if self.waiting_for and self.waiting_for != CANCELLED:
                self._log.once("busy", "Waiting to submit, which uses no retry. %s", self.waiting_for)
            if self._manifest.one_batch_at_a_time:
                await room_for_batch()
            async with self._watcher.turn_to_submit() if step is Step.BUSY else nullcontext():
                await self._submit_next()

    async def account_for_attempts(self) -> None:
        """Find out what was submitted, and submit no more."""
        with suppress(SubmitRejected):
            await self._read_until_sure()

    async def _read_until_sure(self) -> Step:
        gone_until, pause = time.monotonic() + self._session.backend.file_delay, self._watcher.spacing / 2
        while (step := await self.read_attempts()) in (Step.UNSURE, Step.FOLDER_GONE):
            if step is Step.FOLDER_GONE:
                self._log.once("gone", "The job's folder is gone, or cannot be read: %s", self._manifest.path)
                self.may_have_duplicates = True
                if not self.batches and (found := await self.find_all()):
                    self.batches.append(Submitted(0, self._manifest.units, found[0]))
                    continue
                if time.monotonic() >= gone_until:
                    break
                pause = min(2 * pause, gone_until - time.monotonic())
            await asyncio.sleep(pause)
        return step

    async def find_all(self) -> list[JobRef]:
        """Every job that carries the token, recorded or not."""
        ids = await self._session.find(self._manifest.ref("", self.submit_time))
        return [self._manifest.ref(job_id, self.submit_time) for job_id in ids]

    async def read_attempts(self) -> Step:
        """Catch up with the folder, where others may have made attempts too."""
        folder = self._manifest.folder
        [names] = await self._session.list_folders([folder.attempts])
        if names is None:
            return Step.DONE if self.submitted_units == self._manifest.units else Step.FOLDER_GONE
        numbers = range(self._next_attempt, sum(map(str.isdecimal, names)))
        texts = await self._session.read_texts(
            [path for number in numbers for path in (folder.attempt(number), folder.found(number))]
        )
        for number, text, found in zip(numbers, texts[::2], texts[1::2], strict=True):
            if number < self._next_attempt:
                continue
            attempt = parse_attempt(number, text or "")
            answer = await self._understand(attempt, found, is_last=number == numbers[-1])
            if answer is None:
                return Step.UNSURE
            if number == self._next_attempt:
                self._note(attempt, answer)
        if self.rejection:
            raise SubmitRejected(self.rejection)
        if self.submitted_units == self._manifest.units:
            return Step.DONE
        return Step.BUSY if self.waiting_for else Step.READY

    async def _understand(
        self, attempt: Attempt | None, found: str | None, *, is_last: bool
    ) -> Answer | None:
        if attempt and self.submit_time is None:
            self.submit_time = attempt.time
        answer: Answer = Unclear("The submit command left no reply.")
        if attempt and attempt.reply == CANCELLED:
            return Busy(CANCELLED)
        if attempt and attempt.reply is not None:
            answer = self._session.backend.read_answer(attempt.reply, attempt.status)
        if not isinstance(answer, Unclear):
            return answer
        if found or not is_last:
            self.may_have_duplicates = True
            return Accepted(found.strip()) if found else answer
        return await self._look_for_job(attempt, answer)

    async def _look_for_job(self, attempt: Attempt | None, answer: Unclear) -> Answer | None:
        self._doubted_since = self._doubted_since or time.monotonic()
        doubted_for = time.monotonic() - self._doubted_since
        in_flight = attempt is None or attempt.reply is None
        if doubted_for < max(self._next_look, in_flight * self._watcher.spacing / 2):
            return None
        # A request that timed out can still land. If it lands even later, the wrapper's claim stops it.
        patience = SUBMIT_SECONDS + 10 if in_flight else 2 * self._watcher.spacing
        self._next_look = min(2 * doubted_for + self._watcher.spacing / 2, patience)
        self.may_have_duplicates = True
        self._log.once(
            "unclear",
            "It is unclear whether the job was accepted, so it is being looked for by its token. %s",
            answer.message,
        )
        if attempt and (job_id := await self._job_made_by(attempt.batch)):
            with suppress(RemoteError):
                await self._session.write_texts([(self._manifest.folder.found(attempt.batch.number), job_id)])
            return Accepted(job_id)
        long_ago = attempt is not None and time.time() - attempt.time > 2 * SUBMIT_SECONDS
        return answer if doubted_for >= patience or long_ago else None

    async def _job_made_by(self, batch: Batch) -> str | None:
        known = {submitted.ref.job_id for submitted in self.batches}
        unknown = [ref.job_id for ref in await self.find_all() if ref.job_id not in known]
        # A stray job could hold another part of the array. Submitting again is safe; mistaking it is not.
        is_certain = batch.units == self._manifest.units or (len(unknown) == 1 and not self._had_doubts)
        return unknown[0] if unknown and is_certain else None

    def _note(self, attempt: Attempt | None, answer: Answer) -> None:
        self._next_attempt += 1
        self._doubted_since, self._last, self.waiting_for = None, answer, None
        self._next_look, self._had_doubts = 0, self._had_doubts or isinstance(answer, Unclear)
        self._unclear_answers = self._unclear_answers + 1 if isinstance(answer, Unclear) else 0
        if isinstance(answer, Accepted) and attempt:
            ref = self._manifest.ref(answer.job_id, attempt.time, answer.cluster)
            self.batches.append(Submitted(attempt.batch.first, attempt.batch.units, ref))
            larger = 2 * max(attempt.batch.units, self._next_size // 2)
            self._next_size = min(larger, self._manifest.max_array_size)
        elif isinstance(answer, Busy) and attempt:
            can_shrink = answer.quota and attempt.batch.units > 1 and not self._manifest.own_indices
            if can_shrink:
                self._next_size = attempt.batch.units // 2
            # With none of ours in the queue, the array may simply be larger than the quota.
            if answer.quota and self._manifest.own_indices:
                self._wait_for(
                    f"{answer.message}\nA script's own array is not split: if it is larger than the "
                    "quota, it never fits. Use array= for that."
                )
            elif not can_shrink or self.batches:
                self._wait_for(answer.message)
        elif isinstance(answer, Unclear) and self._unclear_answers >= _MOST_UNCLEAR_ANSWERS:
            self._last = Refused(
                f"{answer.message}\nThat was tried {self._unclear_answers} times, and made no job."
            )

    def _wait_for(self, reason: str) -> None:
        self.waiting_for = reason
        self._watcher.note_refusal()

    async def _submit_next(self) -> None:
        manifest, first = self._manifest, self.submitted_units
        if first == manifest.units:
            return
        group = manifest.group_of(first)
        units = (
            manifest.units
            if manifest.own_indices
            else min(self._next_size, group.first + group.units - first)
        )
        batch = Batch(self._next_attempt, manifest.groups.index(group), first, units)
        before = len(self.batches)
        obstacle = f"The attempt does not show in {manifest.folder.attempts} yet."
        try:
            await self._session.submit(manifest.folder, batch)
        except CannotRun:
            raise
        except RemoteError as error:
            obstacle = str(error)
        if await self.read_attempts() in (Step.READY, Step.BUSY) and self._next_attempt == batch.number:
            # As on a full disk, which may be over by the time that earlier batches are.
            self._wait_for(obstacle)
        for submitted in self.batches[before:]:
            part = f" (array tasks {submitted.first:,} to {submitted.first + submitted.units - 1:,})"
            self._log.info(
                "Submitted %s job %s%s to %s, named %s",
                manifest.backend,
                submitted.ref.job_id,
                part if manifest.is_array else "",
                f"queue {manifest.job_queue}" if manifest.job_queue else "the default queue",
                manifest.name,
            )
        if isinstance(self._last, Accepted) and self._last.warning:
            self._log.once("warning", "The scheduler also said: %s", self._last.warning)
