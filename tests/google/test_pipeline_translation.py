import json
import re
from importlib.resources import files

import pytest
from pydantic import BaseModel

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.google import pipeline_schema
from airflow_hpc_provider.google.pipeline_schema import parse_body
from airflow_hpc_provider.google.pipelines import translate
from tests.google.checks import check_job

SECRET = {"keyName": "projects/p/locations/global/keyRings/r/cryptoKeys/k", "cipherText": "c2VjcmV0"}
TWO_REGIONS = {"regions": ["us-central1", "us-east1"]}
SUBNETWORK = {"network": {"subnetwork": "projects/p/regions/us-east1/subnetworks/a"}}
DISK = {"volumes": [{"volume": "refs", "existingDisk": {"disk": "projects/p/zones/us-east1-c/disks/hg38"}}]}
FULL = {
    "labels": {"sample": "na12878"},
    "pubSubTopic": "projects/p/topics/done",
    "pipeline": {
        "timeout": "3600.5s",
        "environment": {"SAMPLE": "NA12878", "THREADS": 4},
        "encryptedEnvironment": SECRET,
        "actions": [
            {
                "containerName": "server",
                "imageUri": "nginx",
                "runInBackground": True,
                "portMappings": {"80": 8080, "443": 0},
                "publishExposedPorts": True,
            },
            {
                "imageUri": "quay.io/biocontainers/bwa",
                "entrypoint": "/bin/sh",
                "commands": ["-c", "bwa mem /refs/hg38.fa"],
                "environment": {"SAMPLE": "other"},
                "mounts": [
                    {"disk": "Work", "path": "/work"},
                    {"disk": "refs", "path": "/refs", "readOnly": True},
                ],
                "timeout": "60s",
                "labels": {"step": "align"},
                "blockExternalNetwork": True,
                "ignoreExitStatus": True,
                "alwaysRun": True,
            },
        ],
        "resources": {
            "zones": ["us-east1-b", "us-east1-c"],
            "virtualMachine": {
                "machineType": "n1-standard-1",
                "preemptible": True,
                "cpuPlatform": "Intel Skylake",
                "bootDiskSizeGb": 10,
                "labels": {"team": "genomics"},
                "accelerators": [{"type": "nvidia-tesla-t4", "count": "2"}],
                "nvidiaDriverVersion": "550.90.07",
                "enableStackdriverMonitoring": True,
                "reservation": "ours",
                "network": {
                    "network": "lab",
                    "subnetwork": "regions/*/subnetworks/a",
                    "usePrivateAddress": True,
                },
                "serviceAccount": {"email": "a@p.iam.gserviceaccount.com", "scopes": ["scope"]},
                "volumes": [
                    {"volume": "Work", "persistentDisk": {"sizeGb": 200, "type": "pd-ssd"}},
                    {"volume": "refs", "existingDisk": {"disk": "hg38"}},
                    {"volume": "share", "nfsMount": {"target": "filer:/export/a"}},
                ],
            },
        },
    },
}


def translated(body, location="us-central1"):
    translation = translate(parse_body(body), location)
    check_job(translation.job, translation.region)
    return translation


def body_with(action=None, vm=None, **resources):
    actions = [{"imageUri": "bash", **(action or {})}]
    return {"pipeline": {"actions": actions, "resources": {"virtualMachine": vm or {}, **resources}}}


