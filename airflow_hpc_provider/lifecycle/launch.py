"""Starting a try: adopt the previous job, reuse a cached one, or make and submit a new one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from airflow_hpc_provider.exceptions import (
    InvalidArgument,
    StagingFailed,
    SubmitRejected,
    Unreachable,
)
from airflow_hpc_provider.jobs.backend import Backend, Span
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.jobs.spec import MAX_SCRIPT_BYTES, JobSpec, Rungs, clean_script
from airflow_hpc_provider.jobs.states import State
from airflow_hpc_provider.jobs.verdicts import Outcome
from airflow_hpc_provider.lifecycle import cache
from airflow_hpc_provider.lifecycle.blocking import with_watcher
from airflow_hpc_provider.lifecycle.cancelling import mark_cancelled
from airflow_hpc_provider.lifecycle.details import Details
from airflow_hpc_provider.lifecycle.draft import Draft, Remainder, Surroundings, work_identity
from airflow_hpc_provider.lifecycle.follower import Follower, end_predecessors
from airflow_hpc_provider.lifecycle.places import Places, find_places
from airflow_hpc_provider.lifecycle.records import Record
from airflow_hpc_provider.lifecycle.report import Status
from airflow_hpc_provider.lifecycle.results import Results, read_ended, read_results
from airflow_hpc_provider.lifecycle.submitter import Submitter
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher
from airflow_hpc_provider.staging.placeholders import Placeholders, refuse_shell_variable
from airflow_hpc_provider.trace.formats import format_duration, format_memory

# What takes longer is left to the trigger, which holds no worker slot.
_PATIENCE_SECONDS = 10
_LADDERS: dict[str, tuple[str, Callable[[int], str]]] = {
    "memory": ("ran out of it", format_memory),
    "time_limit": ("reached it", lambda seconds: format_duration(seconds * 1000)),
}


@dataclass
class Launch:
    manifest: Manifest
    details: Details
    status: Status = field(default_factory=Status)
    cached: Results | None = None
    earlier_traces: list[Record] = field(default_factory=list)


class Launcher:
    def __init__(self, backend: Backend, spec: JobSpec, around: Surroundings, log: TaskLog) -> None:
        self._backend, self._spec, self._around, self._log = backend, spec, around, log

    def prepare(self, previous: JobFolder | None) -> Launch:
        """``previous`` is the job of the last try, unless the task was cleared since. Safe to repeat."""
        backend = self._backend
        places = find_places(backend, self._around.task)
        [own] = backend.read_texts([places.folder.manifest])
        if own:
            return self._adopt(Manifest.from_json(own), places)
        failed = None
        if previous and (found := self._examine(previous)):
            manifest, outcome = found
            if outcome is None or outcome.verdict.state is State.COMPLETED:
                self._log.info("Adopting the job of try %d, in %s", manifest.try_number, manifest.path)
                return self._adopt(manifest, places)
            failed = read_results(backend, manifest, outcome)
        spec = self._with_home(self._with_remote_script(places))
        draft = Draft(backend, spec, self._around, places, self._remainder(failed, spec) if failed else None)
        if spec.cache and (cached := cache.look_up(backend, self._around.worker, draft, self._log)):
            return Launch(cached.manifest, cached.details, cached=cached)
        # The previous job may still run although its folder has been deleted.
        earlier = dict.fromkeys([*places.earlier, *filter(None, [previous])])
        outcomes = backend.read_texts([folder.outcome for folder in earlier])
        unfinished = tuple(
            folder.path for folder, outcome in zip(earlier, outcomes, strict=True) if not outcome
        )
        draft.manifest = replace(draft.manifest, predecessors=unfinished)
        if notice := draft.plans[0].notice:
            self._log.info("%s", notice)
        # An upload may replace a file that an earlier try is still reading.
        if unfinished:
            self._briefly(lambda watcher: end_predecessors(watcher, draft.manifest, self._log))
        draft.write()
        self._log.info("The job's folder is %s", places.folder.path)
        return Launch(
            draft.manifest, draft.details, earlier_traces=self._earlier_traces(places, places.folder)
        )

    def submit(self, launch: Launch) -> None:
        """Submit what can be submitted now. Safe to repeat."""
        manifest = launch.manifest

        async def submit(watcher: Watcher) -> None:
            submitter = Submitter(watcher, manifest, self._log)
            try:
                await asyncio.wait_for(end_predecessors(watcher, manifest, self._log), watcher.spacing)
                await submitter.submit_what_fits()
            except SubmitRejected:
                # With part of an array in the queue, the trigger cancels it first.
                if not submitter.batches:
                    await mark_cancelled(watcher.session, manifest.folder)
                    raise
            finally:
                launch.status.job_id = submitter.batches[0].ref.job_id if submitter.batches else None
                launch.status.submit = submitter.submit_time and submitter.submit_time * 1000
                launch.status.reason, launch.status.queue = submitter.waiting_for, manifest.job_queue

        self._briefly(submit)

    def _briefly(self, work: Callable[[Watcher], Awaitable[None]]) -> None:
        with suppress(TimeoutError, Unreachable):
            with_watcher(self._backend, lambda watcher: asyncio.wait_for(work(watcher), _PATIENCE_SECONDS))

    def _adopt(self, manifest: Manifest, places: Places) -> Launch:
        [details] = self._backend.read_texts([manifest.folder.details])
        earlier = self._earlier_traces(places, manifest.folder)
        return Launch(manifest, Details.from_json(details) if details else Details(), earlier_traces=earlier)

    def _examine(self, folder: JobFolder) -> tuple[Manifest, Outcome | None] | None:
        """The outcome is None for a job that may be alive. A job that is being cancelled is of no use."""
        text, outcome, cancelled = self._backend.read_texts(
            [folder.manifest, folder.outcome, folder.cancelled]
        )
        if text is None:
            return None
        manifest, ended = Manifest.from_json(text), list[Outcome]()
        if outcome:
            return manifest, Outcome.from_json(outcome)

        async def follow_until_seen_live(watcher: Watcher) -> None:
            seen_live = asyncio.Event()
            follower = Follower(watcher, manifest, TaskLog(SILENT), on_seen_live=seen_live.set)
            run, live = asyncio.create_task(follower.run()), asyncio.create_task(seen_live.wait())
            await asyncio.wait(
                [run] if cancelled is not None else [run, live], return_when=asyncio.FIRST_COMPLETED
            )
            if run.done():
                ended.append(run.result())

        self._briefly(follow_until_seen_live)
        return (manifest, ended[0]) if ended else None if cancelled is not None else (manifest, None)

    def _with_remote_script(self, places: Places) -> JobSpec:
        if (given := self._spec.remote_script) is None:
            return self._spec
        refuse_shell_variable(given)
        placeholders = Placeholders(places.shared, self._around.task_folder)
        given = placeholders.expand(given)
        start = placeholders.expand(self._spec.workdir or "~")
        path = self._backend.absolute(given) or self._backend.absolute(f"{start}/{given}") or given
        [chunk] = self._backend.read_spans([Span(path, 0, MAX_SCRIPT_BYTES + 1)])
        if not chunk.data:
            raise InvalidArgument(
                f"remote_script {path} is missing, unreadable or empty on {self._backend.name}."
            )
        script = clean_script(f"remote_script {path}", chunk.data.decode(errors="surrogateescape"))
        return replace(self._spec, script=script)

    def _with_home(self, spec: JobSpec) -> JobSpec:
        """No shell reads the name of an image, an interpreter or a command, so ``~`` is expanded here."""

        def expand(word: str) -> str:
            return (word.startswith("~/") and self._backend.absolute(word)) or word

        if spec.function:
            spec = replace(
                spec, function=replace(spec.function, python=tuple(map(expand, spec.function.python)))
            )
        elif spec.script is None:
            spec = replace(spec, words=(expand(spec.words[0]), *spec.words[1:]))
        return replace(spec, container=spec.container and expand(spec.container))

    def _remainder(self, failed: Results, spec: JobSpec) -> Remainder | None:
        """Each ladder steps up only for the elements that failed for its cause."""
        if failed.manifest.is_array and failed.details.identity != work_identity(spec):
            self._log.info(
                "The script or its items have changed since the last try, so every element runs again."
            )
            return None
        rungs = {
            element.index: Rungs(
                element.rungs.memory + (element.verdict.state is State.OUT_OF_MEMORY),
                element.rungs.time_limit + (element.verdict.state is State.TIME_LIMIT),
            )
            for element in failed.elements
            if element.verdict.state is not State.COMPLETED
        }
        if failed.manifest.is_array:
            self._log.info(
                "Running the %d of %d elements that did not succeed.", len(rungs), len(failed.elements)
            )
        for before, after in {(e.rungs, rungs[e.index]) for e in failed.elements if e.index in rungs}:
            self._announce_steps(
                spec, before, after, "elements that" if failed.manifest.is_array else "a job that"
            )
        finished = [element.directory for element in failed.elements if element.index not in rungs]
        return Remainder(rungs, failed.manifest, finished) if rungs else None

    def _announce_steps(self, spec: JobSpec, before: Rungs, after: Rungs, who: str) -> None:
        for name, (cause, in_words) in _LADDERS.items():
            old, new = (
                getattr(spec.resources.at(step), name) or getattr(spec.defaults.at(step), name)
                for step in (before, after)
            )
            if old != new:
                self._log.info(
                    "Raising %s from %s to %s for %s %s.", name, in_words(old), in_words(new), who, cause
                )

    def _earlier_traces(self, places: Places, current: JobFolder) -> list[Record]:
        """XCom is emptied for each try, so the records of earlier ones are read from their folders."""
        records = []
        for folder in places.earlier:
            with suppress(StagingFailed):
                results = None if folder == current else read_ended(self._backend, folder)
                # Another shared folder means a run that has since been deleted.
                if results and results.manifest.shared == places.shared:
                    carried_on = (
                        results.manifest.is_array and results.outcome.verdict.state is not State.COMPLETED
                    )
                    records += [
                        element.record
                        | {"error_action": None if element.verdict.state is State.COMPLETED else "RETRY"}
                        for element in results.elements
                        if element.folder == folder
                        and not (carried_on and element.verdict.state is State.COMPLETED)
                    ]
        return records
