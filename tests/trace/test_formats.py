"""The expected text is what Nextflow prints for the same value."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.trace.formats import format_date, format_duration, format_memory, format_percent
from airflow_hpc_provider.trace.parsing import (
    parse_count,
    parse_date,
    parse_duration,
    parse_memory,
    parse_percent,
)

DURATIONS = {
    None: "-",
    0: "0ms",
    999: "999ms",
    1000: "1s",
    1049: "1s",
    1050: "1.1s",
    1250: "1.3s",
    59949: "59.9s",
    59950: "60s",
    60000: "1m",
    60499: "1m",
    60500: "1m 1s",
    3599500: "1h",
    3601000: "1h 1s",
    90001000: "1d 1h 1s",
}
SIZES = {
    None: "-",
    0: "0",
    1023: "1023 B",
    1024: "1 KB",
    1280: "1.2 KB",
    1792: "1.8 KB",
    1024000: "1000 KB",
    1048575: "1024 KB",
    201867264: "192.5 MB",
    "abc": "abc",
    "2048": "2 KB",
}
PERCENTS = {None: "-", 0: "0.0%", 0.25: "0.3%", 0.35: "0.3%", 99.95: "99.9%", 100.991: "101.0%", "abc": "-"}


@pytest.mark.parametrize(
    ("formatter", "expected"),
    [(format_duration, DURATIONS), (format_memory, SIZES), (format_percent, PERCENTS)],
)
def test_values_print_as_in_nextflow(formatter, expected):
    assert {value: formatter(value) for value in expected} == expected


@pytest.mark.parametrize("formatter", [format_duration, format_memory])
def test_negative_amounts_are_errors(formatter):
    with pytest.raises(ValueError, match="negative"):
        formatter(-1)


def test_dates_follow_java_patterns():
    assert format_date(0) == "-"
    assert format_date(1408714875007) == "2014-08-22 13:41:15.007"
    assert format_date(1408714875007, "yyyy-MM-dd'T'HH:mm:ss.SSSXXX") == "2014-08-22T13:41:15.007Z"
    assert format_date(1408714875007, "d/M/yy h 'o''clock' %") == "22/8/14 1 o'clock %"


@pytest.mark.parametrize(
    ("parser", "expected"),
    [
        (parse_duration, {"1d 2h": 93600000, "2d3h4m": 183840000, "10.5 m": 630000, "01:02:03": 3723000}),
        (parse_duration, {"0.5ms": 1, "4h 41m 19s": 16879000, "524": 524}),
        (parse_memory, {"1": 1, "2B": 2, "5K": 5120, "1g": 2**30, "3.5 GB": 3758096384, "0.1 KB": 102}),
        (parse_memory, {"3673366590": 3673366590, "2,358,732": 2358732, "1.28849E+11": 128849000000}),
        (parse_percent, {"6.1%": 6.1, "97.0": 97, "6,10 %": 6.1, "1,200.5%": 1200.5}),
        (parse_count, {"12.0": 12, "1.37e2": 137, "2.358.732": 2358732}),
        (parse_date, {"2014-08-22 13:41:15.007": 1408714875007, "2014/08/22 13:41": 1408714860000}),
        (parse_date, {"1408714875007": 1408714875007, "2014-08-22T15:41:15+02:00": 1408714875000}),
    ],
)
def test_text_parses(parser, expected):
    assert {text: parser(text) for text in expected} == expected


@pytest.mark.parametrize(
    ("parser", "texts"),
    [
        (parse_duration, ["1H", "2 mins", "1:30", "100:00:00", "1-00:00:00", ".5s", "-5"]),
        (parse_memory, ["1.5", "1.5 B", "1,5 GB", "1.533", "-1", "4 GBs"]),
        (parse_percent, ["nan", "inf", "-1%", "abc"]),
        (parse_date, ["01/02/2024", "13:49.7", "1.75985E+12", "45585", "2024-13-01"]),
    ],
)
def test_doubtful_text_is_refused(parser, texts):
    for text in texts:
        with pytest.raises(ValueError, match=r"expected|rounded"):
            parser(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**50))
def test_printed_values_read_back_within_their_rounding(value):
    assert abs(parse_duration(format_duration(value)) - value) <= (500 if value >= 60000 else 50)
    assert abs(parse_memory(format_memory(value)) - value) <= value * 0.05 + 0.5
