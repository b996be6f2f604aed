import copy
import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from airflow_hpc_provider.jobs.secrets import MASK
from airflow_hpc_provider.trace import FIELDS, TraceError, TraceRecord

XCOM = {
    **dict.fromkeys(FIELDS),
    "task_id": "7",
    "native_id": "00003",
    "name": "align (2)",
    "status": "FAILED",
    "exit": 137,
    "submit": 1408714875000,
    "realtime": 90500,
    "%cpu": 311.9,
    "peak_rss": 3673366590,
    "cpus": 4,
    "env": f"A=1\nAPI_TOKEN={MASK}\nb=",
    "script": "echo 'a'\n\techo b\n",
    "executor": "slurm",
}


def test_an_xcom_value_comes_back_unchanged():
    record = TraceRecord(XCOM)
    assert json.loads(record.to_json()) == record.to_dict() == XCOM
    assert TraceRecord.from_json(record.to_json()) == record
    assert pickle.loads(pickle.dumps(record)) == copy.deepcopy(record) == record


def test_an_unset_field_is_none_and_a_misspelt_one_is_an_error():
    record = TraceRecord(cpus=2)
    assert (record.cpus, record.peak_rss, record["%cpu"], record.get("disk", 5)) == (2, None, None, 5)
    assert "peak_rss" not in record
    with pytest.raises(KeyError, match="peak_rs"):
        record["peak_rs"]
    with pytest.raises(AttributeError, match="peak_rs"):
        record.peak_rs


def test_values_take_the_kind_of_their_field():
    record = TraceRecord(
        native_id=12,
        memory="2 GB",
        time=timedelta(hours=1),
        submit=datetime(2014, 8, 22, 13, 41, 15, tzinfo=UTC),
        exit=2147483647,
        module=["bwa", "samtools"],
    )
    assert record == {
        "native_id": "12",
        "memory": 2**31,
        "time": 3600000,
        "submit": 1408714875000,
        "exit": None,
        "module": "bwa,samtools",
    }


@pytest.mark.parametrize("bad", ["lots", -1, float("nan"), float("inf"), True, [1], 10**400])
def test_a_bad_value_loses_only_itself(bad, caplog):
    assert TraceRecord(rss=bad, cpus=2, colour="red") == {"rss": None, "cpus": 2}
    assert "rss=" in caplog.text and "'colour'" in caplog.text


def test_a_column_chooses_its_format():
    record = TraceRecord(XCOM)
    columns = "realtime,realtime:num,peak_rss,%cpu,submit:date:HH:mm,disk"
    assert (
        record.to_text(columns, separator="|", timezone="Asia/Tokyo") == "1m 31s|90500|3.4 GB|311.9%|22:41|-"
    )
    assert record.to_text(["%cpu", "submit", "realtime:time"], raw=True) == "311.9\t1408714875000\t1m 31s"


@pytest.mark.parametrize(
    ("column", "zone", "message"),
    [
        ("rs", "UTC", "'rs' is not a trace field"),
        ("rss:big", "UTC", "'big' in 'rss:big' is not a format"),
        ("name:mem", "UTC", "holds text"),
        ("submit:date:QQ", "UTC", "'QQ' in the date pattern"),
        ("submit", "Mars/Olympus", "Unknown time zone"),
    ],
)
def test_a_bad_column_is_named(column, zone, message):
    with pytest.raises(TraceError, match=message):
        TraceRecord().format(column, timezone=zone)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("A=mytoken\nB=2", "A=mytoken\nB=2"),
        ("db_password=x\nB=2", "db_password=*\nB=2"),
        ("export AWS_ACCESS_KEY_ID=x", "export AWS_ACCESS_KEY_ID=*"),
        ("SSH_KEY=-----BEGIN\nc2VjcmV0\nYQ==\n-----END\nB=2", "SSH_KEY=*\nB=2"),
        ("MY_SECRET='one\nuser=two'\nB=2", "MY_SECRET=*\nB=2"),
        ("NOTE=one\ntwo\nTOKEN=x\r\nB=2", "NOTE=one\ntwo\nTOKEN=*\nB=2"),
        ({"CREDENTIALS": "a\nb=c", "B": 2}, "CREDENTIALS=*\nB=2"),
    ],
)
def test_secrets_in_env_are_masked(env, expected):
    assert TraceRecord(env=env).env == expected.replace("*", MASK)


def test_importing_loads_no_heavy_library():
    code = "import sys, airflow_hpc_provider.trace; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert not {"airflow", "plotly", "jinja2", "pydantic"} & set(loaded.split())
