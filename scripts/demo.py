"""Run dags_examples/quickstart.py in a private Airflow: ``run`` prints its outcome, ``serve`` shows it."""

import argparse
import asyncio
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

REPOSITORY = Path(__file__).resolve().parents[1]
DAG_ID = "quickstart"
EXAMPLE = REPOSITORY / "dags_examples" / f"{DAG_ID}.py"
TRACE_COLUMNS = ["name", "status", "exit", "duration", "realtime", "%cpu", "peak_rss"]
SHOWN_LINES = 12
START_TIMEOUT = 300


def configure(**settings: object) -> None:
    os.environ.update({f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()})


def enter_home(home: Path) -> None:
    """Shut out the caller's own Airflow. Jobs go under ``~``, so HOME moves too."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ.update(AIRFLOW_HOME=str(home), HOME=str(home))
    # Its data, but not the other examples, which need a cluster or a cloud account.
    shutil.copytree(EXAMPLE.parent, home / "dags", ignore=shutil.ignore_patterns("*.py"), dirs_exist_ok=True)
    shutil.copy(EXAMPLE, home / "dags")
    configure(core__load_examples=False, core__dags_are_paused_at_creation=False)


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Redirect the descriptors themselves, since Airflow's loggers keep the streams that they start with."""
    saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with log.open("w") as file:
        for stream in saved:
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, descriptor in saved.items():
            stream.flush()
            os.dup2(descriptor, stream.fileno())


def run_example(home: Path) -> tuple[str, dict[str, dict[str, Any]]]:
    """The run's state, and each task's XCom values in the order that the tasks started."""
    from airflow import settings
    from airflow.dag_processing.dagbag import DagBag
    from airflow.utils import db

    db.upgradedb()
    bag = DagBag(home / "dags")
    if bag.import_errors:
        sys.exit("\n".join(bag.import_errors.values()))
    run = bag.dags[DAG_ID].test()
    tasks = {}
    for task in sorted((t for t in run.get_task_instances() if t.start_date), key=lambda t: t.start_date):
        name = task.task_id if task.map_index < 0 else f"{task.task_id}[{task.map_index}]"
        tasks[name] = {
            key: task.xcom_pull(task_ids=task.task_id, key=key, map_indexes=task.map_index)
            for key in ("job", "trace", "traces", "return_value")
        }
    # Left to Airflow's exit handler, these connections close with a traceback.
    asyncio.run(settings.dispose_async_engine())
    return run.state, tasks


def print_table(title: str, rows: list[list[str]]) -> None:
    print(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def print_output(name: str, value: str | list[str], folder: str) -> None:
    """Name the files of a glob or an array, and show the start of a single one."""
    if isinstance(value, list):
        print(f"  {name}: {', '.join(map(os.path.basename, value))}")
        return
    print(f"  {name}: {os.path.relpath(value, folder)}")
    for line in Path(value).read_text().splitlines()[:SHOWN_LINES]:
        print(f"      {line}")


def print_outcome(tasks: dict[str, dict[str, Any]], trace_file: Path) -> None:
    from airflow_hpc_provider.trace import write_trace

    folder = os.path.commonpath([xcom["job"]["workdir"] for xcom in tasks.values()])
    rows = [["task", "backend", "id", "state", "folder"]]
    for name, xcom in tasks.items():
        job = xcom["job"]
        rows.append(
            [name, job["backend"], job["job_id"], job["state"], os.path.relpath(job["workdir"], folder)]
        )
    print_table(f"Jobs ({os.path.relpath(folder)})", rows)

    print("\nResults")
    for name, xcom in tasks.items():
        for output, value in (xcom["return_value"] or {}).items():
            print_output(f'{name}.output["{output}"]', value, folder)

    records = [{**xcom["trace"], **element} for xcom in tasks.values() for element in xcom["traces"] or [{}]]
    write_trace(records, trace_file, fields=TRACE_COLUMNS)
    rows = [line.split("\t") for line in trace_file.read_text().splitlines()]
    print_table(f"Trace ({os.path.relpath(trace_file)})", rows)


def run(home: Path) -> None:
    log = home / "airflow.log"
    print(f"Running {os.path.relpath(EXAMPLE)} on this machine. Airflow logs to {os.path.relpath(log)}.")
    with output_to(log):
        state, tasks = run_example(home)
    if traced := {name: xcom for name, xcom in tasks.items() if xcom["job"] and xcom["trace"]}:
        print_outcome(traced, home / "trace.txt")
    if state != "success":
        sys.exit(f"\nThe run failed. The cause is in {os.path.relpath(log)}.")
    print("\nThe run succeeded. `make ui` shows the same DAG in Airflow's web UI.")


def reserve_port(stack: ExitStack, preferred: int = 0) -> int:
    """Bind a loopback port without listening: the preferred one if it is free."""
    holder = stack.enter_context(socket.socket())
    try:
        holder.bind(("127.0.0.1", preferred))
    except OSError:
        holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def is_listening(process: subprocess.Popen[bytes]) -> bool:
    return any(one.status == psutil.CONN_LISTEN for one in psutil.Process(process.pid).net_connections())


def stop_children() -> None:
    children = psutil.Process().children(recursive=True)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)
        children = psutil.wait_procs(children, timeout=5)[1]


