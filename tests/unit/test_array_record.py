from airflow_hpc_provider.lifecycle.records import array_record
from airflow_hpc_provider.trace.fields import FIELDS


def element(start, complete, cpu):
    times = {"submit": 1, "start": start, "complete": complete, "realtime": complete - start}
    return {**dict.fromkeys(FIELDS), **times, "%cpu": cpu}


def test_an_arrays_run_time_leaves_out_the_wait_between_tries():
    elements = [element(1000, 4000, 100), element(2000, 3000, 200), element(300_000, 301_000, 50)]

    whole, _ = array_record(dict.fromkeys(FIELDS), elements)

    assert (whole["realtime"], whole["duration"], whole["%cpu"]) == (4000, 300_999, 110)
