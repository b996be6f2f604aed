"""Python functions as jobs. The cluster needs only a python3."""

from airflow.sdk import DAG, task

with DAG("python_function"):

    @task.slurm(hpc_conn_id="cluster", memory="200M", time_limit="5m")
    def count_primes(start: int, size: int) -> int:
        import math

        numbers = range(max(start, 2), start + size)
        return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)

    @task
    def total(counts: list[int]) -> int:
        return sum(counts)

    total(count_primes.partial(size=50_000).expand(start=[0, 50_000]))