def test_a_pipeline_that_uses_every_equivalent_field():
    region, job, warnings = translated(FULL)

    assert (region, warnings) == ("us-east1", [])
    task = job["taskGroups"][0]["taskSpec"]
    assert task["runnables"] == [
        {
            "container": {
                "imageUri": "nginx",
                "options": "--publish=8080:80 --publish=443 --publish-all --gpus all",
            },
            "displayName": "server",
            "background": True,
        },
        {
            "container": {
                "imageUri": "quay.io/biocontainers/bwa",
                "entrypoint": "/bin/sh",
                "commands": ["-c", "bwa mem /refs/hg38.fa"],
                "volumes": ["/mnt/disks/disk-0:/work", "/mnt/disks/disk-1:/refs:ro"],
                "options": "--gpus all",
                "blockExternalNetwork": True,
            },
            "environment": {"variables": {"SAMPLE": "other"}},
            "timeout": "60s",
            "labels": {"step": "align"},
            "ignoreExitStatus": True,
            "alwaysRun": True,
        },
    ]
    assert task["environment"] == {
        "variables": {"SAMPLE": "NA12878", "THREADS": "4"},
        "encryptedVariables": SECRET,
    }
    assert task["volumes"] == [
        {"mountPath": "/mnt/disks/disk-0", "deviceName": "disk-0"},
        {"mountPath": "/mnt/disks/disk-1", "deviceName": "disk-1", "mountOptions": ["ro"]},
        {"mountPath": "/mnt/disks/disk-2", "nfs": {"server": "filer", "remotePath": "/export/a"}},
    ]
    assert (task["maxRunDuration"], task["maxRetryCount"]) == ("3601s", 5)
    allocation = job["allocationPolicy"]
    assert allocation["instances"] == [
        {
            "installGpuDrivers": True,
            "installOpsAgent": True,
            "policy": {
                "machineType": "n1-standard-1",
                "minCpuPlatform": "Intel Skylake",
                "provisioningModel": "SPOT",
                "accelerators": [{"type": "nvidia-tesla-t4", "count": 2, "driverVersion": "550.90.07"}],
                "bootDisk": {"sizeGb": 30, "image": "batch-debian"},
                "disks": [
                    {"deviceName": "disk-0", "newDisk": {"type": "pd-ssd", "sizeGb": 200}},
                    {"deviceName": "disk-1", "existingDisk": "hg38"},
                ],
                "reservation": "ours",
            },
        }
    ]
    assert allocation["location"] == {"allowedLocations": ["zones/us-east1-b", "zones/us-east1-c"]}
    assert allocation["network"]["networkInterfaces"][0]["subnetwork"] == "regions/us-east1/subnetworks/a"
    assert allocation["serviceAccount"] == {"email": "a@p.iam.gserviceaccount.com", "scopes": ["scope"]}
    assert (allocation["labels"], job["labels"]) == ({"team": "genomics"}, {"sample": "na12878"})
    assert job["notifications"][0]["pubsubTopic"] == "projects/p/topics/done"


def test_snake_case_gives_the_same_job():
    snake = re.sub(
        r'"([a-z]+(?:[A-Z][a-z]+)+)":',
        lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(),
        json.dumps(FULL),
    )
    assert "boot_disk_size_gb" in snake
    assert translated(json.loads(snake.replace('"type":', '"type_":'))) == translated(FULL)


def test_the_schema_knows_every_field_of_googles_discovery_document():
    document = files("googleapiclient") / "discovery_cache/documents/lifesciences.v2beta.json"
    schemas = json.loads(document.read_text())["schemas"]
    renamed = {"PipelineResources": "Resources", "NfsMount": "NFSMount"}
    models = [
        model
        for name, model in vars(pipeline_schema).items()
        if isinstance(model, type) and issubclass(model, BaseModel) and name not in ("BaseModel", "_Message")
    ]
    assert len(models) == 15
    for model in models:
        ours = {field.alias for field in model.model_fields.values()}
        assert ours == set(schemas[renamed.get(model.__name__, model.__name__)]["properties"]), model


