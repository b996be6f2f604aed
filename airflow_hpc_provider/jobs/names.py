"""The names of a job's arguments. Operators import this module, so it imports nothing."""

INPUT_LISTS = {f"{action}_input_data": action for action in ("upload", "link", "copy", "move")}
OUTPUT_LISTS = {f"{action}_output_data": action for action in ("link", "download", "copy", "move")}
PAYLOAD_ARGUMENTS = ("script", "script_file", "remote_script", "command")
RESOURCE_ARGUMENTS = (
    *("cpus", "ranks", "nodes", "memory", "memory_per_cpu", "gpus", "disk", "time_limit"),
    *("job_queue", "account", "job_name", "options"),
)
JOB_ARGUMENTS = (
    *PAYLOAD_ARGUMENTS,
    *("arguments", "env", "pre_exec", "post_exec", "modules", "container", "container_options"),
    *("workdir", "scratch", "stdout", "stderr", "colocate"),
    *RESOURCE_ARGUMENTS,
    *INPUT_LISTS,
    *OUTPUT_LISTS,
    *("stage_on_error", "outputs", "array", "array_limit", "array_pack", "cache", "tag"),
)
CLOUD_ARGUMENTS = (
    *("project_id", "location", "zones", "machine_type", "preemptible", "cpu_platform", "boot_disk_size"),
    *("use_private_address", "network", "subnetwork", "service_account", "entrypoint", "labels"),
    "impersonation_chain",
)
XCOM_KEYS = frozenset({"job", "job_details", "trace", "traces", "earlier_traces", "staging", "return_value"})
