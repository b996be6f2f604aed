import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.jobs.secrets import MASK
from airflow_hpc_provider.trace import TraceError, read_trace, write_trace
from tests.samples import sample_path

TABLE = (
    "task_id\tname\tstatus\texit\tsubmit\trealtime\t%cpu\tpeak_rss\n"
    "1\tindex\tCOMPLETED\t0\t2024-01-02 03:04:05.678\t1m 2s\t98.5%\t1.5 GB\n"
    "2\talign (é)\tFAILED\t137\t2024-01-02 03:05:00.000\t900ms\t-\t-\n"
)
NAMES = ["task_id", "name", "status", "exit", "submit", "realtime", "%cpu", "peak_rss"]
RECORDS = [
    dict(zip(NAMES, ["1", "index", "COMPLETED", 0, 1704164645678, 62000, 98.5, 1610612736], strict=True)),
    dict(zip(NAMES, ["2", "align (é)", "FAILED", 137, 1704164700000, 900, None, None], strict=True)),
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return read


def written(records, *args, **options):
    write_trace(records, stream := io.StringIO(), *args, **options)
    return stream.getvalue()


def each_line(change):
    return "".join(change(line.split("\t")) + "\n" for line in TABLE.splitlines())


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("v2.command.trace", 0, {"realtime": 367, "%cpu": 311.9, "%mem": 0.0, "peak_rss": 3391488}),
        ("v2.command.trace", 0, {"peak_vmem": 4902912, "rchar": 17769718}),
        ("legacy.command.trace", 0, {"realtime": 27523, "%cpu": 295.5, "%mem": 0.9, "rss": 1253593088}),
        ("legacy.command.trace", 0, {"peak_rss": 1997086720, "rchar": 31301848}),
        ("default-hours.trace.txt", 1, {"duration": 16879000}),
        ("default-multicore.trace.txt", -1, {"native_id": "00003", "%cpu": 100}),
        ("raw-custom-columns.trace.txt", 0, {"disk": None, "memory": 12884901888, "start": 1759849601546}),
        ("failed-then-retried.trace.txt", 0, {"exit": 137, "peak_rss": None, "status": "FAILED"}),
    ],
)
def test_real_files_give_their_known_values(name, row, expected):
    record = read_trace(sample_path(f"traces/{name}"))[row]
    assert {field: record[field] for field in expected} == expected


@pytest.mark.parametrize(
    "name", ["default-hours", "default-multicore", "failed-then-retried", "raw-custom-columns"]
)
def test_real_tables_round_trip_unchanged(name, tmp_path):
    original = sample_path(f"traces/{name}.trace.txt")
    records, raw = read_trace(original), name.startswith("raw")
    write_trace(records, tmp_path / "copy", fields=list(records[0]) if raw else None, raw=raw)
    assert (tmp_path / "copy").read_bytes() == original.read_bytes()


RESAVED = {
    "clean": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old mac": TABLE.replace("\n", "\r"),
    "commas": each_line(",".join),
    "german": each_line(";".join).replace("98.5%", "98,50%"),
    "quoted": each_line(lambda cells: ",".join(f'"{cell}"' for cell in cells)),
    "padded": each_line(" \t ".join),
    "reversed": each_line(lambda cells: "\t".join(reversed(cells))),
    "more columns": each_line(lambda cells: "\t".join([*cells, "note", ""])),
    "headings": TABLE.replace("task_id", "Task ID").replace("peak_rss", "PEAK_RSS"),
    "title": "Run of Monday\nname\tnightly\n\n" + TABLE,
    "blank rows": TABLE.replace("\n", "\n \n\t\t\n"),
    "totals": TABLE + "Total\t\t\t137\t\t\t\t\n",
    "joined": TABLE.replace("\n2", "\n" + TABLE.splitlines()[0] + "\n2"),
    "decimals": TABLE.replace("\n1\t", "\n1.0\t").replace("137", "137.0").replace("FAILED", "Failed"),
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_resaved_table_reads_the_same(read, form):
    assert read(RESAVED[form]) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        ("a\tb\n1\t2\n", "not a trace file"),
        (TABLE.replace("2024-01-02", "01/02/2024"), r"line 2: cannot read submit '01/02/2024.*yyyy-mm-dd"),
        (TABLE.replace("2024-01-02 03:", ""), "line 2: cannot read submit '04:05.678'"),
        ("submit\n1.70416E+12\n1.70417E+12\n", "spreadsheet has rounded"),
        (TABLE + "3\tmerge\n", "line 4: expected 8 cells.* found 2"),
        (TABLE.replace("index", '"index'), "line 2: a cell starts with a quotation mark"),
    ],
)
def test_an_unreadable_table_names_the_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_one_bad_cell_loses_only_itself(read, caplog):
    assert read(TABLE.replace("1m 2s", "#VALUE!")) == [{**RECORDS[0], "realtime": None}, RECORDS[1]]
    assert "line 2: cannot read realtime '#VALUE!'" in caplog.text


def test_a_table_without_rows_is_empty(read):
    assert read("") == read(written([])) == []


def test_a_damaged_command_trace_keeps_its_other_values(read):
    text = (
        "\ufeffnextflow.trace/v2\r\nrealtime=x\r\nrss=\r\ncpu_model=a=b\r\nfoo=1\r\npeak_rss=3673366590\r\n"
    )
    assert read(text) == [{"realtime": None, "cpu_model": "a=b", "peak_rss": 3673366590 * 1024}]


def test_dates_are_read_and_written_in_the_given_zone(read):
    records = read(TABLE, timezone="America/New_York")
    assert records[0].submit == RECORDS[0]["submit"] + 5 * 3600000
    assert written(records, NAMES, timezone="America/New_York") == TABLE


def test_secrets_are_masked_both_ways(read):
    assert read("name\tenv\na\tTOKEN=x\n")[0].env == f"TOKEN={MASK}"
    assert written([{"env": "TOKEN=x"}], "env") == f"env\nTOKEN={MASK}\n"


def test_formulas_are_written_as_text():
    names = ["=1+1", "+a", "-a", "@a", " =a", "-", "a,=b", 'say "hi"', None]
    assert written([{"name": name, "exit": -1} for name in names], "name,exit").splitlines()[1:] == [
        f"{cell}\t-1" for cell in ["'=1+1", "'+a", "'-a", "'@a", "' =a", "'-", '"a,=b"', 'say "hi"', "-"]
    ]


def test_bad_arguments_leave_an_existing_file_alone(tmp_path):
    (path := tmp_path / "trace.txt").write_text("kept")
    for records, options in [(RECORDS, {"fields": "nam"}), (RECORDS[0], {}), (RECORDS, {"separator": ""})]:
        with pytest.raises(TraceError):
            write_trace(records, path, **options)
    assert path.read_text() == "kept"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    scripts=st.lists(st.text("=+-@'\",;|\t\r\n a1é", min_size=1).filter(str.strip), min_size=1, max_size=3),
    separator=st.sampled_from("\t,;"),
)
def test_any_text_stays_one_harmless_cell(tmp_path_factory, scripts, separator):
    path = tmp_path_factory.getbasetemp() / "any-text.txt"
    records = [{"script": script, "cpus": 1} for script in scripts]
    write_trace(records, path, "script,cpus", separator=separator)
    assert read_trace(path) == records
    with path.open(newline="", encoding="utf-8") as file:
        assert not any(row[0].lstrip()[0] in "=+-@" for row in csv.reader(file, delimiter=separator))
