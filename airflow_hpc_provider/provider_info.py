"""What Airflow's provider discovery reads. Classes are named in text, so that discovery imports none."""

from __future__ import annotations

from typing import Any

from airflow_hpc_provider import __version__


def _field(label: str, description: str, kind: str = "string", **schema: Any) -> dict[str, Any]:
    # Allowing null makes a field optional. None has a default, which the form would save as if chosen.
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


_CONNECTION_FIELDS = {
    "scheduler": _field(
        "Scheduler",
        "HpcOperator needs it. SlurmOperator and LsfOperator imply it.",
        enum=["slurm", "lsf", "local"],
    ),
    "work_dir": _field(
        "Work folder", "Holds the job folders, and every node sees it. Default: ~/airflow-hpc"
    ),
    "setup": _field(
        "Setup", "Shell lines run before scheduler commands, such as: module load slurm", format="multiline"
    ),
    "defaults": _field(
        "Default arguments", 'Operator arguments for every job, such as {"account": "lab"}', "object"
    ),
    "poll_interval": _field("Poll interval", "Seconds between scheduler queries. Default: 60", "number"),
    "file_delay": _field("File delay", "Seconds for which NFS may hide a new file. Default: 120", "number"),
    "key_file": _field("Key file", "The path of a private key on the workers and triggerers."),
    "private_key": _field("Private key", "The text of a private key.", format="password"),
    "private_key_passphrase": _field("Key passphrase", "For an encrypted key.", format="password"),
    "host_key": _field("Host key", "Such as: ssh-ed25519 AAAA... Default: look in ~/.ssh/known_hosts"),
    "no_host_key_check": _field(
        "Skip the host key check", "Anyone on the network path can then pose as the cluster.", "boolean"
    ),
    "proxy_jump": _field("Jump host", "Reach the login node through [user@]host[:port]."),
    "transport": _field(
        "Transport",
        "Choose openssh for two-factor and Kerberos sites. Default: paramiko",
        enum=["paramiko", "openssh"],
    ),
    "memory_unit": _field("LSF memory unit", "KB, MB, GB or TB. Default: ask the cluster"),
    "memory_scope": _field("LSF memory scope", "job, slot or process. Default: ask the cluster"),
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-hpc-provider",
        "name": "HPC",
        "description": "Run jobs on SLURM, LSF and Google Batch, and wait for them in the triggerer.",
        "versions": [__version__],
        "cli": ["airflow_hpc_provider.cli.definition.get_commands"],
        "task-decorators": [
            {"name": name, "class-name": f"airflow_hpc_provider.decorators.tasks.{name}"}
            for name in ("hpc", "slurm", "lsf", "life_sciences")
        ],
        "extra-links": ["airflow_hpc_provider.links.HpcLink", "airflow_hpc_provider.links.CloudConsoleLink"],
        "connection-types": [
            {
                "connection-type": "hpc",
                "hook-name": "HPC cluster",
                "hook-class-name": "airflow_hpc_provider.hooks.hpc.HpcHook",
                "conn-fields": _CONNECTION_FIELDS,
                "ui-field-behaviour": {
                    "hidden-fields": ["schema"],
                    "relabeling": {"host": "Login node", "login": "User name", "port": "SSH port"},
                    "placeholders": {"host": "Leave empty if Airflow runs on the login node", "port": "22"},
                },
            }
        ],
    }
