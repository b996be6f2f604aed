"""The request body of Life Sciences v2beta's ``pipelines.run``, in camelCase or snake_case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from airflow_hpc_provider.exceptions import InvalidArgument


def _duration(value: object) -> object:
    if isinstance(value, Mapping):
        return value.get("seconds")
    return value.removesuffix("s") if isinstance(value, str) else value


Seconds = Annotated[
    float,
    BeforeValidator(_duration),
    Field(gt=0, allow_inf_nan=False),
    PlainSerializer(lambda seconds: f"{seconds:.10g}s"),
]
DiskName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9-]*$")]


class _Message(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, extra="forbid", coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _as_protobuf_reads_it(cls, fields: Any) -> Any:
        """A null is an absent field, and the Python client spelled ``type`` as ``type_``."""
        if not isinstance(fields, Mapping):
            return fields
        return {
            "type" if name == "type_" else name: value for name, value in fields.items() if value is not None
        }


class Secret(_Message):
    key_name: str
    cipher_text: str


class Mount(_Message):
    disk: str
    path: Annotated[str, Field(pattern=r"^/[^:]*$")]
    read_only: bool = False


class Action(_Message):
    image_uri: Annotated[str, Field(min_length=1)]
    container_name: str = ""
    commands: list[str] = []
    entrypoint: str = ""
    environment: dict[str, str] = {}
    encrypted_environment: Secret | None = None
    pid_namespace: str = ""
    port_mappings: dict[int, int] = {}
    mounts: list[Mount] = []
    labels: dict[str, str] = {}
    credentials: Secret | None = None
    timeout: Seconds | None = None
    ignore_exit_status: bool = False
    run_in_background: bool = False
    always_run: bool = False
    enable_fuse: bool = False
    publish_exposed_ports: bool = False
    block_external_network: bool = False
    # Batch does neither of the things that these turn off.
    disable_image_prefetch: bool = False
    disable_standard_error_capture: bool = False


class PersistentDisk(_Message):
    size_gb: int = 0
    type: str = ""
    source_image: str = ""


class Disk(PersistentDisk):
    name: DiskName


class ExistingDisk(_Message):
    disk: str


class NfsMount(_Message):
    target: Annotated[str, Field(pattern=r"^.+:/.*$")]


class Volume(_Message):
    volume: DiskName
    persistent_disk: PersistentDisk = PersistentDisk()
    existing_disk: ExistingDisk | None = None
    nfs_mount: NfsMount | None = None


class Network(_Message):
    network: str = ""
    subnetwork: str = ""
    use_private_address: bool = False


class Accelerator(_Message):
    type: str
    count: int = 1


class ServiceAccount(_Message):
    email: str = ""
    scopes: list[str] = []


class VirtualMachine(_Message):
    machine_type: str = ""
    preemptible: bool = False
    labels: dict[str, str] = {}
    disks: list[Disk] = []
    volumes: list[Volume] = []
    network: Network = Network()
    accelerators: list[Accelerator] = []
    service_account: ServiceAccount = ServiceAccount()
    boot_disk_size_gb: int = 0
    cpu_platform: str = ""
    boot_image: str = ""
    nvidia_driver_version: str = ""
    enable_stackdriver_monitoring: bool = False
    docker_cache_images: list[str] = []
    reservation: str = ""


class PipelineResources(_Message):
    regions: list[str] = []
    zones: list[str] = []
    virtual_machine: VirtualMachine = VirtualMachine()


class Pipeline(_Message):
    actions: Annotated[list[Action], Field(min_length=1)]
    resources: PipelineResources = PipelineResources()
    environment: dict[str, str] = {}
    encrypted_environment: Secret | None = None
    timeout: Seconds = 7 * 86400


class RunPipelineRequest(_Message):
    pipeline: Pipeline
    labels: dict[str, str] = {}
    pub_sub_topic: str = ""


def parse_body(body: object) -> RunPipelineRequest:
    try:
        return RunPipelineRequest.model_validate(body)
    except ValidationError as error:
        # Names only: a value may be a secret.
        problems = [
            "body"
            + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
            + (": no such field" if problem["type"] == "extra_forbidden" else f": {problem['msg']}")
            for problem in error.errors()
        ]
        raise InvalidArgument(
            "\n- ".join(["The body is not a v2beta pipeline request:", *problems])
        ) from None
