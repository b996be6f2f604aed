from datetime import timedelta

import pendulum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.ranges import compress_ranges, expand_ranges
from airflow_hpc_provider.jobs.units import parse_size, parse_time

GB = 1 << 30
seeded = settings(derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 16 * GB) for text in ("16G", "16 GB", "16gb", "16GiB", " 16 g ")),
        *(("1.5 GB", 3 * GB // 2), ("4.GB", 4 * GB), ("1500K", 1500 * 1024), ("2T", 2048 * GB)),
    ],
)
def test_sizes_are_binary(text, size):
    assert parse_size("memory", text) == size


@pytest.mark.parametrize("value", [16, "16", "0G", "-1G", "1,5 GB", "16 GBs", "G", "", True, "１G"])
def test_an_unclear_size_is_refused_with_an_example(value):
    with pytest.raises(InvalidArgument, match=r"memory=.*'16G'"):
        parse_size("memory", value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *((value, 5400) for value in ("90m", "1h 30m", "1h30m", "1.5h", "01:30:00", "90 minutes", "1H 30M")),
        *(("1-12:00:00", 129600), ("100:00:00", 360000), ("2.h", 7200), ("2d", 172800)),
        *((timedelta(seconds=0.2), 1), (pendulum.duration(hours=2), 7200)),
    ],
)
def test_times(value, seconds):
    assert parse_time("time_limit", value) == seconds


@pytest.mark.parametrize(
    "value", [90, "90", "1:30", "2-3", "0m", "1h 30", "5ms", "1 month", "", timedelta(-1)]
)
def test_an_unclear_time_is_refused_with_an_example(value):
    with pytest.raises(InvalidArgument, match=r"time_limit=.*'1h 30m'"):
        parse_time("time_limit", value)


@seeded
@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_both_spellings_of_a_time_agree(days, hours, minutes, seconds):
    expected = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()

    assert parse_time("t", f"{days}-{hours:02}:{minutes:02}:{seconds:02}") == expected
    assert parse_time("t", f"{days}d {hours}h{minutes}m {seconds}s") == expected


@seeded
@given(st.text("0123456789.:- dhmsGiBK", max_size=12), st.sampled_from([parse_size, parse_time]))
def test_any_text_is_a_positive_number_or_a_clear_error(text, parse):
    try:
        value = parse("name", text)
    except InvalidArgument:
        return
    assert isinstance(value, int) and value > 0


@seeded
@given(st.sets(st.integers(0, 60)))
def test_ranges_round_trip(indices):
    assert expand_ranges(compress_ranges(sorted(indices))) == tuple(sorted(indices))


def test_a_huge_range_is_refused_without_being_expanded():
    with pytest.raises(ValueError, match="more than 1,000"):
        expand_ranges("0-999999999999999999999999", 1000)
