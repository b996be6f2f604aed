"""Fixtures for the software that jobs load."""

import shutil

import pytest

from tests.labs.base import Lab, require, run_command


@pytest.fixture(scope="session")
def module_path(slurm_site):
    require("modulecmd")
    return slurm_site.write("modules/tool/1.2", "#%Module\nsetenv TOOL_VERSION 1.2\n").removesuffix(
        "/tool/1.2"
    )


@pytest.fixture(scope="session")
def apptainer():
    """conda-forge's Apptainer, and an image that holds only BusyBox and a mark."""
    require("micromamba", "busybox")
    with Lab() as lab:
        prefix, image = lab.folder / "apptainer", lab.folder / "image"
        run_command(
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            prefix,
            "--channel",
            "conda-forge",
            "apptainer",
        )
        for folder in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
            (image / folder).mkdir(parents=True)
        shutil.copy(shutil.which("busybox"), image / "bin")
        for name in ("sh", "cat"):
            (image / "bin" / name).symlink_to("busybox")
        (image / "mark").write_text("in the image\n")
        yield f"{prefix}/bin", str(image)
