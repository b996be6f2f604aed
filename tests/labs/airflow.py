"""A full Airflow on loopback: API server, scheduler, triggerer and DAG processor, on PostgreSQL."""

import json
import os
import secrets
import shutil
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.labs.airflow_run import Run
from tests.labs.base import (
    IS_ROOT,
    REPOSITORY,
    Lab,
    as_user,
    end,
    free_port,
    is_alive,
    run_command,
    unavailable,
    wait_until,
)
from tests.labs.isolation import GUARD, google_guard

QUICK_SETTINGS = {
    "core__parallelism": 4,
    "core__max_active_tasks_per_dag": 1000,
    "core__dags_are_paused_at_creation": False,
    "core__min_serialized_dag_update_interval": 0,
    "dag_processor__refresh_interval": 1,
    "dag_processor__bundle_refresh_check_interval": 0,
    # A new file is parsed at once, and none ever changes.
    "dag_processor__min_file_process_interval": 86400,
    "dag_processor__stale_dag_threshold": 86400,
    "dag_processor__print_stats_interval": 0,
    "scheduler__scheduler_idle_sleep_time": 0.3,
    "triggerer__job_heartbeat_sec": 1,
    # How long a killed triggerer keeps its triggers.
    "triggerer__triggerer_health_check_threshold": 10,
    "workers__min_heartbeat_interval": 1,
}


