"""Ways in which staging could lose, mix up or leak files."""

import os

import pytest

from tests.jobs import Job, dag_on


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/old.csv").write_text("old\n")
    return tmp_path / "project"


@pytest.mark.parametrize("way_back", ["move_output_data", "copy_output_data"])
def test_a_file_moved_in_and_back_survives(local_job, project, way_back):
    done = local_job(
        script="echo more >> old.csv",
        move_input_data=[project / "old.csv"],
        **{way_back: [f"old.csv > {project}/"]},
    )

    assert done.succeeded and (project / "old.csv").read_text() == "old\nmore\n"


def test_a_moved_folder_that_gained_a_file_is_kept(local_job, project):
    done = local_job(script=f"echo late > {project}/late", move_input_data=[project])

    assert sorted(os.listdir(project)) == ["late", "old.csv"]
    assert done.succeeded and "copied but not deleted" in done.log


def test_a_glob_finds_what_the_job_adds_to_a_staged_folder(local_job, project):
    done = local_job(
        script="touch project/new.csv top.csv", upload_input_data=[project], outputs={"all": "**/*.csv"}
    )

    assert [os.path.relpath(path, done.job["workdir"]) for path in done.xcom("all")] == [
        "project/new.csv",
        "top.csv",
    ]


def test_elements_write_into_their_own_view_of_an_uploaded_folder(job, project):
    done = job(
        array=2,
        upload_input_data=[project],
        script="cd project; echo $HPC_INDEX | cat old.csv - > out",
        outputs={"out": "project/out"},
    )

    assert [done.site.read(path) for path in done.xcom("out")] == [b"old\n0\n", b"old\n1\n"]


def test_a_retried_array_shows_all_its_elements_under_their_own_numbers(site, run_dag):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    script = """
        cd "${SLURM_SUBMIT_DIR:-${LS_SUBCWD:-.}}"
        echo ${SLURM_ARRAY_TASK_ID:-$((${LSB_JOBINDEX:-$HPC_INDEX + 1} - 1))} > n
        [[ $HPC_INDEX$TRY_TOKEN != 2try-1 ]]
    """
    with dag_on(site) as dag:
        array = HpcOperator(
            task_id="a",
            array=3,
            array_pack=2,
            script=script,
            env={"TRY_TOKEN": "try-{{ ti.try_number }}"},
            retries=1,
        )
        array >> HpcOperator(task_id="job", command=["bash", "-c", 'cat "$0"/*/n > all', "$Task_a"])

    assert Job(site, run_dag(dag)).text("all") == "0\n1\n2\n"


def test_scratch_keeps_what_the_job_renames_and_gives_it_real_uploads(local_job, project, tmp_path):
    (tmp_path / "up").write_text("up")

    done = local_job(
        script="mkdir kept; mv old.csv kept; echo new > old.csv; gzip up",
        workdir=project,
        scratch=True,
        link_input_data=["old.csv"],
        upload_input_data=[tmp_path / "up"],
    )

    assert (done.text("kept/old.csv"), done.text("old.csv"), done.has("up.gz")) == ("old\n", "new\n", True)


def test_read_only_folders_are_copied_as_they_are(slurm_job, slurm_site):
    for name in "ab":
        slurm_site.write(f"read-only/{name}/{name}.txt", name)
    slurm_site.lab.ssh.run("chmod -R a-w data/read-only")

    done = slurm_job(script="find a b > seen", copy_input_data=[f"{slurm_site.data_dir}/read-only/*"])

    assert done.text("seen").split() == ["a", "a/a.txt", "b", "b/b.txt"]


def test_a_jobs_folder_is_staged_without_its_secrets(local_job, tmp_path):
    done = local_job(
        command=["sh", "-c", "touch result", "it's-secret"],
        env={"PASSWORD": "it's-secret"},
        download_output_data=[f". > {tmp_path}/down"],
        copy_output_data=[f". > {tmp_path}/copy"],
    )

    assert os.listdir(tmp_path / "down") == os.listdir(tmp_path / "copy") == ["result"]
    assert done.trace["script"] == "sh -c 'touch result' '[secure]'"


