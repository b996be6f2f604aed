"""From arguments to a Batch request, checked against the real protos and the documented rules."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google.arguments import CloudArguments
from airflow_hpc_provider.google.definitions import job_id_for
from airflow_hpc_provider.google.machine_types import derive_machine, named_machine
from airflow_hpc_provider.google.planning import job_for_attempt, plan_job
from airflow_hpc_provider.jobs.backend import Batch
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Request, Resources
from tests.google.checks import check_job
from tests.standins.google import rules

GB = 1024**3
FOLDER = JobFolder("gs://work/dag/run/task/1-0123456789ab")
DEFAULTS = {"location": "europe-west4"}
quick = settings(derandomize=True, deadline=None, max_examples=200)


def plan(cloud=None, defaults=DEFAULTS, request=None, **resources):
    fields = {"container": "debian:12-slim", "resources": Resources(**resources), **(request or {})}
    wanted = Request(FOLDER, f"My.Task_1-{FOLDER.token}", **fields)
    return plan_job(wanted, CloudArguments.parse({**defaults, **(cloud or {})}), "p")


def job_of(planned, first=0, units=1):
    place, job_id, job = job_for_attempt(planned.submission, FOLDER.token, Batch(0, 0, first, units))
    check_job(job, place.region, job_id)
    return job


def policy_of(job):
    return job["allocationPolicy"]["instances"][0]["policy"]


def task_of(job):
    return job["taskGroups"][0]["taskSpec"]


@pytest.mark.parametrize(
    ("cpus", "memory_mb", "platform", "expected"),
    [
        (1, None, "", "custom-1-1024"),
        (3, None, "", "custom-4-3840"),
        (1, 8192, "", "custom-2-8192"),
        (8, 2048, "", "custom-8-7424"),
        (1, 1000, "", "custom-1-1024"),
        (96, 638976, "Intel Skylake", "custom-96-638976"),
        (33, None, "Intel Ice Lake", "n2-custom-36-33792"),
        (9, 1024, "AMD Milan", "n2d-custom-16-8192"),
    ],
)
def test_the_derived_machine_is_the_smallest_valid_one(cpus, memory_mb, platform, expected):
    assert derive_machine(cpus, memory_mb, platform).name == expected


@quick
@given(st.integers(1, 96), st.integers(1, 600_000), st.sampled_from(["", "Intel Cascade Lake", "AMD Rome"]))
def test_a_derived_machine_is_always_valid_and_large_enough(cpus, memory_mb, platform):
    machine = derive_machine(cpus, memory_mb, platform)
    has_cpus, has_memory_mb = rules.machine_size(machine.name)
    assert has_cpus >= cpus and has_memory_mb >= memory_mb
    assert named_machine(machine.name) == machine


@quick
@given(st.text(max_size=100))
def test_any_name_gives_a_valid_id_that_keeps_the_token(name):
    job_id = job_id_for(name, f"{FOLDER.token}-12")
    assert rules.JOB_ID.fullmatch(job_id) and job_id.endswith(f"-{FOLDER.token}-12")


def test_the_smallest_job_fits_its_machine_and_runs_the_wrapper():
    place, job_id, job = job_for_attempt(plan().submission, FOLDER.token, Batch(2, 0, 0, 1))
    check_job(job, place.region, job_id)
    assert (str(place), job_id) == ("p/europe-west4", "my-task-1-0123456789ab-2")
    assert task_of(job)["runnables"][0]["container"] == {
        "imageUri": "debian:12-slim",
        "entrypoint": "bash",
        "commands": ["/mnt/disks/work/dag/run/task/1-0123456789ab/.hpc/run.sh", "0"],
        "options": "--shm-size=1024m",
    }
    assert "maxRetryCount" not in task_of(job)


def test_every_google_argument_reaches_the_request():
    cloud = {
        "project_id": "other",
        "location": "us-east1",
        "zones": "us-east1-b, us-east1-c",
        "machine_type": "n1-highmem-8",
        "preemptible": "True",
        "cpu_platform": "Intel Skylake",
        "boot_disk_size": "50 GB",
        "use_private_address": True,
        "network": "lab",
        "subnetwork": "private",
        "service_account": "jobs@other.iam.gserviceaccount.com",
        "entrypoint": "/opt/activate",
        "labels": {"team": "genomics", "cohort": 7},
    }
    options = ("--shm-size=1g", "--env=NOTE=two words; $HOME")
    request = {
        "container": "docker://quay.io/a/b:1",
        "container_options": options,
        "paths": ("gs://refs/hg38",),
    }
    planned = plan(
        cloud, request=request, gpus=2, gpu_type="T4", disk=100 * GB, time_limit=7200, memory=4 * GB
    )
    job = job_of(planned)

    assert planned.cluster == "other/us-east1"
    assert job["allocationPolicy"] == {
        "location": {"allowedLocations": ["zones/us-east1-b", "zones/us-east1-c"]},
        "instances": [
            {
                "installGpuDrivers": True,
                "policy": {
                    "machineType": "n1-highmem-8",
                    "minCpuPlatform": "Intel Skylake",
                    "provisioningModel": "SPOT",
                    "accelerators": [{"type": "nvidia-tesla-t4", "count": 2}],
                    "bootDisk": {"sizeGb": 150, "image": "batch-debian"},
                },
            }
        ],
        "network": {
            "networkInterfaces": [
                {
                    "network": "global/networks/lab",
                    "subnetwork": "regions/us-east1/subnetworks/private",
                    "noExternalIpAddress": True,
                }
            ]
        },
        "serviceAccount": {"email": "jobs@other.iam.gserviceaccount.com"},
        "labels": {"team": "genomics", "cohort": "7"},
    }
    task, container = task_of(job), task_of(job)["runnables"][0]["container"]
    assert (container["imageUri"], container["entrypoint"]) == ("quay.io/a/b:1", "/opt/activate")
    assert container["commands"][0] == "bash"
    assert shlex.split(container["options"]) == ["--shm-size=4096m", "--gpus", "all", *options]
    assert [volume["gcs"]["remotePath"] for volume in task["volumes"]] == ["refs", "work"]
    assert task["computeResource"] == {"cpuMilli": 8000, "memoryMib": 4096, "bootDiskMib": 102400}
    assert (task["environment"]["variables"]["HPC_BATCH_SECONDS"], task["maxRunDuration"]) == (
        "7200",
        "9000s",
    )
    assert task["lifecyclePolicies"][0]["actionCondition"] == {"exitCodes": [50001]}


def test_a_private_address_gets_the_subnetwork_that_it_needs():
    (interface,) = job_of(plan({"use_private_address": True}))["allocationPolicy"]["network"][
        "networkInterfaces"
    ]
    assert interface["subnetwork"] == "regions/europe-west4/subnetworks/default"


@pytest.mark.parametrize(
    ("gpu_type", "gpus", "cpus", "machine"),
    [("a100", 4, 8, "a2-highgpu-4g"), ("l4", 1, 6, "g2-standard-8"), ("v100", 1, 2, "custom-2-2048")],
)
def test_a_gpu_gets_a_machine_that_can_hold_it(gpu_type, gpus, cpus, machine):
    assert policy_of(job_of(plan(gpus=gpus, gpu_type=gpu_type, cpus=cpus)))["machineType"] == machine


@quick
@given(
    st.integers(1, 100),
    st.sampled_from([None, 8 * GB, 100 * GB, 400 * GB]),
    st.sampled_from(["", "", "", "Intel Skylake", "Intel Ice Lake", "AMD Milan", "Intel Sapphire Rapids"]),
    st.sampled_from([0, 1, 2, 3, 4, 8]),
    st.sampled_from(["t4", "v100", "p100", "p4", "l4", "a100", "a100-80gb", "h100", "nvidia-b200"]),
)
def test_any_wish_is_refused_or_gives_a_machine_that_google_has(cpus, memory, platform, gpus, gpu_type):
    try:
        planned = plan({"cpu_platform": platform}, cpus=cpus, memory=memory, gpus=gpus, gpu_type=gpu_type)
    except InvalidArgument:
        return
    assert job_of(planned)["allocationPolicy"]["instances"][0]["installGpuDrivers"] == bool(gpus)


@pytest.mark.parametrize("machine", ["n4-standard-2", "c4d-highmem-8", "c3-standard-4", "e2-standard-2"])
def test_the_boot_disk_is_of_a_type_that_the_machine_takes(machine):
    assert ("bootDisk" in policy_of(job_of(plan({"machine_type": machine})))) == (machine[1] == "4")


@pytest.mark.parametrize(
    ("machine", "cpus"), [("g2-standard-8", "8"), ("a2-highgpu-2g", "24"), ("a2-megagpu-16g", None)]
)
def test_a_machine_with_gpus_built_in_is_usable_whole(machine, cpus):
    job = job_of(plan({"machine_type": machine}))
    assert "--gpus all" in task_of(job)["runnables"][0]["container"]["options"]
    assert task_of(job)["environment"]["variables"].get("HPC_BATCH_CPUS") == cpus


def test_the_time_for_copying_out_stays_within_batchs_limits():
    assert task_of(job_of(plan(time_limit=14 * 86400)))["maxRunDuration"] == "1209600s"
    assert task_of(job_of(plan(time_limit=7 * 86400, gpus=1, gpu_type="h100")))["maxRunDuration"] == "604800s"


def test_arguments_beat_the_connection_and_remove_what_they_conflict_with():
    request = {"defaults": Resources(memory=64 * GB, cpus=4)}
    job = job_of(plan(request=request, memory_per_cpu=2 * GB))
    assert policy_of(job) == {"machineType": "custom-4-8192", "provisioningModel": "STANDARD"}


def test_the_largest_array_is_one_small_request():
    job = job_of(plan(request={"is_array": True, "array_limit": 9000}), first=100_000, units=100_000)
    assert (job["taskGroups"][0]["taskCount"], job["taskGroups"][0]["parallelism"]) == (100_000, 5000)
    assert task_of(job)["runnables"][0]["container"]["commands"][-1] == "100000"
    assert len(json.dumps(job)) < 2000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"request": {"container": None}}, "needs a container"),
        ({"request": {"container": "/images/bwa.sif"}}, "not a Docker image"),
        ({"request": {"script": "#SBATCH -c 2 --array=1-9\ntrue"}}, "use array="),
        ({"request": {"script": '#BSUB -J "align[1-9]"\ntrue'}}, "use array="),
        ({"defaults": {}}, "Set location"),
        ({"cloud": {"zones": ["us-east1-b"]}}, "europe-west4 and us-east1"),
        ({"cloud": {"zones": ["us-east1"]}}, "Give a region as location"),
        ({"cloud": {"location": "us-east1-b"}}, "is a zone"),
        ({"cloud": {"location": "US"}}, "neither a region"),
        ({"cloud": {"machine_type": "custom-3-3072"}}, "nearest that exists is custom-4-3840"),
        ({"cloud": {"machine_type": "n2-standard-2"}, "cpus": 4}, "cpus=4 is more than"),
        ({"cloud": {"machine_type": "custom-1-1024"}, "memory": 2 * GB}, "memory is more than"),
        ({"cloud": {"machine_type": "n1-standard-2"}, "gpus": 1}, "no GPUs built in"),
        ({"cloud": {"boot_disk_size": "10G"}}, "boot_disk_size"),
        ({"cloud": {"boot_disk_size": 50}}, "with a unit"),
        ({"cloud": {"labels": {"Team": "x"}}}, "lowercase"),
        ({"cloud": {"labels": {"airflow-hpc-token": "x"}}}, "reserved"),
        ({"cpus": 97}, "name a machine_type"),
        ({"gpus": 1}, "needs a type"),
        ({"gpus": 3, "gpu_type": "a100"}, "3 nvidia-tesla-a100"),
        ({"gpus": 1, "gpu_type": "rtx3090"}, "accelerator-types list"),
        ({"gpus": 1, "gpu_type": "v100", "cpus": 16}, "1 with up to 12 CPUs, 2 with up to 24"),
        ({"gpus": 1, "gpu_type": "nvidia-b200"}, "name a machine_type"),
        ({"cloud": {"cpu_platform": "AMD Genoa"}}, "AMD Genoa.*name a machine_type"),
        ({"cloud": {"machine_type": "g2-standard-8"}, "gpus": 2}, "has 1 nvidia-l4"),
        ({"cloud": {"machine_type": "g2-standard-8"}, "gpus": 1, "gpu_type": "t4"}, "has 1 nvidia-l4"),
        ({"time_limit": 8 * 86400, "gpus": 1, "gpu_type": "h100"}, "7 days"),
        ({"time_limit": 15 * 86400}, "14 days"),
        ({"nodes": 2}, "nodes cannot"),
        ({"ranks": 2}, "ranks cannot"),
        ({"job_queue": "short"}, "job_queue cannot"),
        ({"account": "lab"}, "account cannot"),
        ({"node": "node1"}, "colocate cannot"),
        ({"options": ("--exclusive",)}, "options cannot"),
    ],
)
def test_what_google_cannot_honour_is_refused_by_name(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        plan(**arguments)
