"""Cloud Batch's gRPC service, built on the real protos, and the levers that tests pull."""

import collections
import re
import threading
import uuid

import grpc

from google.cloud import batch_v1
from google.longrunning import operations_pb2
from google.protobuf.json_format import MessageToDict
from tests.standins.google.jobs import FINAL, JobState, RunningJob
from tests.standins.google.rules import Invalid, check_request

PROJECT_NUMBERS = {"test-project": "314159", "other-project": "271828"}
DEFAULT_PAGE_SIZE = 20
METHODS = {
    "CreateJob": batch_v1.CreateJobRequest,
    "GetJob": batch_v1.GetJobRequest,
    "CancelJob": batch_v1.CancelJobRequest,
    "DeleteJob": batch_v1.DeleteJobRequest,
    "ListJobs": batch_v1.ListJobsRequest,
    "ListTasks": batch_v1.ListTasksRequest,
}


class Refusal(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = grpc.StatusCode[code]


def numbered(name):
    """Google answers with the project's number, whatever it was asked."""
    _, project, rest = name.split("/", 2)
    if project not in (*PROJECT_NUMBERS, *PROJECT_NUMBERS.values()):
        raise Refusal("PERMISSION_DENIED", f"Permission denied on resource project {project}.")
    return f"projects/{PROJECT_NUMBERS.get(project, project)}/{rest}"


def satisfies(job, term):
    if label := re.fullmatch(r'labels\."([\w-]+)" = "([\w-]*)"', term):
        return job.labels.get(label[1]) == label[2]
    if state := re.fullmatch(r'status\.state="(\w+)"', term):
        return job.status.state == JobState[state[1]]
    raise Invalid(f"cannot read the filter {term}")


def matches(job, text):
    clauses = [clause.strip("()").split(" OR ") for clause in text.split(" AND ") if clause]
    return all(any(satisfies(job, term) for term in clause) for clause in clauses)


def paged(items, request):
    first = int(request.page_token or 0)
    end = first + min(request.page_size or DEFAULT_PAGE_SIZE, 500)
    return items[first:end], str(end) if end < len(items) else ""


class Cloud:
    def __init__(self, buckets, disks, storage):
        self.buckets = buckets
        self.disks = disks
        self.storage = storage
        self.lock = threading.RLock()
        self._jobs = {}
        self._requests = {}
        self.reset()

    def handler(self):
        methods = {
            name: grpc.unary_unary_rpc_method_handler(self._guarded(name), kind.pb().FromString)
            for name, kind in METHODS.items()
        }
        return grpc.method_handlers_generic_handler("google.cloud.batch.v1.BatchService", methods)

    def _guarded(self, name):
        def serve(request, context):
            with self.lock:
                self._calls[name] += 1
                code, after_doing_it = self._faults[name].pop(0) if self._faults[name] else (None, True)
                try:
                    reply = getattr(self, name)(request) if after_doing_it else None
                    if code:
                        raise Refusal(code, "The test asked for this failure.")
                except Invalid as error:
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
                except Refusal as error:
                    context.abort(error.code, str(error))
                return reply.SerializeToString()

        return serve

    def _job(self, name):
        if numbered(name) not in self._jobs:
            raise Refusal("NOT_FOUND", f"Resource '{name}' was not found")
        return self._jobs[numbered(name)]

    def CreateJob(self, request):
        check_request(request)
        if request.request_id in self._requests:
            return self._requests[request.request_id].message
        message = request.job
        message.name, message.uid = numbered(f"{request.parent}/jobs/{request.job_id}"), uuid.uuid4().hex
        if message.name in self._jobs:
            raise Refusal("ALREADY_EXISTS", f"Resource '{message.name}' already exists")
        message.task_groups[0].name = f"{message.name}/taskGroups/group0"
        job = self._jobs[message.name] = RunningJob(message, self)
        if request.request_id:
            self._requests[request.request_id] = job
        job.start()
        return message

    def GetJob(self, request):
        return self._job(request.name).message

    def CancelJob(self, request):
        job = self._job(request.name)
        if job.message.status.state in FINAL:
            raise Refusal("FAILED_PRECONDITION", "The job has already finished.")
        if not job.cancelled:
            job.cancel()
        return operations_pb2.Operation(name=f"operations/{uuid.uuid4()}")

    def DeleteJob(self, request):
        if self._job(request.name).message.status.state not in FINAL:
            self._job(request.name).cancel()
        del self._jobs[numbered(request.name)]
        return operations_pb2.Operation(name=f"operations/{uuid.uuid4()}")

    def ListJobs(self, request):
        prefix = numbered(f"{request.parent}/jobs/")
        jobs = [job.message for name, job in self._jobs.items() if name.startswith(prefix)]
        jobs = [job for job in jobs if matches(job, request.filter)]
        page, token = paged(jobs[::-1] if request.order_by == "create_time desc" else jobs, request)
        if self._unreachable == "jobs":
            return batch_v1.ListJobsResponse.pb()(unreachable=[request.parent])
        return batch_v1.ListJobsResponse.pb()(jobs=page, next_page_token=token)

    def ListTasks(self, request):
        if not (tasks := self._job(request.parent.removesuffix("/taskGroups/group0")).tasks):
            raise Refusal("NOT_FOUND", f"Resource '{request.parent}' was not found")
        if self._unreachable == "tasks":
            return batch_v1.ListTasksResponse.pb()(unreachable=[request.parent])
        page, token = paged(tasks, request)
        return batch_v1.ListTasksResponse.pb()(tasks=page, next_page_token=token)

    # The levers.

    def _by_id(self, job_id):
        (job,) = (job for name, job in self._jobs.items() if name.endswith(f"/jobs/{job_id}"))
        return job

    def reset(self):
        """Ends every fault, and counts calls from zero."""
        with self.lock:
            self._calls = collections.Counter()
            self._faults = collections.defaultdict(list)
            self._unreachable = None
            self.storage.failure = None
            self.set_out_of_quota(False)

    def calls(self):
        with self.lock:
            return self._calls.copy()

    def fail(self, method, code, times=1, after_doing_it=False):
        with self.lock:
            self._faults[method] += [(code, after_doing_it)] * times

    def fail_storage(self, status):
        self.storage.failure = status

    def make_region_unreachable(self, listing="jobs"):
        self._unreachable = listing

    def set_out_of_quota(self, out_of_quota):
        with self.lock:
            self.out_of_quota = out_of_quota
            for job in () if out_of_quota else self._jobs.values():
                job.may_go_on.set()

    def lose_vms(self, job_id, code):
        with self.lock:
            self._by_id(job_id).stop_vms(code)

    def cancel(self, job_id):
        with self.lock:
            if self._by_id(job_id).message.status.state not in FINAL:
                self._by_id(job_id).cancel()

    def delete(self, job_id):
        with self.lock:
            self.DeleteJob(self._by_id(job_id).message)

    def job(self, job_id):
        """As the REST API would show it."""
        with self.lock:
            return MessageToDict(self._by_id(job_id).message)

    def output(self, job_id):
        """What Cloud Logging would hold."""
        with self.lock:
            return b"".join(self._by_id(job_id).output).decode(errors="replace")

    def job_ids(self, live=False):
        with self.lock:
            jobs = [job.message for job in self._jobs.values()]
            return [job.name.rpartition("/")[2] for job in jobs if not (live and job.status.state in FINAL)]