def test_the_jobs_variables_and_programs_are_not_the_wrappers(slurm_job):
    done = slurm_job(
        script='echo "$scratch $index $inputs $status ${unit-unset} $from_pre" > seen',
        options="--export=ALL,scratch=/scratch/me,index=hg38",
        env={"inputs": "a.fq", "status": "fine"},
        pre_exec="export from_pre=$(type -t match || echo none)",
    )

    assert done.text("seen") == "/scratch/me hg38 a.fq fine unset none\n"


def test_an_array_in_options_runs_every_element_of_a_command(slurm_job):
    done = slurm_job(command=["sh", "-c", "touch ran.$SLURM_ARRAY_TASK_ID"], options="--array=1,3")

    assert done.has("ran.1") and done.has("ran.3") and len(done.xcom("traces")) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"array": 2, "stdout": "/tmp/all.log"}, "overwrite the log"),
        ({"options": "-a 1-2", "copy_output_data": ["*.out > /tmp/results"]}, "while others still write"),
        ({"nodes": 2, "scratch": True}, "several nodes"),
    ],
)
def test_what_would_mix_up_results_is_refused(slurm_job, arguments, words):
    assert words in str(slurm_job(script="true", **arguments).error)


def test_the_cache_sees_a_file_that_the_command_names(local_job, project):
    def status():
        return local_job(command=["cp", project / "old.csv", "out"], outputs={"o": "out"}, cache=True).trace[
            "status"
        ]

    before = [status(), status()]
    (project / "old.csv").write_text("changed\n")

    assert [*before, status()] == ["COMPLETED", "CACHED", "COMPLETED"]


def test_the_cache_sees_the_files_that_a_job_mentions_but_not_those_it_writes(local_job, project):
    for name in ("v1", "v2"):
        (project / name).touch()
        os.utime(project / name, (0, 0))
    (project / "current").symlink_to("v1")

    def log():
        return local_job(
            script=f"echo >> {project}/runs",
            array=[{"reads": f"{project}/old.csv"}],
            link_input_data=[project / "current"],
            cache=True,
        ).log

    log()
    assert "Cache hit" in log()
    (project / "old.csv").write_text("changed")
    assert f"Cache miss: {project}/old.csv, which the job mentions" in log()
    (project / "current").unlink()
    (project / "current").symlink_to("v2")
    assert "Cache miss" in log()


def test_scratch_holds_only_what_is_staged_and_leaves_the_rest_alone(local_job, project, tmp_path):
    (project / "in").mkdir()
    (project / "in/linked").write_text("linked")
    (tmp_path / "up").write_text("up")

    done = local_job(
        script='s=$(find . ! -type d -printf "%y %P\\n" | sort); echo "$s" > s; ln -s "$PWD/s" link',
        workdir=project,
        scratch=True,
        link_input_data=["in/linked > in/"],
        upload_input_data=[f"{tmp_path}/up > in/"],
    )

    assert done.text("link") == "f in/up\nl in/linked\n"
    assert (done.text("in/linked"), done.text("old.csv")) == ("linked", "old\n")


def test_elements_outputs_of_one_name_are_gathered(local_site, run_dag):
    from airflow_hpc_provider.operators.hpc import HpcOperator

    with dag_on(local_site) as dag:
        parts = HpcOperator(task_id="a", array=2, script="echo $HPC_INDEX > out", outputs={"out": "out"})
        numbered = {"source": parts.output["out"], "target": "in/*.txt"}
        HpcOperator(task_id="job", link_input_data=[numbered], script="cat in/*.txt > all")

    assert Job(local_site, run_dag(dag)).text("all") == "0\n1\n"
