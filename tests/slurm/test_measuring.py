"""The trace's figures against what a job is known to use: on SLURM with a cgroup, and locally without."""

import pytest

from tests.jobs import hog

pytestmark = pytest.mark.parametrize("site", ["slurm", "local"], indirect=True)
MB = 1 << 20


def test_a_late_spike_is_seen(job):
    done = job(script=f"sleep 1.2; {hog(300)}", memory="1G")

    assert done.trace["peak_rss"] == pytest.approx(300 * MB, rel=0.1)


def test_processes_that_run_at_once_add_up(job):
    program = """
import glob, os, time
held = b'x' * (150 << 20)
open(f'ready{os.getpid()}', 'w').close()
while len(glob.glob('ready*')) < 4: time.sleep(0.1)
time.sleep(2)
"""
    done = job(script=f'for _ in 1 2 3 4; do /usr/bin/python3 -c "{program}" & done; wait', memory="2G")

    assert done.trace["peak_rss"] == pytest.approx(600 * MB, rel=0.1)


def test_pages_that_forked_workers_share_count_once(job):
    program = "import os, time; x = b'x' * (200 << 20); [os.fork() for _ in range(2)]; time.sleep(2)"
    done = job(command=["/usr/bin/python3", "-c", program], memory="2G")

    assert done.trace["peak_rss"] == pytest.approx(200 * MB, rel=0.1)


def test_the_page_cache_is_not_memory_but_its_traffic_is_counted(job):
    done = job(script="head -c 300M /dev/zero > big; cat big > /dev/null; rm big", memory="1G")

    assert done.trace["peak_rss"] < 30 * MB
    assert done.trace["rchar"] == pytest.approx(600 * MB, rel=0.01)
    assert done.trace["wchar"] == pytest.approx(600 * MB, rel=0.01)


def test_cpu_is_measured_for_a_failed_job_too(job):
    program = """
import time
while time.process_time() < 1: pass
time.sleep(1)
open('used', 'w').write(str(time.process_time()))
raise SystemExit(1)
"""
    failed = job(command=["/usr/bin/python3", "-c", program])

    used_ms = float(failed.text("used")) * 1000
    assert failed.trace["%cpu"] == pytest.approx(100 * used_ms / failed.trace["realtime"], rel=0.1)
