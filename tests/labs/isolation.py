"""Keep the tests, and whatever they start, away from the developer's Airflow, keys and cloud account."""

import atexit
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.labs.base import free_port

GUARD = Path(__file__).with_name("guard")
_FOREIGN = ("AIRFLOW", "GOOGLE_", "CLOUDSDK_", "GCE_", "SLURM_", "SBATCH_", "SSH_AUTH_SOCK")


def google_guard(folder):
    """Variables for a library that would ask the metadata server without going through discovery."""
    closed_port = f"127.0.0.1:{free_port()}"
    return {
        "CLOUDSDK_CONFIG": f"{folder}/gcloud",
        "NO_GCE_CHECK": "true",
        # Or gcsfs would ask Google about each bucket, even with an emulator set.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], closed_port),
    }


def isolate():
    """Call it before Airflow is imported, which reads its configuration once."""
    assert "airflow" not in sys.modules and "google.auth" not in sys.modules, "imported too early"
    home = tempfile.mkdtemp(prefix="hpc-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
        del os.environ[name]
    # uv installs no bytecode, and compiling Airflow in every process takes most of its start-up.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False

    inherited = [part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    os.environ.update(
        HOME=home,
        HYPOTHESIS_STORAGE_DIRECTORY=f"{home}/hypothesis",
        AIRFLOW_HOME=f"{home}/airflow",
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        AIRFLOW__CORE__HOSTNAME_CALLABLE="socket.gethostname",
        AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL="0",
        AIRFLOW__CORE__MIN_SERIALIZED_DAG_FETCH_INTERVAL="0",
        PYTHONPATH=os.pathsep.join(dict.fromkeys([str(GUARD), *inherited])),
        **google_guard(home),
    )
    importlib.import_module("tests.labs.guard.sitecustomize")
