"""Telling the scheduler to end every job that works, or could come to work, in a folder."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace

from airflow_hpc_provider.exceptions import RemoteError, SubmitRejected
from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.manifest import Manifest
from airflow_hpc_provider.lifecycle.session import Session
from airflow_hpc_provider.lifecycle.submitter import Submitter
from airflow_hpc_provider.lifecycle.task_log import SILENT, TaskLog
from airflow_hpc_provider.lifecycle.watcher import Watcher


async def mark_cancelled(session: Session, folder: JobFolder) -> None:
    """From now on nothing is submitted from the folder, and no payload starts in it."""
    with suppress(RemoteError):
        await session.write_texts([(folder.cancelled, "")])


async def cancel_submissions(watcher: Watcher, manifest: Manifest) -> None:
    """Call it after ``mark_cancelled``. What is known goes first, since a doubt can take minutes to clear."""
    session, submitter = watcher.session, Submitter(watcher, manifest, TaskLog(SILENT))
    with suppress(SubmitRejected):
        await submitter.read_attempts()
    told = [batch.ref for batch in submitter.batches]
    # The scheduler may have made a duplicate without saying so, and that may be the one at work.
    [journal] = await session.read_texts([manifest.folder.journal(0)])
    claimant = parse_journal(journal or "").job_id
    if told and claimant and claimant != told[0].job_id:
        told.append(replace(told[0], job_id=claimant))
    await session.cancel(told)
    await submitter.account_for_attempts()
    found = await submitter.find_all() if submitter.may_have_duplicates or manifest.is_array else []
    late = {ref.job_id: ref for ref in [*found, *(batch.ref for batch in submitter.batches)]}
    await session.cancel([late[job_id] for job_id in late.keys() - {ref.job_id for ref in told}])


async def end_folderless(watcher: Watcher, successor: Manifest, folder: JobFolder) -> None:
    """An earlier try's job can outlive its folder. Returns once no job with its token is alive."""
    name = successor.name.replace(successor.folder.token, folder.token)
    wanted = replace(successor, path=folder.path, name=name)
    session, pause = watcher.session, watcher.spacing / 2
    refs = await Submitter(watcher, wanted, TaskLog(SILENT)).find_all()
    while refs:
        await session.cancel(refs)
        await asyncio.sleep(pause)
        pause = min(2 * pause, session.backend.poll_interval)
        rows = await session.query(refs)
        refs = [ref for ref in refs if ref not in rows or any(not row.state.ended for row in rows[ref])]
