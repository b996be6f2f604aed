"""The run page as a file of its own, in Chromium."""

import pytest
from playwright.sync_api import expect

from airflow_hpc_provider.trace import read_trace
from airflow_hpc_provider.trace.report import render_run
from airflow_hpc_provider.trace.summary import Job

NOON_IN_TOKYO = 1_704_164_400_000
MARKUP = '</script><img src=x><a href="http://127.0.0.1:1">&amp;</a>'


def record(number, process="align", **fields):
    return {
        "name": f"{process} ({number})",
        "process": process,
        "status": "COMPLETED",
        "cpus": 4,
        "%cpu": 100,
        "submit": NOON_IN_TOKYO,
        "duration": 7_200_000,
        "realtime": 3_600_000,
        "peak_rss": number * 2**26,
        "memory": 2**33,
        **fields,
    }


@pytest.fixture
def show(page, tmp_path):
    def show(records):
        path = tmp_path / "report.html"
        path.write_bytes(render_run([Job.of_trace(one) for one in records], MARKUP))
        page.goto(path.as_uri())
        if records:
            page.wait_for_selector("body[data-plotted]")

    return show


def test_the_table_sorts_filters_pages_and_downloads(page, show):
    show([record(n) for n in range(1, 131)] + [record(0, "merge", status="FAILED", peak_rss=None)])
    names, label = page.locator("#jobs td.name"), page.locator("#page-label")
    expect(page.locator("#hours-used strong")).to_have_text("130")
    expect(page.locator("#hours-wasted strong")).to_have_text("394 75%")
    expect(page.locator("#timeline .ytick")).to_have_text(["align", "merge"])
    expect(page.locator("#timeline-note")).to_contain_text("Up to 130 jobs at a time")

    # By size, not by text: "8.1 GB" is more than "960 MB". What is unknown comes last.
    page.get_by_role("button", name="Peak memory").dblclick()
    expect(names.first).to_have_text("align (130)")
    page.click("#next")
    expect(label).to_have_text("26 to 50 of 131")
    page.fill("#filter", "ALIGN (12")
    expect(label).to_have_text("1 to 11 of 11")
    page.select_option("#state-filter", "failed")
    expect(label).to_have_text("No job matches the filter.")
    page.fill("#filter", "")
    expect(names).to_have_text(["merge (0)"])

    with page.expect_download() as download:
        page.click("#download")
    assert len(read_trace(download.value.path())) == 131


def test_plots_show_use_against_the_request_in_either_theme(page, show):
    show([record(16), record(32), record(64), record(0, "unfinished", status="RUNNING")])
    expect(page.locator("#plot-memory .ytick")).to_have_text(["align"])
    memory = "document.getElementById('plot-memory').data.map((bars) => bars.x[0])"
    assert page.evaluate(memory) == [100, 25]
    page.get_by_text("Amount").click()
    page.wait_for_function(f"() => String({memory}) === '8,2'")
    expect(page.locator("#plot-io")).to_have_text("Not measured.")
    expect(page.locator("#timeline .xtick").first).to_contain_text("12:00")
    expect(page.locator("#tasks code")).to_have_text('cpus=1, memory="5G", time_limit="2h"')

    label = page.locator("#timeline .ytick text").first
    light = label.evaluate("(text) => text.style.fill")
    page.emulate_media(color_scheme="dark")
    expect(label).not_to_have_css("fill", light)


def test_text_from_jobs_stays_text(page, show):
    show([record(1, MARKUP, hostname=MARKUP, native_id="\udcff"), record(1, "<b>x</b>")])
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#tasks td.name")).to_have_text([MARKUP, "<b>x</b>"])
    expect(page.locator("#jobs td.name").first).to_have_text(f"{MARKUP} (1)")
    expect(page.locator("#plot-cpu .ytick").last).to_have_text("<b>x</b>")
    assert page.locator("img, a:not(#download)").count() == 0


def test_no_records_and_bare_records_give_a_page_that_says_so(page, show):
    show([])
    expect(page.get_by_text("No HPC jobs to show")).to_be_visible()
    expect(page.locator("#details")).to_be_hidden()
    show([{"realtime": 367}])
    expect(page.locator("#timeline")).to_contain_text("hold no times")
    expect(page.locator("#hours-wasted")).to_contain_text("do not say how many CPUs")
