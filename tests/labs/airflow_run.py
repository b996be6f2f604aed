"""One DAG run in an ``AirflowLab``, driven through the REST API as a user would."""

import json

import httpx

from tests.labs.base import wait_until

TIMEOUT = 180
POLL_INTERVAL = 0.3
RUN_ENDED = ("success", "failed")


class Run:
    def __init__(self, lab, dag_id, run_id):
        self.lab, self.dag_id, self.run_id = lab, dag_id, run_id
        self._path = f"/dags/{dag_id}/dagRuns/{run_id}"

    @property
    def state(self):
        return self.lab.api("GET", self._path)["state"]

    def wait(self, timeout=TIMEOUT):
        """Wait for the run to end, and return its state."""
        wait_until(lambda: self.state in RUN_ENDED, self._describe, timeout, POLL_INTERVAL)
        return self.state

    def wait_for(self, task_id, state, map_index=-1, try_number=None, timeout=TIMEOUT):
        """Wait for a task to reach a state, or one of several, and return it. Fail if the run ends first."""
        states = [state] if isinstance(state, str) else state

        def reached():
            ended = self.state in RUN_ENDED
            task = self._get(self._task_path(task_id, map_index))
            if task and task["state"] in states and try_number in (None, task["try_number"]):
                return task
            assert not ended, f"{task_id} is not {state} at the end of {self._describe()}"
            return None

        return wait_until(
            reached, lambda: f"{task_id} to be {state} in {self._describe()}", timeout, POLL_INTERVAL
        )

    def task(self, task_id, map_index=-1):
        """The task instance as the API gives it: ``state``, ``try_number``, ``pid`` and so on."""
        return self.lab.api("GET", self._task_path(task_id, map_index))

    def tasks(self):
        return self.lab.api_list(f"{self._path}/taskInstances", "task_instances", order_by="id")

    def task_state(self, task_id, map_index=-1):
        return self.task(task_id, map_index)["state"]

    def pid(self, task_id, map_index=-1):
        """Wait for the task to run on a worker, and return its process id."""
        return self.wait_for(task_id, "running", map_index)["pid"]

    def xcom(self, task_id, key="return_value", map_index=-1):
        """None if the task has pushed no such key."""
        path = f"{self._task_path(task_id)}/xcomEntries/{key}"
        entry = self._get(path, map_index=map_index, deserialize=True, stringify=False)
        return entry and entry["value"]

    def log_records(self, task_id, try_number=None, map_index=-1):
        """What the worker and the triggers logged in one try, by default the latest, in order of time."""
        try_number = try_number or self.task(task_id, map_index)["try_number"]
        folder = self.lab.logs_folder / f"dag_id={self.dag_id}/run_id={self.run_id}/task_id={task_id}"
        if map_index >= 0:
            folder /= f"map_index={map_index}"
        records = [
            json.loads(line)
            for file in folder.glob(f"attempt={try_number}.log*")
            for line in file.read_bytes().split(b"\n")[:-1]  # the last may be half written
        ]
        return sorted(records, key=lambda record: record.get("timestamp", ""))

    def log(self, task_id, try_number=None, map_index=-1):
        """The text of ``log_records``, with the message of each exception."""
        lines = []
        for record in self.log_records(task_id, try_number, map_index):
            lines.append(str(record.get("event")))
            lines += (f"{one['exc_type']}: {one['exc_value']}" for one in record.get("error_detail") or [])
        return "\n".join(lines)

    def mark(self, task_id, state, map_index=-1):
        """Mark a task failed or successful, or the whole run if ``task_id`` is None."""
        if task_id is None:
            self.lab.api("PATCH", self._path, {"state": state})
        else:
            self.lab.api("PATCH", self._task_path(task_id, map_index), {"new_state": state})

    def clear(self, task_id=None, **options):
        """Clear a task, or the whole run."""
        body = {"dry_run": False, "only_failed": False, **options}
        if task_id is None:
            self.lab.api("POST", f"{self._path}/clear", body)
        else:
            body |= {"dag_run_id": self.run_id, "task_ids": [task_id], "reset_dag_runs": True}
            self.lab.api("POST", f"/dags/{self.dag_id}/clearTaskInstances", body)

    def delete(self):
        self.lab.api("DELETE", self._path)

    def _task_path(self, task_id, map_index=-1):
        return f"{self._path}/taskInstances/{task_id}" + (f"/{map_index}" if map_index >= 0 else "")

    def _get(self, path, **query):
        try:
            return self.lab.api("GET", path, **query)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.NOT_FOUND:
                raise
            return None

    def _describe(self):
        lines = [f"the run of {self.dag_id}, which is {self.state}"]
        for task in [task for task in self.tasks() if task["state"] != "success"][:5]:
            log = self.log(task["task_id"], task["try_number"], task["map_index"])
            lines.append(f"--- {task['task_id']}[{task['map_index']}] is {task['state']}\n{log[-2000:]}")
        return "\n".join(lines)
