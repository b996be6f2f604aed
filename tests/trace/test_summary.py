import pytest

from airflow_hpc_provider.jobs.units import parse_size, parse_time
from airflow_hpc_provider.trace.sizing import suggest
from airflow_hpc_provider.trace.summary import Job, core_hours, spread, summarise_tasks

HOUR, GIB = 3_600_000, 2**30
NOON = 1_700_000_000_000


def job(state="completed", cores=1, **fields):
    trace = {"name": "align (0)", "realtime": HOUR, "cpus": 4, "memory": 16 * GIB, "time": 4 * HOUR}
    return Job.of_trace({**trace, "%cpu": cores and cores * 100, "peak_rss": 4 * GIB, **fields}, state)


def test_core_hours_are_used_idle_failed_or_unmeasured():
    jobs = [job(), job(cores=5), job("out_of_memory"), job(cores=None), job("cached"), job("running")]
    hours = core_hours(jobs)
    assert hours._asdict() == {"used": 6, "idle": 3, "failed": 4, "unmeasured": 4}
    assert (hours.wasted, hours.total) == (7, 17)


def test_a_spread_leaves_out_what_was_not_measured():
    assert spread([None, 4, 1, 3, 2, 10]) == (1, 2, 3, 4, 10, 4)
    assert spread([7]) == (7,) * 6
    assert spread([None]) is None


def test_each_job_is_compared_with_its_own_request():
    late, early = job(memory=8 * GIB, submit=NOON + 2), job(submit=NOON + 1)
    index, align = summarise_tasks([late, early, job("running"), job(name="index", submit=NOON)])
    assert (index.name, align.name, align.jobs[:2]) == ("index", "align", [early, late])
    assert (align.memory.share.lowest, align.memory.share.highest) == (25, 50)


def test_the_start_follows_from_nextflows_default_columns():
    found = Job.of_trace({"status": "ABORTED", "submit": NOON, "duration": 9000, "realtime": 4000})
    assert (found.state, found.start, found.waited, found.ran) == ("cancelled", NOON + 5000, 5000, 4000)


def test_the_clock_of_a_live_job_runs_on():
    queued = Job.of_trace({"submit": NOON}, "pending", now=NOON + 50)
    running = Job.of_trace({"submit": NOON, "start": NOON + 20}, "running", now=NOON + 50)
    ahead = Job.of_trace({"submit": NOON, "start": NOON - 5}, "running", now=NOON - 10)
    assert [(one.waited, one.ran) for one in (queued, running, ahead)] == [(50, None), (20, 30), (0, 0)]


@pytest.mark.parametrize(
    ("jobs", "arguments", "caveat"),
    [
        ([job(cores=1.05)], 'cpus=1, memory="5G", time_limit="2h"', None),
        ([job(cores=3.0)], 'cpus=4, memory="5G", time_limit="2h"', None),
        ([job(), job(cores=1.4, peak_rss=9 * GIB)], 'cpus=2, memory="12G", time_limit="2h"', None),
        ([job(cores=0.01, peak_rss=1000, realtime=5)], 'cpus=1, memory="256M", time_limit="5m"', None),
        ([job(cores=None, peak_rss=None)], 'time_limit="2h"', None),
        ([job("out_of_memory")], 'memory="32G"', "A guess"),
        ([job(), job("time_limit", name="b")], 'cpus=1, memory="5G", time_limit="8h"', "A guess"),
        # The retry's peak was missed, but the first try showed that 16G is too little.
        ([job("out_of_memory"), job()], 'cpus=1, memory="20G", time_limit="2h"', None),
        ([job(), job("failed", name="b")], 'cpus=1, memory="5G", time_limit="2h"', "From the completed"),
    ],
)
def test_the_suggestion_fits_every_job(jobs, arguments, caveat):
    suggested = suggest(jobs)
    assert suggested.arguments == arguments
    assert suggested.caveat.startswith(caveat) if caveat else suggested.caveat is None


def test_nothing_is_suggested_from_figures_that_would_mislead():
    assert suggest([job("failed"), job("running")]) is None
    parallel = job()
    parallel.has_ranks = True
    assert suggest([parallel]).arguments == 'time_limit="2h"'


@pytest.mark.parametrize("scale", [1.7**power for power in range(-12, 12)])
def test_operators_accept_the_suggestion_and_it_has_headroom(scale):
    peak, ran = int(GIB * scale), int(HOUR * scale)
    arguments = eval(f"dict({suggest([job(peak_rss=peak, realtime=ran)]).arguments})")
    assert parse_size("memory", arguments["memory"]) >= 1.25 * peak
    assert parse_time("time_limit", arguments["time_limit"]) * 1000 >= 2 * ran
