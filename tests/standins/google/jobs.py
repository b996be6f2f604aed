"""The life of a Batch job. Events are worded as Google words them."""

import collections
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from google.cloud import batch_v1
from tests.standins.google.vm import Vm

JobState = batch_v1.JobStatus.State
TaskState = batch_v1.TaskStatus.State
FINAL = {JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED}
CANCELLED = -1
MOST_VMS = 4
CAUSES = {
    50001: " due to Spot VM preemption",
    50002: " due to Batch no longer receives VM updates",
    50005: " due to task runs over the maximum runtime",
}
_instance_ids = itertools.count(7_000_000_000_000_000_001)


def add_event(status, description, **fields):
    event = status.status_events.add(description=description, **{"type_": "STATUS_CHANGED", **fields})
    event.event_time.GetCurrentTime()
    return event


class RunningJob:
    """``message`` and ``tasks`` are plain protobuf messages, guarded by ``lock``."""

    def __init__(self, message, cloud):
        self.message = message
        self.cloud = cloud
        self.lock = cloud.lock
        self.group = message.task_groups[0]
        self.tasks = []
        self.vms = {}
        self.output = []
        self.cancelled = False
        self.may_go_on = threading.Event()
        if not cloud.out_of_quota:
            self.may_go_on.set()
        message.status.state = JobState.QUEUED
        message.create_time.GetCurrentTime()
        self._touch()

    def _touch(self):
        self.message.update_time.GetCurrentTime()
        counts = self.message.status.task_groups["group0"].counts
        counts.clear()
        counts.update(collections.Counter(TaskState(task.status.state).name for task in self.tasks))

    def _move(self, state, detail=""):
        change = f"from {JobState(self.message.status.state).name} to {state.name}"
        add_event(self.message.status, f"Job state is set {change} for job {self.message.name}.{detail}")
        self.message.status.state = state
        self._touch()

    def _move_task(self, task, state, where, code=0):
        change = f"from {TaskState(task.status.state).name} to {state.name} on {where}"
        ending = f"{CAUSES.get(code, '')} with exit code {code}." if code else ""
        event = add_event(task.status, f"Task state is updated {change}{ending}", task_state=state)
        if code:
            event.task_execution.exit_code = code
        task.status.state = state
        self._touch()

    def cancel(self):
        self.cancelled = True
        self._move(JobState.CANCELLATION_IN_PROGRESS)
        self.stop_vms(CANCELLED)
        self.may_go_on.set()

    def stop_vms(self, code):
        for vm in self.vms.values():
            vm.stop(code)

    def run(self):
        with self.lock:
            if not self.cancelled:
                self._move(JobState.SCHEDULED)
            if not self.may_go_on.is_set():
                self._report("retryable", "CODE_GCE_QUOTA_EXCEEDED", "Quota 'CPUS' exceeded. Limit: 8.0.")
        self.may_go_on.wait()
        with self.lock:
            policy = self.message.allocation_policy.instances[0].policy
            if any(
                not gpu.type_.startswith("nvidia-") or "absent" in gpu.type_ for gpu in policy.accelerators
            ):
                self._report("non-retryable", "CODE_GCE_INVALID_FIELD_VALUE", "No zone has this accelerator.")
                self._move(JobState.FAILED)
                return
            self.message.status.task_groups["group0"].instances.add(
                machine_type=policy.machine_type or "e2-highcpu-2",
                provisioning_model=policy.provisioning_model or "STANDARD",
            )
            for index in range(self.group.task_count or 1):
                name = f"{self.message.name}/taskGroups/group0/tasks/{index}"
                self.tasks.append(batch_v1.Task.pb()(name=name, status={"state": TaskState.PENDING}))
        with ThreadPoolExecutor(min(self.group.parallelism or MOST_VMS, MOST_VMS)) as pool:
            list(pool.map(self._run_task, range(len(self.tasks))))
        with self.lock:
            self._finish()

    def _report(self, kind, code, text):
        description = f"Job gets {kind} information Batch Error: code - {code}, description - {text}"
        add_event(self.message.status, description, type_="OPERATIONAL_INFO")
        self._touch()

    def _finish(self):
        failed = [index for index, task in enumerate(self.tasks) if task.status.state == TaskState.FAILED]
        if self.cancelled:
            self._move(JobState.CANCELLED)
        elif failed:
            cause = self.tasks[failed[0]].status.status_events[-1].description
            self._move(
                JobState.FAILED,
                f"Job failed due to task failure. Specifically, task with index {failed[0]} failed due to "
                f'the following task event: "{cause}"',
            )
        else:
            self._move(JobState.SUCCEEDED)

    def _zone(self):
        place = (self.message.allocation_policy.location.allowed_locations or [""])[0]
        return place if place.startswith("zones/") else f"zones/{self.message.name.split('/')[3]}-b"

    def _is_retried(self, code):
        if not (policies := self.group.task_spec.lifecycle_policies):
            return True
        listed = code in policies[0].action_condition.exit_codes
        return listed == (policies[0].action == batch_v1.LifecyclePolicy.Action.RETRY_TASK)

    def _run_task(self, index):
        task, spec = self.tasks[index], self.group.task_spec
        for attempt in range(spec.max_retry_count + 1):
            where = f"{self._zone()}/instances/{next(_instance_ids)}"
            variables = {
                "BATCH_TASK_INDEX": str(index),
                "BATCH_TASK_COUNT": str(len(self.tasks)),
                "BATCH_TASK_RETRY_ATTEMPT": str(attempt),
            }
            with self.lock:
                if self.cancelled:
                    task.status.state = TaskState.UNEXECUTED
                    return
                vm = self.vms[index] = Vm(spec, variables, self.cloud.buckets, self.cloud.disks)
                self._move_task(task, TaskState.ASSIGNED, where)
                self._move_task(task, TaskState.RUNNING, where)
                if self.message.status.state == JobState.SCHEDULED:
                    self._move(JobState.RUNNING)
            code = vm.run()
            with self.lock:
                self.output += self.vms.pop(index).output
                # What a cancel does to a task's state is not documented, so it is left as it was.
                if code == CANCELLED:
                    return
                if code and attempt < spec.max_retry_count and self._is_retried(code):
                    self._move_task(task, TaskState.PENDING, where, code)
                    continue
                self._move_task(task, TaskState.FAILED if code else TaskState.SUCCEEDED, where, code)
                return

    def start(self):
        threading.Thread(target=self.run, daemon=True).start()
