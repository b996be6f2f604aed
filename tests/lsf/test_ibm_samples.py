"""
Published output of IBM's LSF.

The provider never asks for JSON, the default table, bhist's summary or job reports. The values in the JSON
samples are still read, as the columns that they would be.
"""

import json
import re
from datetime import UTC, datetime

import pytest

from airflow_hpc_provider.cluster.schedulers.base import Reply
from airflow_hpc_provider.cluster.schedulers.lsf import Lsf, records
from airflow_hpc_provider.cluster.schedulers.lsf.causes import job_info
from airflow_hpc_provider.exceptions import RemoteError, Unreachable
from airflow_hpc_provider.jobs.states import Accepted, Busy, JobRef, Refused, State, Unclear
from tests.lsf.dialogues import NO_HISTORY, converse
from tests.samples import sample_path

SAMPLES = {s["id"]: s for s in json.loads(sample_path("lsf-ibm-outputs.json").read_text())["samples"]}
NOW = datetime(2025, 6, 1, tzinfo=UTC).timestamp()
STATES = {
    "TERM_OWNER": State.CANCELLED,
    "TERM_RUNLIMIT": State.TIME_LIMIT,
    "TERM_MEMLIMIT": State.OUT_OF_MEMORY,
}


def samples(pattern, without=()):
    names = [name for name in SAMPLES if re.match(pattern, name) and name not in without]
    assert names
    return pytest.mark.parametrize("sample", [SAMPLES[name] for name in names], ids=names)


def check(record, expect):
    info = job_info(record)
    reason = (info.reason or "").partition(":")[0] if info.state.ended else ""
    seen = {
        "job_id": info.job_id,
        "stat": info.native_state,
        "finished": info.state.ended,
        "job_exit_code": info.exit_code,
        "signal": info.exit_code and info.exit_code - 128,
        "reason": reason or None,
        "pend_reason": f"{info.reason};",
        "hosts": (info.nodes or "").split(","),
        "array_index": info.index,
    }
    assert {key: seen[key] for key in expect} == expect
    assert info.state is STATES.get(expect.get("reason"), info.state)
    assert (info.state is State.COMPLETED) == (record.status == "DONE")


@samples("bsub-")
def test_bsub_replies(sample):
    expect = sample["expect"]
    status = 124 if expect.get("still_waiting") else sample["exit_code"] or 0
    answer = Lsf({}).read_answer(sample["text"], status)
    if expect["job_id"]:
        assert isinstance(answer, Accepted) and answer.job_id == expect["job_id"]
    else:
        assert type(answer) is {True: Busy, False: Refused, None: Unclear}[expect.get("retry")]
        assert all(line.strip() in answer.message for line in sample["text"].splitlines())


@samples("bjobs-o-", without=["bjobs-o-exit-no-code"])
def test_columns(sample):
    fields = re.search("-o '(.*) delimiter", sample["command"])[1].split()
    fields = tuple({"id": "jobid", "name": "job_name"}.get(field, field) for field in fields)
    [record] = records.read_rows(sample["text"].replace("|", records.DELIMITER), NOW, fields)
    check(record, sample["expect"])
    assert (job_info(record).end_time is not None) == sample["expect"]["finished"]


def test_exit_with_no_code_is_no_success():
    text = "1^EXIT^Feb  2 00:45^" + SAMPLES["bjobs-o-exit-no-code"]["text"]
    [record] = records.read_rows(text, NOW, ("jobid", "stat", "start_time", "exit_code"))
    assert (job_info(record).state, job_info(record).exit_code) == (State.FAILED, None)


@samples("bjobs-json-", without=["bjobs-json-not-found", "bjobs-json-needs-o"])
def test_column_values(sample):
    notices, brace, rest = sample["text"].partition("{")
    values = {"JOBID": "1", **json.loads(brace + rest)["RECORDS"][0]}
    row = records.DELIMITER.join(values.get(field.upper()) or "-" for field in records.FIELDS)
    [record] = records.read_rows(notices + row, NOW)
    check(record, sample["expect"])


@samples("bjobs-l-|bacct-l-|bhist-l-")
def test_long_forms(sample):
    header = "" if sample["text"].startswith("Job <") else "Job <1>, User <user1>, Command <x>\n"
    [record] = records.read_long(header + sample["text"], NOW)
    check(record, sample["expect"])


def test_a_wrapped_record_with_years_is_read_whole():
    [record] = records.read_long(SAMPLES["bjobs-l-wrapped-status"]["text"], NOW)
    assert (record.name, record.user, record.queue) == ("GRunApplication.0", "user001", "normal")
    assert (record.hosts, record.run_limit) == (("n054.example",), 480 * 60)
    assert record.end_time == datetime(2014, 8, 4, 12, 28, 51, tzinfo=UTC).timestamp()


@samples("bjobs-(not-found|mixed)")
def test_unknown_ids(sample):
    assert sorted(records.read_unknown(sample["text"])) == sample["expect"]["not_found"]
    reply = Reply("", sample["text"], sample["exit_code"] or 0)
    assert converse(Lsf({}).query([JobRef("123")]), reply, NO_HISTORY)[0] == {JobRef("123"): []}


def test_no_jobs():
    assert converse(Lsf({}).list_jobs(0, None, None), Reply("", SAMPLES["bjobs-none"]["text"]))[0] == []


@samples("bjobs-(down|lim-down|busy|query-limit)")
def test_an_outage_is_no_answer(sample):
    with pytest.raises(Unreachable, match=re.escape(sample["text"].splitlines()[0])):
        converse(Lsf({}).query([JobRef("1")]), Reply("", sample["text"], sample["exit_code"] or 124))


@samples("bkill-")
def test_bkill_replies(sample):
    dialogue = Lsf({}).cancel([JobRef(sample["command"].split()[-1])])
    streams = (sample["text"], "") if sample["stream"] == "stdout" else ("", sample["text"])
    reply = Reply(*streams, sample["exit_code"] or 0)
    if sample["expect"]["kill_ok"]:
        assert converse(dialogue, reply)[0] is None
    else:
        with pytest.raises(RemoteError, match="Illegal option"):
            converse(dialogue, reply)
