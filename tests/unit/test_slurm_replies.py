"""The SLURM parsers, against published outputs of versions that cannot run here."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.schedulers.base import Reply
from airflow_hpc_provider.cluster.schedulers.slurm import Slurm
from airflow_hpc_provider.cluster.schedulers.slurm.options import Directives
from airflow_hpc_provider.cluster.schedulers.slurm.replies import (
    parse_accounting,
    parse_queue,
    read_submission,
)
from airflow_hpc_provider.exceptions import Unreachable
from airflow_hpc_provider.jobs.states import Accepted, Busy, JobRef, Refused, Unclear
from tests.samples import sample_path

seeded = settings(derandomize=True, deadline=None)
OURS = JobRef("7", "0123456789ab", "t-0123456789ab", 1_800_000_000)
BRIEF = "JobID,State,Start,End,ElapsedRaw,ExitCode,MaxRSS"


def output(name):
    samples = json.loads(sample_path("slurm-outputs.json").read_text())["samples"]
    return next(sample["output"] for sample in samples if sample["id"] == name)


def converse(dialogue, *replies):
    next(dialogue)
    with pytest.raises(StopIteration) as finished:  # noqa: PT012
        for reply in replies:
            dialogue.send(reply)
    return finished.value.value


def queue_line(job_id, state, name=OURS.name, reason="None"):
    return f"{job_id}|{state}|1800000001|N/A|N/A|me|main||{reason}|(null)|~|{name}\n"


@pytest.mark.parametrize(
    ("name", "status", "kind"),
    [
        ("sbatch-impossible-request", 1, Refused),
        ("sbatch-error-lines-but-accepted", 0, Accepted),
        ("sbatch-timeout-but-accepted", 1, Unclear),
        ("sbatch-submit-limit", 1, Busy),
    ],
)
def test_sbatch_samples(name, status, kind):
    answer = read_submission(output(name), status)

    assert type(answer) is kind
    assert getattr(answer, "job_id", "37885567") == "37885567"


@pytest.mark.parametrize(
    ("name", "fields", "jobs"),
    [
        ("sacct-many-steps", "JobID,JobName,State", [("2710593", None, "running")]),
        ("sacct-completed", "JobID,JobName,State", [("2711367", None, "completed")]),
        ("sacct-header-only", "JobID,JobName,State", []),
        ("sacct-timeout", BRIEF, [("1955319", None, "time_limit")]),
        ("sacct-oom-only-in-step", BRIEF, [("1956882", None, "out_of_memory")]),
        ("sacct-cancelled-unstarted", BRIEF, [("1956890", None, "cancelled")]),
        (
            "sacct-completed-with-killed-step",
            "JobID,NodeList,State,ExitCode",
            [("239023", None, "completed")],
        ),
        ("sacct-throttled-array", "JobID,State", [("56502501", 1, "pending")]),
    ],
)
def test_sacct_samples(name, fields, jobs):
    rows = [job for row in parse_accounting(output(name), fields.split(",")) for job in row.expanded()]

    assert [(job.job_id, job.index, job.state) for job in rows] == jobs
    assert any(job.notes for job in rows) == ("step" in name.removesuffix("steps"))


@pytest.mark.parametrize("name", ["sacct-disabled", "sacct-database-down"])
def test_without_accounting_the_queue_still_answers(name):
    other = JobRef("8", "ba9876543210", "u-ba9876543210", 1_800_000_000)

    answers = converse(
        Slurm({}).query([OURS, other]), Reply(queue_line(7, "RUNNING")), Reply("", output(name), 1)
    )

    assert ([job.state for job in answers[OURS]], answers[other]) == (["running"], [])


def test_a_failed_scancel_is_no_cancellation():
    dialogue = Slurm({}).cancel([OURS])

    with pytest.raises(Unreachable, match="Problem talking to database"):
        converse(
            dialogue, Reply(queue_line(7, "RUNNING")), Reply("", output("scancel-clusters-without-db"), 1)
        )


def test_a_strangers_old_record_with_our_id_is_not_ours():
    old = "7|COMPLETED|0:0|1507000000|1507000001|1507000002|bob|main|n1|1|00:00:00|||other_job\n"

    assert converse(Slurm({}).query([OURS]), Reply(""), Reply(old)) == {OURS: []}


def test_a_heterogeneous_job_lives_while_any_part_does():
    lines = queue_line("7+1", "RUNNING") + queue_line("7+0", "COMPLETED")

    [job] = converse(Slurm({}).query([OURS]), Reply(lines), Reply(""))[OURS]

    assert job.state == "running"


def test_steps_that_ran_long_enough_to_be_sampled_give_the_totals_of_their_tasks():
    lines = (
        "7|COMPLETED|0:0|1|2|3|me|main|n[1-2]|100|1-01:00:00|||x\n"
        "7.0|COMPLETED|0:0|1|2|3|||n[1-2]|99|1-01:00:00|cpu=1-01:00:00,fs/disk=2048,mem=14G,vmem=20G|fs/disk=10|a\n"
    )

    usage = parse_accounting(lines)[0].info.usage

    assert (usage["peak_rss"], usage["cpu_ms"], usage["rchar"]) == (14 << 30, 25 * 3_600_000, 2048)


@pytest.mark.parametrize("native", ["COMPLETING", "REQUEUED", "SPECIAL_EXIT", "STAGE_OUT", "SOMETHING_NEW"])
def test_a_flag_or_unknown_state_is_no_ending(native):
    assert not next(parse_queue(queue_line(7, native))).info.state.ended


@seeded
@given(st.text(st.characters(exclude_categories=["C", "Zl", "Zp"]), min_size=1))
def test_any_name_leaves_the_other_fields_alone(name):
    [row] = parse_queue(queue_line("7_[1-5:2%2]", "PENDING", name, "JobHeldUser"))

    assert (row.info.name, row.info.state, row.indices) == (name, "held", (1, 3, 5))


@seeded
@given(st.lists(st.from_regex(r"[0-9 ]*[A-Za-z:]+[ 0-9;]*", fullmatch=True), max_size=5))
def test_a_banner_never_becomes_the_job_id(banner):
    assert read_submission("\n".join([*banner, "50;lab", *banner]), 0) == Accepted("50", "lab")


@seeded
@given(st.text("ab \"'\\#$=-", min_size=1))
def test_a_directive_that_is_rewritten_keeps_its_other_values(value):
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')

    rewritten = Directives(f'#SBATCH --mem=1 --comment="{escaped}" # note\ntrue').without({"mem"})

    assert [(option.name, option.value) for option in Directives(rewritten).options] == [("comment", value)]
