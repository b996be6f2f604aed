"""
Recorded output of volclava 2.2, for each form of a command that the provider uses.

It never asks for tables, JSON, a subset of columns, bhist's summary, bpeek or job reports.
"""

import json
import re

import pytest

from airflow_hpc_provider.cluster.schedulers.base import Reply
from airflow_hpc_provider.cluster.schedulers.lsf import Lsf, records
from airflow_hpc_provider.exceptions import Unreachable
from airflow_hpc_provider.jobs.states import Accepted, Busy, JobRef, Refused, State, Unclear
from tests.lsf.dialogues import converse, programs
from tests.samples import sample_path

RECORDED = json.loads(sample_path("lsf-volclava-outputs.json").read_text())["transcripts"]
REPLIES = {entry["name"]: Reply(entry["stdout"], entry["stderr"], entry["exit_code"]) for entry in RECORDED}
SUBMISSIONS = [
    entry["name"]
    for entry in RECORDED
    if re.match(r"(\w+=\d+ |timeout \d+ |env -u \w+ )*bsub", entry["command"])
    and "; ls" not in entry["command"]
]
NOT_REFUSALS = {
    "mbatchd_frozen.bsub": Unclear,
    "mbatchd_frozen.bsub_ntries": Unclear,
    "mbatchd_down.bsub": Unclear,
    "mbatchd_down.bsub_ntries": Busy,
}


def ask(job_id, *names):
    replies = [REPLIES[name] for name in ("format.noheader", *names)]
    return converse(Lsf({}).query([JobRef(job_id)]), *replies)[0][JobRef(job_id)]


@pytest.mark.parametrize("name", SUBMISSIONS)
def test_bsub_replies(name):
    reply = REPLIES[name]
    answer = Lsf({}).read_answer(reply.stderr + reply.stdout, reply.status)
    if reply.stdout:
        assert isinstance(answer, Accepted) and reply.stdout.startswith(f"Job <{answer.job_id}> ")
        assert answer.warning == reply.stderr.strip()
    else:
        assert type(answer) is NOT_REFUSALS.get(name, Refused)
        assert reply.stderr.splitlines()[0] in answer.message and "Usage" not in answer.message


def test_a_full_quota_passes():
    answer = Lsf({}).read_answer(REPLIES["submit.pending_threshold"].stderr, 255)
    assert isinstance(answer, Busy) and answer.quota


@pytest.mark.parametrize(
    ("job_id", "names", "state", "exit_code"),
    [
        ("4", ["done.bjobs_l", "done.bhist_l"], State.COMPLETED, 0),
        ("5", ["exit3.bjobs_l", "exit3.bhist_l"], State.FAILED, 3),
        ("5", ["exit3.bjobs_UF", "exit3.bhist_l"], State.FAILED, 3),
        ("6", ["exit130.bjobs_l", "unknown_id.bhist"], State.FAILED, 130),
        ("7", ["self_sigkill.bjobs_l", "unknown_id.bhist"], State.FAILED, 137),
        ("8", ["running.bjobs_l"], State.RUNNING, None),
        ("9", ["pending.bjobs_l"], State.PENDING, None),
        ("32", ["submit.W_over_24h.bjobs_l"], State.HELD, None),
        ("33", ["directives.quoting.bjobs_UF"], State.HELD, None),
        ("12[2]", ["array.element", "unknown_id.bhist"], State.FAILED, 7),
        ("8", ["bkill.running.bjobs_l", "bkill.running.bhist_l"], State.CANCELLED, 130),
        ("9", ["bkill.pending.bjobs_l", "bkill.pending.bhist_l"], State.CANCELLED, None),
        ("9", ["bkill.pending.bjobs_l", "unknown_id.bhist"], State.CANCELLED, None),
        ("3", ["memory_limit.bjobs_l", "memory_limit.bhist_l"], State.OUT_OF_MEMORY, 130),
        ("2", ["run_limit.bjobs_l", "run_limit.bhist_l"], State.TIME_LIMIT, 140),
        ("5", ["cleaned.bjobs", "cleaned.bhist"], State.FAILED, 3),
    ],
)
def test_states_and_causes(job_id, names, state, exit_code):
    [info] = ask(job_id, *names)
    assert (info.state, info.exit_code, info.user, info.job_queue) == (state, exit_code, "hpc", "normal")


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("done.bhist_l", State.COMPLETED),
        ("bkill.running.bhist_l", State.CANCELLED),
        ("run_limit.bhist_l", State.TIME_LIMIT),
        # Only bjobs tells how much memory it used.
        ("memory_limit.bhist_l", State.FAILED),
    ],
)
def test_history_alone(name, state):
    job = JobRef(re.search(r"Job <(\d+)>", REPLIES[name].stdout)[1])
    answers, _ = converse(Lsf({}).query([job]), Reply("", f"Job <{job.job_id}> is not found"), REPLIES[name])
    assert [(info.state, info.nodes) for info in answers[job]] == [(state, "vm")]