class AirflowLab(Lab):
    """``settings`` are Airflow's, such as ``core__parallelism=8``. ``env`` goes to every component.

    ``url`` is the web UI's, ``token`` logs in as an administrator, and ``user`` and ``password`` do so too.
    """

    def __init__(self, env=None, **settings):
        self._extra_env = env or {}
        self._settings = settings
        self.components = {}
        self.triggerers = []

    def api(self, method, path, body=None, **query):
        """Call the REST API, with a path below ``/api/v2``."""
        response = self._client.request(method, f"/api/v2{path}", json=body, params=query)
        if response.is_error:
            message = f"{method} {path}: {response.status_code} {response.text}"
            raise httpx.HTTPStatusError(message, request=response.request, response=response)
        return response.json() if response.content else None

    def api_list(self, path, key, **query):
        found = []
        while page := self.api("GET", path, offset=len(found), limit=100, **query)[key]:
            found += page
            if len(page) < 100:
                break
        return found

    def login(self, user):
        """A token for ``admin`` or ``viewer``."""
        response = self._client.post("/auth/token", json={"username": user, "password": self.password})
        return response.raise_for_status().json()["access_token"]

    def add_dag(self, source):
        """Add a DAG file, wait until it is parsed, and return the id of its (first) DAG."""
        name = f"dag_{secrets.token_hex(4)}.py"
        draft = self.folder / name
        draft.write_text(textwrap.dedent(source))
        draft.rename(self.dags_folder / name)

        def parsed():
            for error in self.api_list("/importErrors", "import_errors"):
                if error["filename"] == name:
                    (self.dags_folder / name).unlink()
                    raise ImportError(error["stack_trace"])
            return [
                dag["dag_id"] for dag in self.api_list("/dags", "dags") if dag["relative_fileloc"] == name
            ]

        return wait_until(parsed, f"a DAG in {name}", interval=0.3)[0]

    def add_connection(self, conn_id, connection):
        """Define or replace a connection, from the JSON of an ``AIRFLOW_CONN_`` variable."""
        body = json.loads(connection) if isinstance(connection, str) else dict(connection)
        if isinstance(body.get("extra"), dict):
            body["extra"] = json.dumps(body["extra"])
        self._client.delete(f"/api/v2/connections/{conn_id}")
        self.api("POST", "/connections", {**body, "connection_id": conn_id})

    def trigger(self, dag_id, conf=None, logical_date=None):
        body = {"dag_run_id": f"run_{secrets.token_hex(4)}", "logical_date": logical_date, "conf": conf or {}}
        return Run(self, dag_id, self.api("POST", f"/dags/{dag_id}/dagRuns", body)["dag_run_id"])

    def cli(self, *arguments):
        return run_command(sys.executable, "-m", "airflow", *arguments, env=self.env, cwd=self.folder)

    def start_triggerer(self, *arguments):
        """Start one more triggerer, wait until it runs, and return its process."""
        process = self._spawn_triggerer(*arguments)
        self._wait_for_triggerer(process)
        return process

    def stop_triggerer(self, number=signal.SIGTERM, process=None):
        """Stop the given triggerer, or the oldest. SIGKILL takes its runner too, like a host's crash."""
        process = process or self.triggerers[0]
        self.triggerers.remove(process)
        runners = process.children() if number == signal.SIGKILL else []
        end([process, *runners], number)

    def restore_triggerer(self):
        """Leave exactly one triggerer running."""
        self.triggerers = list(filter(is_alive, self.triggerers))
        while len(self.triggerers) > 1:
            self.stop_triggerer()
        if not self.triggerers:
            self.start_triggerer()

    def close(self):
        # Unlike SIGKILL, this lets PostgreSQL free its shared memory.
        if "postgres" in self.components:
            end([self.components["postgres"]], signal.SIGQUIT)
        super().close()

    def _spawn_component(self, name, *arguments):
        self.components[name] = self.spawn(name, sys.executable, "-m", "airflow", *arguments)
        return self.components[name]

    def _spawn_triggerer(self, *arguments):
        number = sum(name.startswith("triggerer") for name in self.components) + 1
        process = self._spawn_component(f"triggerer-{number}", "triggerer", "--skip-serve-logs", *arguments)
        self.triggerers.append(process)
        return process

    def _wait_for_triggerer(self, process):
        (name,) = (name for name, component in self.components.items() if component is process)
        self.wait_for_daemon(name, process, lambda: self._has_runner(process))

    @staticmethod
    def _has_runner(process):
        with suppress(psutil.NoSuchProcess):
            return bool(process.children())

    def _check_requirements(self):
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if not found:
            unavailable("needs postgresql: see scripts/debian-packages.txt")
        self._postgres_bin = Path(found).resolve().parent

    def _set_up(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # A kept connection could be closed by the server just as a request is sent.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=limits)
        self.user, self.password = "admin", secrets.token_hex(8)
        self.dags_folder, self.logs_folder = self.folder / "dags", self.folder / "logs"
        self.dags_folder.mkdir()
        self._start_postgres()
        self._configure()
        self.cli("db", "migrate")

        server = self._spawn_component("api-server", "api-server")
        self._spawn_component("scheduler", "scheduler", "--skip-serve-logs")
        self._spawn_component("dag-processor", "dag-processor")
        triggerer = self._spawn_triggerer()
        self.wait_for_daemon("api-server", server, self._health)
        # The workers' API is built at its first request, which can take longer than they wait.
        self._client.get("/execution/health", timeout=300)
        self.token = self.login(self.user)
        self._client.headers["Authorization"] = f"Bearer {self.token}"
        for name in ("scheduler", "dag-processor"):
            self.wait_for_daemon(name, self.components[name], lambda name=name: self._is_healthy(name))
        self._wait_for_triggerer(triggerer)

    def _health(self):
        with suppress(httpx.TransportError):
            return self.api("GET", "/monitor/health")

    def _is_healthy(self, name):
        return self.api("GET", "/monitor/health")[name.replace("-", "_")]["status"] == "healthy"

    def _start_postgres(self):
        data, port = self.folder / "postgres", free_port()
        data.mkdir(mode=0o700)
        owner = as_user("postgres", "postgres")
        password_file = self.folder / "password"
        password_file.touch(0o600)
        password_file.write_text(self.password)
        if IS_ROOT:
            shutil.chown(data, "postgres")
            shutil.chown(password_file, "postgres")
        options = ["--username=airflow", "--auth=password", f"--pwfile={password_file}", "--no-sync"]
        run_command(*owner, self._postgres_bin / "initdb", *options, data, env=self.env, cwd=data)
        settings = ["listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=", "fsync=off"]
        argv = [self._postgres_bin / "postgres", "-D", data, *(f"--{setting}" for setting in settings)]
        process = self.components["postgres"] = self.spawn("postgres", *owner, *argv)
        self.wait_for_daemon("postgres", process, lambda: "ready to accept" in self.daemon_log("postgres"))
        self.database_url = f"postgresql+psycopg2://airflow:{self.password}@127.0.0.1:{port}/postgres"

    def _configure(self):
        passwords = self.folder / "passwords.json"
        passwords.touch(0o600)
        passwords.write_text(json.dumps({"admin": self.password, "viewer": self.password}))
        settings = {
            **QUICK_SETTINGS,
            "core__executor": "LocalExecutor",
            "core__load_examples": False,
            "core__execution_api_server_url": f"{self.url}/execution/",
            "core__simple_auth_manager_users": "admin:admin,viewer:viewer",
            "core__simple_auth_manager_passwords_file": passwords,
            "database__sql_alchemy_conn": self.database_url,
            "api__host": "127.0.0.1",
            "api__port": self.port,
            "api__base_url": self.url,
            "api_auth__jwt_secret": secrets.token_hex(32),
            # The API server asks these for live logs. They stay closed, and it reads the files instead.
            "core__hostname_callable": "lab_host.loopback",
            "logging__worker_log_server_port": free_port(),
            "logging__trigger_log_server_port": free_port(),
            **self._settings,
        }
        modules = self.folder / "modules"
        modules.mkdir()
        (modules / "lab_host.py").write_text("def loopback():\n    return '127.0.0.1'\n")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "PYTEST_"))}
        self.env = {
            **inherited,
            **google_guard(self.folder),
            "AIRFLOW_HOME": str(self.folder),
            "PYTHONPATH": os.pathsep.join([str(GUARD), str(modules), str(REPOSITORY)]),
            "PYTHONUNBUFFERED": "1",
            **{f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()},
            **self._extra_env,
        }
