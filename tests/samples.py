"""Recorded outputs of real systems. They are kept beside the repository, not in it."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"


def sample_path(name):
    if not SAMPLES.is_dir():
        pytest.skip("no ../shared/samples beside the repository", allow_module_level=True)
    return (SAMPLES / name).resolve(strict=True)
