"""Every example DAG runs, and its result is right."""

import re
import shutil
import subprocess
from collections import Counter

import pytest

from tests.examples.loading import dags_in
from tests.jobs import Job
from tests.labs.base import REPOSITORY, require

EXAMPLES = REPOSITORY / "dags_examples"


def example(name):
    [dag] = dags_in(EXAMPLES / f"{name}.py")
    return dag


@pytest.fixture
def cluster(slurm_site, add_connection):
    """Call it to add defaults for what only this lab needs."""

    def define(**defaults):
        add_connection("cluster", slurm_site.connection_with(defaults=defaults))

    define()
    return define


def commonest_words():
    words = Counter(re.findall("[a-z]+", (EXAMPLES / "data/cluster_notes.txt").read_text().lower()))
    return "".join(
        f"{n} {word}\n" for word, n in sorted(words.items(), key=lambda pair: (-pair[1], pair[0]))[:5]
    )


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    unused = [
        path.name for path in EXAMPLES.glob("*.py") if not re.search(rf'"(\w+/)?{path.stem}(\.py)?"', tests)
    ]

    assert unused == []


def test_quickstart_runs_unchanged_on_every_backend(site, run_dag):
    run = run_dag(example("quickstart"), run_conf={"connection": site.conn_id})

    assert site.read(run.xcom("top", "top")).decode() == commonest_words()


def test_quickstart_on_slurm_through_a_real_triggerer(airflow_lab, slurm_site):
    shutil.copytree(EXAMPLES / "data", airflow_lab.dags_folder / "data", dirs_exist_ok=True)
    dag_id = airflow_lab.add_dag((EXAMPLES / "quickstart.py").read_text())

    run = airflow_lab.trigger(dag_id, conf={"connection": slurm_site.conn_id})

    assert run.wait() == "success"
    assert slurm_site.read(run.xcom("top", "top")).decode() == commonest_words()
    assert f"[stdout] {commonest_words().splitlines()[0]}" in run.log("top")


@pytest.fixture(scope="module")
def alignments_by_hand(tmp_path_factory):
    require("bowtie2", "samtools")
    script = """
        examples=/usr/share/doc/bowtie2/examples
        bowtie2-build --quiet $examples/reference/lambda_virus.fa.gz genome
        for name in longreads reads_1 reads_2; do
            bowtie2 -x genome -U $examples/reads/$name.fq.gz | samtools sort -o $name.bam
        done
        samtools merge merged.bam *.bam
        samtools view merged.bam
    """
    folder = tmp_path_factory.mktemp("by_hand")
    return subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, check=True).stdout


@pytest.mark.parametrize("site", ["slurm", "lsf"], indirect=True)
@pytest.mark.xdist_group("alignment")
def test_the_alignment_equals_the_same_commands_run_by_hand(site, run_dag, tmp_path, alignments_by_hand):
    run = run_dag(example("alignment"), run_conf={"connection": site.conn_id, "results": str(tmp_path)})

    assert run.state == "success"
    assert subprocess.check_output(["samtools", "view", tmp_path / "merged.bam"]) == alignments_by_hand
    assert (tmp_path / "flagstat.txt").read_text().startswith("26000 + 0 in total")
    traces = [
        run.xcom("index", "trace"),
        *(run.xcom("align", "trace", n) for n in range(3)),
        run.xcom("merge", "trace"),
    ]
    assert traces[2]["name"] == "align (1 / reads_1)"
    for trace in traces:
        assert [
            name for name in ("realtime", "%cpu", "peak_rss", "rchar", "wchar", "hostname") if not trace[name]
        ] == []


def test_an_existing_mpi_script_runs_on_two_nodes(cluster, slurm_site, run_dag):
    require("mpicc", "mpirun")
    # The lab's two nodes are one machine with two cores.
    settings = {"btl": "self,tcp", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo", "pml": "ob1"}
    settings |= {"hwloc_base_binding_policy": "none", "mpi_yield_when_idle": "1"}
    cluster(
        env={f"OMPI_MCA_{name}": value for name, value in settings.items()}, pre_exec="export TMPDIR=$PWD"
    )

    done = Job(slurm_site, run_dag(example("existing_script")), "ring")

    assert done.succeeded
    assert "4 ranks on 2 nodes made 106" in done.text(f"ring-{done.job['job_id']}.log")
    assert (done.job["name"], done.trace["cpus"], done.trace["peak_rss"]) == ("ring", 4, None)


def test_python_functions(cluster, run_dag):
    assert run_dag(example("python_function")).xcom("total") == 9592


def test_environments(cluster, run_dag, module_path, apptainer):
    folder, image = apptainer
    cluster(env={"MODULEPATH": module_path}, pre_exec=f"PATH={folder}:$PATH; export APPTAINER_NO_PRIVS=1")

    run = run_dag(example("environments"), run_conf={"module": "tool", "image": image})

    assert run.state == "success" and "[stdout] tool/1.2" in run.log


def test_retries_and_cache(cluster, slurm_site, run_dag):
    first, second = (Job(slurm_site, run_dag(example("retries_and_cache")), "sort") for _ in range(2))

    assert [error.state for error in first.run.errors("sort")] == ["out_of_memory"]
    assert (first.trace["attempt"], first.trace["memory"]) == (2, 500 << 20)
    assert (second.trace["status"], second.run.errors("sort")) == ("CACHED", [])
    assert slurm_site.read(second.xcom("last")) == b"999999\n"


def test_wait_for_job(cluster, slurm_site, run_dag):
    job_id = slurm_site.lab.ssh.run("sbatch --parsable --wrap 'sleep 1'").strip()

    run = run_dag(example("wait_for_job"), run_conf={"job_id": job_id})

    assert run.state == "success"
    assert re.search(rf"\[stdout\] {job_id} ", run.log)