@pytest.mark.parametrize(
    ("resources", "region", "allowed", "warns"),
    [
        ({}, "us-central1", ["regions/us-central1"], False),
        ({"regions": ["europe-west2"]}, "europe-west2", ["regions/europe-west2"], False),
        ({"regions": ["us-east1", "us-central1"]}, "us-central1", ["regions/us-central1"], True),
        ({"zones": ["us-west1-a", "us-east1-b"]}, "us-west1", ["zones/us-west1-a"], True),
        ({**TWO_REGIONS, "vm": SUBNETWORK}, "us-east1", ["regions/us-east1"], False),
        ({**TWO_REGIONS, "vm": DISK}, "us-east1", ["zones/us-east1-c"], False),
        ({"zones": ["us-west1-a", "us-east1-b"], "vm": SUBNETWORK}, "us-east1", ["zones/us-east1-b"], False),
        ({"vm": DISK | SUBNETWORK}, "us-east1", ["zones/us-east1-c"], False),
    ],
)
def test_the_job_runs_only_where_the_pipeline_allowed(resources, region, allowed, warns):
    translation = translated(body_with(**resources))
    assert (translation.region, bool(translation.warnings)) == (region, warns)
    assert translation.job["allocationPolicy"]["location"]["allowedLocations"] == allowed


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (body_with({"credentials": SECRET}), "actions[0].credentials"),
        (body_with({"pidNamespace": "shared"}), "actions[0].pidNamespace"),
        (
            body_with({"commands": ["cp", "/google/logs/output", "."]}),
            "actions[0].commands uses /google/logs",
        ),
        (body_with({"commands": ["test $GOOGLE_PIPELINE_FAILED"]}), "uses GOOGLE_PIPELINE_FAILED"),
        (body_with({"environment": {"S": "exit $GOOGLE_LAST_EXIT_STATUS"}}), "uses GOOGLE_LAST_EXIT_STATUS"),
        (body_with({"mounts": [{"disk": "none", "path": "/a"}]}), "no disk or volume named 'none'"),
        (body_with({"flags": ["ALWAYS_RUN"]}), "actions[0].flags: no such field"),
        (body_with({"timeout": "1h"}), "actions[0].timeout"),
        (body_with(vm={"dockerCacheImages": ["cache"]}), "virtualMachine.dockerCacheImages"),
        (body_with(vm={"machineType": "custom-1-8192"}), "custom-2-8192"),
        (body_with(vm=DISK, zones=["us-east1-b"]), "in us-east1-c"),
        (body_with(vm={"bootImage": "cos", "enableStackdriverMonitoring": True}), "virtualMachine.bootImage"),
        (body_with(regions=["us-east1"], zones=["us-east1-b"]), "not both"),
        ({"pipeline": {"actions": []}}, "pipeline.actions"),
        ({}, "body.pipeline"),
    ],
)
def test_a_field_with_no_equivalent_is_refused_by_name(body, name):
    with pytest.raises(InvalidArgument, match=re.escape(name)):
        translated(body)


@pytest.mark.parametrize(
    ("machine", "kind"),
    [
        ("n1-standard-1", "pd-standard"),
        ("g2-standard-4", "pd-balanced"),
        ("n4-standard-2", "hyperdisk-balanced"),
    ],
)
def test_a_disk_of_no_stated_type_is_one_that_the_machine_takes(machine, kind):
    job = translated(body_with(vm={"machineType": machine, "disks": [{"name": "work"}]})).job
    assert job["allocationPolicy"]["instances"][0]["policy"]["disks"][0]["newDisk"]["type"] == kind


@pytest.mark.parametrize(
    ("vm", "image", "options"),
    [
        ({"enableStackdriverMonitoring": True}, "batch-debian", None),
        ({"machineType": "a2-highgpu-1g"}, "batch-debian", "--gpus all"),
        ({"accelerators": [{"type": "nvidia-tesla-t4"}], "bootImage": "cos-beta"}, "cos-beta", None),
    ],
)
def test_the_boot_image_suits_the_gpus_and_the_monitoring(vm, image, options):
    job = translated(body_with(vm=vm)).job
    assert job["allocationPolicy"]["instances"][0]["policy"]["bootDisk"] == {"image": image}
    assert job["taskGroups"][0]["taskSpec"]["runnables"][0]["container"].get("options") == options


def test_all_problems_are_reported_at_once_without_their_values():
    with pytest.raises(InvalidArgument) as raised:
        translated(body_with({"environmnt": {"TOKEN": "hunter22"}, "imageUri": ""}))
    assert "environmnt" in str(raised.value) and "imageUri" in str(raised.value)
    assert "hunter22" not in str(raised.value)


def test_a_path_that_merely_holds_google_logs_is_not_refused():
    commands = ["gsutil", "cp", "out", "gs://bucket/google/logs/"]
    (runnable,) = translated(body_with({"commands": commands})).job["taskGroups"][0]["taskSpec"]["runnables"]
    assert runnable["container"]["commands"] == commands
