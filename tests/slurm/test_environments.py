"""Environment modules and containers."""

from pathlib import Path

ODD_VALUE = "a $(b) `c` $HOME \"d\" 'e',f=g\nh"


def test_a_module_is_loaded_even_where_the_job_inherits_no_environment(slurm_job, module_path):
    done = slurm_job(
        script="echo $TOOL_VERSION > seen",
        modules=["tool/1.2"],
        env={"MODULEPATH": module_path},
        options="--export=NIL",
    )

    assert done.text("seen") == "1.2\n"


def test_a_module_that_fails_to_load_is_named(slurm_job, module_path):
    failed = slurm_job(script="touch ran", modules="tool absent/9", env={"MODULEPATH": module_path})

    assert "loading module absent/9 failed" in str(failed.error)
    assert not failed.has("ran")


def test_apptainer_runs_the_job_with_its_staged_files(slurm_job, slurm_site, apptainer):
    folder, image = apptainer
    real = slurm_site.write("elsewhere, really/reference", "linked\n")
    link = Path(slurm_site.data_dir, "link-to-reference")
    link.symlink_to(real)

    done = slurm_job(
        script="#!/bin/sh -e\ncat /mark reference > seen\n"
        'echo "$SAMPLE $HPC_CPUS" >> seen; echo s > "$HPC_SHARED/s"',
        container=image,
        container_options="--no-privs --contain --cleanenv",
        pre_exec=f"PATH={folder}:$PATH",
        env={"SAMPLE": ODD_VALUE},
        link_input_data=[f"{link} > reference"],
    )

    assert done.succeeded
    assert done.text("seen") == f"in the image\nlinked\n{ODD_VALUE} 1\n"
    assert done.trace["container"] == image


def test_docker_gets_names_of_variables_but_no_values(slurm_job, slurm_site):
    """No Docker engine runs here, so a stand-in records how it is called."""
    with slurm_site.lab.shim("docker", 'printf "%s\\n" "$@" > called; echo "$API_TOKEN" > inherited'):
        done = slurm_job(
            command=["tool", "a b"], container="docker://img:1", gpus=1, env={"API_TOKEN": "s3cret-value"}
        )

    words = done.text("called").splitlines()
    workdir = done.job["workdir"]
    assert words[:2] == ["run", "--rm"] and words[-3:] == ["img:1", "tool", "a b"]
    assert {"API_TOKEN", "--gpus", f'type=bind,"source={workdir}","destination={workdir}"'} <= set(words)
    assert "s3cret-value" not in done.text("called") and done.text("inherited") == "s3cret-value\n"


def test_a_node_without_a_runtime_says_so(slurm_job):
    failed = slurm_job(command=["true"], container="/images/tool.sif")

    assert "starting the container failed" in str(failed.error)
    assert "None of apptainer singularity is on this node's PATH" in str(failed.error)
