import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.schedulers.base import Reply
from airflow_hpc_provider.cluster.schedulers.lsf import Lsf, records, scheduler
from airflow_hpc_provider.exceptions import InvalidArgument, Unreachable
from airflow_hpc_provider.jobs.states import JobRef, Refused, State, Unclear
from tests.lsf.dialogues import NO_COLUMNS, NO_HISTORY, converse, programs

TOKEN = "0123456789ab"
JOB = JobRef("7", TOKEN, f"task-{TOKEN}")
HEADER = f"Job <7>, Job Name <task-{TOKEN}>, User <me>, Project <default>,"
SUMMARY = "\nSummary of time in seconds spent in various states\n"
UNKNOWN = Reply("", "Job <7> is not found\n")


def row(**values):
    values = {"jobid": "7", "job_name": JOB.name, "start_time": "Jan  2 10:00", **values}
    return "^".join(values.get(field, "-") for field in records.FIELDS) + "\n"


def long_form(status, *events, tail=""):
    facts = f" Status <{status}>," if status else ""
    lines = [f"Sat Jan  2 10:{minute:02}:00: {event};\n" for minute, event in enumerate(events)]
    return Reply(f"\n{HEADER}{facts} Command <x>\n{''.join(lines)}{tail}{'' if status else SUMMARY}")


FINISHED = long_form(None, "Dispatched to <vm>", "Done successfully.")
REQUEUE = "Signal <REQUEUE_PEND> requested by user"
CYCLE = Reply("    MBD_SLEEP_TIME = 20 (seconds)\n")


def ask(*replies, lsf=None):
    return converse((lsf or Lsf({})).query([JOB]), *replies)[0][JOB]


@pytest.mark.parametrize(
    ("status", "reason", "state"),
    [
        *((status, "-", State.PENDING) for status in ("PEND", "PROV", "WAIT")),
        ("PSUSP", "-", State.HELD),
        *((status, "-", State.SUSPENDED) for status in ("USUSP", "SSUSP", "ZOMBI")),
        *((status, "-", State.RUNNING) for status in ("RUN", "UNKWN", "NOVEL")),
        ("DONE", "TERM_REQUEUE_OWNER: job killed and requeued", State.SUSPENDED),
        ("DONE", "TERM_OWNER: job killed by owner", State.CANCELLED),
        ("EXIT", "-", State.FAILED),
        ("EXIT", "TERM_MEMLIMIT: job killed", State.OUT_OF_MEMORY),
        ("EXIT", "TERM_CPULIMIT: job killed", State.TIME_LIMIT),
        ("EXIT", "TERM_PREEMPT: job killed", State.PREEMPTED),
        ("EXIT", "TERM_ZOMBIE: job exited", State.NODE_FAILURE),
        ("EXIT", "TERM_THREADLIMIT: job killed", State.FAILED),
        ("EXIT", "TERM_REQUEUE_ADMIN: job killed and requeued", State.SUSPENDED),
    ],
)
def test_states(status, reason, state):
    [info] = ask(Reply(row(stat=status, exit_reason=reason)))
    assert (info.state, info.native_state) == (state, status)


def test_a_zombie_fails_once_it_has_had_its_time(monkeypatch):
    monkeypatch.setattr(scheduler, "RETURN_SECONDS", 0)
    [info] = ask(Reply(row(stat="ZOMBI")))
    assert info.state is State.NODE_FAILURE and "may live on" in info.reason


@pytest.mark.parametrize("later", [[], ["Pending: Job has been requeued"]])
def test_volclava_shows_a_requeue_as_an_exit(later):
    events = ["Started on <vm>", REQUEUE, "Exited with exit code 130."]
    [info] = ask(NO_COLUMNS, long_form("EXIT", *events[::2]), long_form(None, *events, *later))
    assert not info.state.ended


def test_done_is_checked_against_the_history_once():
    lsf, done = Lsf({}), Reply(row(stat="DONE"))
    requeued = long_form(None, "Dispatched to <vm>", REQUEUE, "Done successfully.")
    assert ask(done, requeued, lsf=lsf)[0].state is State.SUSPENDED
    assert ask(done, FINISHED, lsf=lsf)[0].state is State.COMPLETED
    assert ask(done, lsf=lsf)[0].state is State.COMPLETED


