"""
These tests mostly wait, so those of one module that take ``case`` run at the same time, in threads.

Each may take ``case`` and its own parameters, and nothing else. ``site_name`` picks a site other than SLURM.
"""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.case import Case
from tests.labs.base import wait_until

AT_ONCE = 12
SITES = ["local", "slurm", "lsf", "volclava", "google"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "together" in item.fixturenames and "airflow_lab" not in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("faults"))


@pytest.fixture(scope="module")
def make_case():
    return Case


@pytest.fixture(scope="module")
def together(request, make_case):
    """The future of each test, by its node id. No job may be left once all have ended."""

    def run(item, site, parameters):
        wanted = inspect.signature(item.function).parameters
        with make_case(site) as case:
            item.function(case, **{name: value for name, value in parameters.items() if name in wanted})

    plans, skipped, left_before = [], {}, {}
    for item in request.session.items:
        if getattr(item, "module", None) is request.module and "case" in item.fixturenames:
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            try:
                site = request.getfixturevalue(f"{parameters.get('site_name', 'slurm')}_site")
            except (pytest.skip.Exception, pytest.fail.Exception) as unavailable:
                skipped[item.nodeid] = unavailable
                continue
            plans.append((item, site, parameters))
            if site.name not in left_before:
                left_before[site.name] = site, set(site.live_jobs())

    def reraise(error):
        raise error

    with ThreadPoolExecutor(AT_ONCE) as threads:
        futures = {name: threads.submit(reraise, error) for name, error in skipped.items()}
        yield futures | {plan[0].nodeid: threads.submit(run, *plan) for plan in plans}
    for site, before in left_before.values():
        wait_until(
            lambda site=site, before=before: set(site.live_jobs()) <= before, f"{site.name}'s last job"
        )


@pytest.fixture
def case(request, together):
    return together[request.node.nodeid]


@pytest.fixture(params=SITES)
def site_name(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "case" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["case"].result()
    return True