def serve(home: Path) -> None:
    """Start the components one by one: ``airflow standalone`` serves logs on every network interface."""
    components: dict[str, subprocess.Popen[bytes]] = {}

    def start(name: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (home / f"{name}.log").open("a") as log:
            command = [sys.executable, "-m", "airflow", name, *arguments]
            components[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        return components[name]

    def check_components() -> None:
        for name, process in components.items():
            if process.poll():
                sys.exit(f"`airflow {name}` failed. The cause is in {os.path.relpath(home / name)}.log.")

    def call(name: str, *arguments: str) -> None:
        start(name, *arguments).wait()
        check_components()

    with ExitStack() as stack:
        stack.callback(stop_children)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit(0))
        with ExitStack() as probe:
            port = reserve_port(probe, preferred=8080)
        url = f"http://127.0.0.1:{port}"
        # Loopback is open to every user of a login node, so the UI has a password.
        password = secrets.token_urlsafe(9)
        (home / "passwords.json").write_text(json.dumps({"admin": password}))
        (home / "config").mkdir(exist_ok=True)
        (home / "config" / "demo_host.py").write_text("def loopback():\n    return '127.0.0.1'\n")
        closed_port = reserve_port(stack)
        configure(
            api__host="127.0.0.1",
            api__port=port,
            api__base_url=url,
            core__execution_api_server_url=f"{url}/execution/",
            core__parallelism=4,
            core__simple_auth_manager_passwords_file=home / "passwords.json",
            workers__min_heartbeat_interval=1,
            # The UI asks these for live logs, and then reads the files.
            core__hostname_callable="demo_host.loopback",
            logging__worker_log_server_port=closed_port,
            logging__trigger_log_server_port=closed_port,
        )

        print(f"Starting Airflow, with its logs in {os.path.relpath(home)}.", flush=True)
        call("db", "migrate")
        server = start("api-server")
        call("dags", "reserialize")
        run_id = f"demo_{datetime.now().astimezone():%Y%m%d_%H%M%S}"
        call("dags", "trigger", DAG_ID, "--run-id", run_id)
        deadline = time.monotonic() + START_TIMEOUT
        while server.poll() is None and not is_listening(server):
            if time.monotonic() > deadline:
                sys.exit(f"The API server did not start. See {os.path.relpath(home)}/api-server.log.")
            time.sleep(0.2)
        check_components()
        start("scheduler", "--skip-serve-logs")
        start("triggerer", "--skip-serve-logs")
        start("dag-processor")

        print(f"\n  {url}/dags/{DAG_ID}/runs/{run_id}\n  User: admin\n  Password: {password}")
        print("\nPress Ctrl-C to stop.", flush=True)
        while True:
            check_components()
            time.sleep(1)


def main() -> None:
    commands = {"run": run, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--folder", type=Path, default=REPOSITORY / ".demo", help="where to keep everything")
    arguments = parser.parse_args()
    # A home each, so that `run` can be used while `serve` is up.
    home = arguments.folder.resolve() / arguments.command
    enter_home(home)
    commands[arguments.command](home)


if __name__ == "__main__":
    main()