@pytest.mark.parametrize("history", [NO_HISTORY, long_form(None, "Dispatched to <vm>")])
@pytest.mark.parametrize(("cycle", "wait"), [(CYCLE, 45), (Reply(""), 125)])
def test_without_a_history_done_must_outlast_two_cycles(monkeypatch, history, cycle, wait):
    lsf, done, start = Lsf({}), Reply(row(stat="DONE")), time.time()

    def state_after(seconds, *replies):
        monkeypatch.setattr(scheduler, "time", SimpleNamespace(time=lambda: start + seconds))
        return ask(done, *replies, lsf=lsf)[0].state

    assert state_after(0, history, cycle) is State.RUNNING
    assert state_after(wait - 1, history) is State.RUNNING
    assert state_after(wait + 1) is State.COMPLETED


def test_without_a_history_a_job_that_ended_long_ago_is_done():
    [info] = ask(Reply(row(stat="DONE", finish_time="Jan  2 10:00 2020")), NO_HISTORY, CYCLE)
    assert info.state is State.COMPLETED


def test_a_job_that_was_requeued_after_its_end_can_succeed():
    run = ["Dispatched to <vm>", "Done successfully."]
    assert ask(Reply(row(stat="DONE")), long_form(None, *run, REQUEUE, *run))[0].state is State.COMPLETED


def test_a_history_that_lags_is_no_requeue():
    listed = long_form("EXIT", "Started on <vm>", "Exited with exit code 3.")
    assert ask(NO_COLUMNS, listed, long_form(None, "Dispatched to <vm>"))[0].state is State.FAILED


def test_only_the_last_run_counts():
    first = ["Dispatched to <a>", REQUEUE, "Exited with exit code 130."]
    second = ["Pending: requeued", "Dispatched to 2 Hosts/Processors <2*b> <c>", "Exited with exit code 3."]
    [info] = ask(UNKNOWN, long_form(None, *first, *second))
    assert (info.state, info.exit_code, info.nodes, info.end_time - info.start_time) == (
        State.FAILED,
        3,
        "b,c",
        60,
    )


@pytest.mark.parametrize(
    ("code", "tail", "state"),
    [
        (3, " MEMLIMIT\n  51200 K\n MAX MEM: 215 Mbytes;", State.FAILED),
        (130, " MEMLIMIT\n  51200 K\n MAX MEM: 20 Mbytes;", State.FAILED),
        (130, " CORELIMIT MEMLIMIT\n  900 G  1 G\n MAX MEM: 1.2 Gbytes;", State.OUT_OF_MEMORY),
        (140, " RUNLIMIT\n 60.0 min\n", State.FAILED),
        (140, " RUNLIMIT\n 1.0 min\n", State.TIME_LIMIT),
    ],
)
def test_a_limit_is_blamed_only_on_evidence(code, tail, state):
    listed = long_form("EXIT", "Started on <vm>", f"Exited with exit code {code}.", tail=tail)
    assert ask(NO_COLUMNS, listed, NO_HISTORY)[0].state is state


def test_memory_on_other_hosts_comes_from_lsf():
    def usage(hosts):
        return ask(Reply(row(stat="DONE", exec_host=hosts, max_mem="1.5 Gbytes")), FINISHED)[0].usage

    assert (usage("2*a:b"), usage("a:a")) == ({"peak_rss": 3 << 29}, {})


def test_a_job_that_can_never_start():
    assert ask(Reply(row(stat="PEND", pend_reason="Dependency condition invalid or never satisfied;")))[
        0
    ].hopeless


def test_one_call_for_all_jobs_whatever_its_exit_code():
    jobs = [JobRef(str(number)) for number in range(1, 10_001)]
    listed = "".join(row(jobid=job.job_id, stat="RUN") for job in jobs[1:])
    answers, asked = converse(Lsf({}).query(jobs), Reply(listed, "", 255))
    assert programs(asked) == ["bjobs"] and answers.keys() == set(jobs[1:])


