from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.states import JobInfo, State
from airflow_hpc_provider.lifecycle.judge import Judge, Unit

START = "start\telements=1\n"
SUCCESS = "element\tindex=0\texit=0\nend\tconfirmed=1\n"


def nodes_concluded(journal, *nodes):
    judge, unit = Judge(file_delay=1, spacing=1, wants_accounting=True), Unit(parse_journal(journal))
    rows = (JobInfo("1", State.RUNNING, nodes=node, usage={}) for node in nodes)
    return [ending and ending.nodes for ending in (judge.by_scheduler(unit, row, 1, None) for row in rows)]


def test_a_success_after_a_requeue_is_not_put_down_to_the_first_runs_machine():
    assert nodes_concluded(START + SUCCESS, "only") == ["only"]
    assert nodes_concluded(2 * START + SUCCESS, "first", "second") == [None, "second"]
