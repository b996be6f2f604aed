"""
Outages that last minutes, under default settings. They take too long for ``make test``:

    make test ARGS=tests/faults/long_outages.py
"""

import time
from pathlib import Path

import pytest

from tests.faults.case import AWAIT_RELEASE, Case

pytestmark = [pytest.mark.xdist_group("faults"), pytest.mark.timeout(1200)]

# Longer than every grace period: file_delay, a submission's bound and a scheduler command's.
OUTAGE_SECONDS = 300


@pytest.fixture
def alone(slurm_site):
    with Case(slurm_site) as case:
        del case.extras["poll_interval"]
        yield case


@pytest.mark.parametrize("service", ["sshd", "slurm"])
def test_an_outage_of_five_minutes_fails_no_job(alone, service):
    lab = alone.lab
    stops, starts = [lab.ssh.stop], [lab.ssh.start]
    if service == "slurm":
        stops, starts = (
            [lab.stop_accounting, lab.stop_controller],
            [lab.start_accounting, lab.start_controller],
        )
    ending, failing, lasting = (alone.job(f"{AWAIT_RELEASE}exit {code}").launch() for code in (0, 3, 0))
    unsent = alone.job().launch(submit=False)
    for job in (ending, failing, lasting):
        job.wait_for_runs().watch()
        job.wait_for_log("is running")

    for stop in stops:
        stop()
    try:
        ending.release()
        failing.release()
        unsent.watch()
        time.sleep(OUTAGE_SECONDS)
    finally:
        for start in starts:
            start()

    lasting.wait_for_log("Contact is restored")
    lasting.release()
    for job in (ending, lasting, unsent):
        job.assert_ran_once()
    assert failing.outcome().verdict[::2] == ("failed", 3)
    assert lasting.log.count("Waiting for an answer") == 1


def test_a_result_that_shows_up_a_minute_late(alone):
    job = alone.job().launch()
    job.wait_until_gone()
    journal = Path(job.manifest.folder.journal(0))
    hidden = journal.rename(alone.folder / journal.name)
    job.watch()
    time.sleep(60)
    hidden.rename(journal)
    job.assert_ran_once()