def test_array_elements_and_a_name_with_the_delimiter():
    listed = row(stat="PEND", job_name="a[1]", job_description=TOKEN) + row(
        stat="RUN", job_name=f"a{TOKEN}[2]"
    )
    assert [(info.index, info.state) for info in ask(Reply(listed))] == [
        (1, State.PENDING),
        (2, State.RUNNING),
    ]
    assert ask(Reply(row(stat="RUN", job_name="a^b", job_description=TOKEN)))[0].state is State.RUNNING


def test_a_reused_id_is_not_our_job():
    stranger = Reply(row(stat="DONE", job_name="other"))
    assert ask(stranger, NO_HISTORY) == []
    assert ask(stranger, long_form(None, "Exited with exit code 3."))[0].exit_code == 3
    assert programs(converse(Lsf({}).cancel([JOB]), stranger)[1]) == ["bjobs"]


@pytest.mark.parametrize("job_id", ["0", "00", "", "-u", "7; true", "7[0]"])
def test_only_a_job_id_reaches_a_command(job_id):
    with pytest.raises(InvalidArgument, match="not an LSF job id"):
        converse(Lsf({}).cancel([JobRef(job_id)]))
    assert converse(Lsf({}).query([JobRef(job_id)])) == ({JobRef(job_id): []}, [])


def test_output_that_was_cut_short_is_no_answer():
    with pytest.raises(Unreachable, match="no reply within"):
        ask(Reply(row(stat="DONE"), "", 124))
    cut = long_form(None, "Exited with exit code 130.").stdout.removesuffix(SUMMARY)
    assert ask(UNKNOWN, Reply(cut)) == []


def test_an_answer_after_waiting_is_an_answer():
    assert ask(Reply(row(stat="RUN"), "LSF is down. Please wait ...\n"))[0].state is State.RUNNING


def test_find_tells_jobs_of_one_name_apart_by_token():
    listed = "".join(
        row(jobid=job_id, stat="PEND", job_name="mine", job_description=text)
        for job_id, text in (("10", TOKEN), ("8", "another"), ("9", TOKEN))
    )
    assert converse(Lsf({}).find(JobRef("", TOKEN, "mine")), Reply(listed))[0] == ["9", "10"]
    assert converse(Lsf({}).find(JOB), UNKNOWN, long_form(None, "Done successfully."))[0] == ["7"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ("LSF is down. Please wait ...\nConnection refused by server. Job not submitted.", Unclear),
        ("LSF is down. Please wait ...\nq: No such queue. Job not submitted.", Refused),
        ("timeout: No such queue. Job not submitted.", Refused),
        ("Your timeout is too long\nRequest aborted by esub. Job not submitted.", Refused),
        ("", Unclear),
    ],
)
def test_bsub_is_judged_by_its_last_words(reply, kind):
    assert type(Lsf({}).read_answer(reply, 0)) is kind


def test_a_time_with_no_year_is_the_latest_such():
    now = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
    assert records.read_time("Dec 31 23:59 L", now) == now - 60
    assert records.read_time("Jan  1 00:01", now) == now + 60
    assert records.read_time("Feb 29 00:00", now) == datetime(2024, 2, 29, tzinfo=UTC).timestamp()


PIECES = [
    HEADER,
    "\n",
    " " * 21,
    "Sat Jan  2 10:00:00: ",
    "Sat Feb 31 99:00:00: ",
    "Exited",
    "<",
    ">",
    "^",
    "7",
]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, " MEMLIMIT\n", " RUNLIMIT\n", " min", "."]) | st.text(max_size=3)))
def test_no_text_breaks_a_parser_or_reads_as_success(pieces):
    text = "".join(pieces)
    found = records.read_long(text, time.time()) + records.read_rows(text, time.time())
    assert all(record.status != "DONE" for record in found)


@settings(derandomize=True, deadline=None)
@given(st.integers(5, 79))
def test_a_line_may_be_broken_anywhere(width):
    whole = long_form(
        None, "Dispatched to <host>", "Exited with exit code 143.", "Completed <exit>; TERM_SWAP: x"
    )
    lines = whole.stdout.removesuffix(SUMMARY).splitlines()
    broken = [
        f"\n{' ' * 21}".join(line[at : at + width] for at in range(0, len(line), width)) for line in lines
    ]
    assert ask(UNKNOWN, Reply("\n".join(broken) + SUMMARY)) == ask(UNKNOWN, whole) != []
