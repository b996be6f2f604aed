"""Files on their way to a job, between jobs, and back."""

import pytest

from airflow_hpc_provider.exceptions import JobFailed
from tests.jobs import Job, dag_on

AWKWARD_NAMES = [
    "two words",
    "it's $(touch pwned)",
    "50%j",
    "-n",
    "ünï 日本",
    "a > b",
    "x[1]*",
    "back\\slash",
]


def test_inputs_arrive_and_outputs_leave(job, site, tmp_path):
    (tmp_path / "up/folder/deep").mkdir(parents=True)
    (tmp_path / "up/folder/deep/f").write_text("in a folder\n")
    (tmp_path / "up/one.txt").write_text("uploaded\n")
    for name in ("ref.fa", "ref.fa.fai", "copied", "moved"):
        site.write(f"lists/{name}", f"{name}\n")
    data = f"{site.data_dir}/lists"

    done = job(
        script="cat in/one.txt folder/deep/f ref.fa ref.fa.fai copied m > all.txt; echo changed >> copied\n"
        "mkdir -p d/e; echo deep > d/e/f; echo a > a.txt; echo big > big",
        upload_input_data=[f"{tmp_path}/up/one.txt > in/", f"{tmp_path}/up/folder/"],
        link_input_data=[f"{data}/ref.fa*"],
        copy_input_data=[f"{data}/copied"],
        move_input_data=[f"{data}/moved > m"],
        download_output_data=[f"*.txt > {tmp_path}/down", f"d > {tmp_path}/down/tree", "absent?"],
        link_output_data=[f"a.txt > {data}/out/linked"],
        copy_output_data=[f"d > {data}/out/"],
        move_output_data=[f"big > {data}/out/big"],
        outputs={"texts": "*.txt", "big": "big", "maybe": "absent?", "no_inputs": "ref*?"},
    )

    assert done.succeeded
    workdir = done.job["workdir"]
    assert (
        tmp_path / "down/all.txt"
    ).read_text() == "uploaded\nin a folder\nref.fa\nref.fa.fai\ncopied\nmoved\n"
    assert sorted(path.name for path in (tmp_path / "down").iterdir()) == ["a.txt", "all.txt", "tree"]
    assert (tmp_path / "down/tree/e/f").read_text() == "deep\n"
    assert [site.read(f"{data}/{name}") for name in ("copied", "out/linked", "out/d/e/f", "out/big")] == [
        *(b"copied\n", b"a\n", b"deep\n", b"big\n")
    ]
    assert not site.exists(f"{data}/moved") and not done.has("big")
    assert done.xcom() == {
        "texts": [f"{workdir}/a.txt", f"{workdir}/all.txt"],
        "big": f"{data}/out/big",
        "maybe": None,
        "no_inputs": [],
    }
    staging = done.xcom("staging")
    assert [tuple(entry.values()) for entry in staging["inputs"]] == [
        (f"{tmp_path}/up/one.txt", f"{workdir}/in/one.txt", "upload"),
        (f"{tmp_path}/up/folder", f"{workdir}/folder", "upload"),
        (f"{data}/ref.fa", f"{workdir}/ref.fa", "link"),
        (f"{data}/ref.fa.fai", f"{workdir}/ref.fa.fai", "link"),
        (f"{data}/copied", f"{workdir}/copied", "copy"),
        (f"{data}/moved", f"{workdir}/m", "move"),
    ]
    assert {"source": f"{workdir}/d", "target": f"{tmp_path}/down/tree", "action": "download"} in staging[
        "outputs"
    ]
    assert len(staging["outputs"]) == 6


def test_files_pass_between_tasks(site, run_dag, tmp_path):
    from airflow.sdk import TaskGroup

    from airflow_hpc_provider.operators.hpc import HpcOperator

    for name in AWKWARD_NAMES:
        (tmp_path / name).write_text(name)
    with dag_on(site) as dag:
        with TaskGroup("prep_1"):
            first = HpcOperator(
                task_id="my_task.v2",
                script="mkdir out; cp in/* out/; echo first > plain",
                upload_input_data=[{"source": tmp_path / name, "target": "in/"} for name in AWKWARD_NAMES],
                copy_output_data=["plain > $SHARED/shared.txt"],
                outputs={"odd": "out/*", "maybe": "absent?"},
            )
        mapped = HpcOperator.partial(
            task_id="mapped", script="echo $1 > $1.part", outputs={"part": "*.part"}
        ).expand(arguments=["a", "b"])
        HpcOperator(
            task_id="job",
            command=[
                "bash",
                "-c",
                'cat "${1#--in=}" s long *.part > all',
                "-",
                "--in=$Task_prep_1.my_task.v2/plain",
            ],
            link_input_data=[
                first.output["odd"],
                first.output["maybe"],
                mapped.output["part"],
                "$SHARED/shared.txt > s",
                f"$Pipeline_{dag.dag_id}_Stage_prep_1_Task_my_task.v2/plain > long",
            ],
            download_output_data=[
                f"all > {tmp_path}/down/",
                *(
                    {"source": name, "target": f"{tmp_path}/down/"}
                    for name in AWKWARD_NAMES
                    if "*" not in name
                ),
            ],
        )

    done = Job(site, run_dag(dag))

    assert done.succeeded, done.run
    assert (tmp_path / "down/all").read_text() == "first\nfirst\nfirst\na\nb\n"
    for name in AWKWARD_NAMES:
        assert "*" in name or (tmp_path / "down" / name).read_text() == name
    assert len(done.xcom("staging")["inputs"]) == len(AWKWARD_NAMES) + 4
    assert not done.has("pwned")


def test_a_missing_source_is_refused_before_submission(job, site):
    failed = job(script="true", link_input_data=[f"{site.data_dir}/no such file"])

    assert failed.error.state == "staging_failed"
    assert f"{site.data_dir}/no such file in link_input_data does not exist" in str(failed.error)
    assert "Submitted" not in failed.log


def test_a_missing_output_fails_the_task(job):
    failed = job(script="touch other", outputs={"bam": "out.bam"})

    assert isinstance(failed.error, JobFailed)
    assert (failed.job["state"], failed.trace["status"]) == ("staging_failed", "FAILED")
    assert "out.bam was not found" in str(failed.error)
    assert failed.xcom("bam") is None


@pytest.mark.parametrize("stage_on_error", [False, True])
def test_a_failed_job_keeps_the_sources_of_its_moves(job, site, tmp_path, stage_on_error):
    source = site.write(f"precious-{stage_on_error}", "original\n")

    failed = job(
        script="echo spoiled > in; echo partial > out; exit 2",
        move_input_data=[f"{source} > in"],
        download_output_data=[f"out > {tmp_path}/", f"never > {tmp_path}/"],
        stage_on_error=stage_on_error,
    )

    assert failed.job["exit_code"] == 2
    assert site.read(source) == b"original\n"
    assert [path.name for path in tmp_path.iterdir()] == ["out"] * stage_on_error


def test_scratch_runs_elsewhere_and_brings_results_back(job, site, tmp_path):
    (tmp_path / "up").write_text("up\n")
    linked = site.write("scratch-input", "linked\n")

    done = job(
        script="pwd > where; mkdir d; cat up scratch-input > d/both",
        scratch=True,
        upload_input_data=[tmp_path / "up"],
        link_input_data=[linked],
        outputs={"both": "d/both", "all": "*"},
    )

    assert site.read(done.xcom("both")) == b"up\nlinked\n"
    assert [path.rpartition("/")[2] for path in done.xcom("all")] == ["d", "where"]
    assert done.text("where").strip() == done.trace["scratch"] != done.job["workdir"]