def test_details():
    [running] = ask("8", "running.bjobs_l")
    assert (running.name, running.nodes, running.start_time - running.submit_time) == ("running", "vm", 3)
    assert ask("9", "pending.bjobs_l")[0].reason == "Job's resource requirements not satisfied: 1 host"
    assert (
        "215 MB, with a limit of 50 MB" in ask("3", "memory_limit.bjobs_l", "memory_limit.bhist_l")[0].reason
    )


@pytest.mark.parametrize("name", [name for name in REPLIES if re.search(r"\.bjobs_(l|UF)$", name)])
def test_every_long_form_is_read(name):
    [record] = records.read_long(REPLIES[name].stdout, 0)
    header = "".join(REPLIES[name].stdout.split())
    assert header.startswith(f"Job<{record.job_id}>") and f"Status<{record.status}>" in header


@pytest.mark.parametrize("name", [name for name in REPLIES if re.match(r"format\.(field_|o_delim)", name)])
def test_any_refusal_of_columns_leads_to_the_long_form(name):
    answers, _ = converse(Lsf({}).query([JobRef("8")]), REPLIES[name], REPLIES["running.bjobs_l"])
    assert answers[JobRef("8")][0].state is State.RUNNING


@pytest.mark.parametrize("name", ["no_jobs.bjobs", "no_jobs.bjobs_a_queue"])
def test_no_jobs(name):
    assert converse(Lsf({}).list_jobs(0, None, None), REPLIES["format.noheader"], REPLIES[name])[0] == []


def test_a_listing_tells_a_kill_from_a_failure():
    names = ("format.noheader", "bkill.running.bjobs_l", "bkill.running.bhist_l")
    [info], _ = converse(Lsf({}).list_jobs(400 * 86400, None, None), *(REPLIES[name] for name in names))
    assert info.state is State.CANCELLED


def test_an_unknown_name():
    replies = [REPLIES[name] for name in ("format.noheader", "by_name.unknown", "by_name.bhist_unknown")]
    assert converse(Lsf({}).find(JobRef("", "token", "nosuch")), *replies)[0] == []


def test_an_unknown_job():
    assert ask("99999", "unknown_id.bjobs", "unknown_id.bhist") == []
    assert records.read_unknown(REPLIES["unknown_id.two"].stderr) == {"99998", "99999"}


def test_the_refused_form_and_the_history_are_asked_for_once():
    scheduler, jobs = Lsf({}), [JobRef("8")]
    names = ("format.noheader", "bkill.running.bjobs_l", "bkill.running.bhist_l")
    first, _ = converse(scheduler.query(jobs), *(REPLIES[name] for name in names))
    second, asked = converse(scheduler.query(jobs), REPLIES["bkill.running.bjobs_l"])
    assert second == first and programs(asked) == ["bjobs"]


@pytest.mark.parametrize(
    "name",
    [name for name in REPLIES if re.fullmatch(r"\w+_(frozen|down)\.bjobs(_ntries)?", name)],
)
def test_an_outage_is_no_answer(name):
    with pytest.raises(Unreachable, match=re.escape(REPLIES[name].stderr.splitlines()[0])):
        ask("4", name)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("bkill.mixed", ["10", "4", "99999"]),
        ("array.bkill_whole", ["12"]),
        ("array.bkill_element", ["12[3]"]),
        ("array.bkill_finished", ["12"]),
        ("cleaned.bkill", ["5"]),
        ("bkill.running", ["8"]),
        ("bkill.pending", ["9"]),
        ("bkill.trapped", ["48"]),
        ("bkill.finished", ["4"]),
        ("unknown_id.bkill", ["99999"]),
        ("host_lost.bkill", ["50"]),
    ],
)
def test_bkill_replies(name, ids):
    assert converse(Lsf({}).cancel([JobRef(job_id) for job_id in ids]), REPLIES[name])[0] is None


def test_bkill_in_an_outage():
    with pytest.raises(Unreachable, match="not responding"):
        converse(Lsf({}).cancel([JobRef("50")]), REPLIES["mbatchd_down.bkill"])


def test_the_site():
    printed = REPLIES["version.lsid"].stdout + "LSF_UNIT_FOR_LIMITS=MB\n" + REPLIES["bparams.l"].stdout
    site, _ = converse(Lsf({}).inspect_site(), Reply(printed))
    assert (site["volclava"], site["unit"], site["reserves_per_slot"]) == (True, "MB", False)
    assert converse(Lsf({}).describe(), REPLIES["version.lsid"])[0] == "volclava project 2.2"
