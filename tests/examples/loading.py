import runpy


def dags_in(path):
    """Run a file as Airflow's DAG processor does, and return the DAGs that it defines."""
    from airflow.sdk.definitions._internal.contextmanager import DagContext

    DagContext.autoregistered_dags.clear()
    DagContext.current_autoregister_module_name = "__main__"
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        DagContext.current_autoregister_module_name = None
    return [dag for dag, _ in DagContext.autoregistered_dags]
