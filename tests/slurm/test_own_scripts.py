"""A script behaves as it does under sbatch by hand: each is run both ways and compared."""

import shlex
import uuid
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import InvalidArgument, SubmitRejected
from tests.labs.base import wait_until
from tests.samples import sample_path

SHOW = "echo SEEN n=$SLURM_NTASKS c=$SLURM_CPUS_PER_TASK mem=$SLURM_MEM_PER_NODE/$SLURM_MEM_PER_CPU"
SCRIPTS = {
    "abbreviated": f"#!/bin/sh\n#SBATCH --cpus-per-t=2 --job 'a #b'\n#SBATCH --out=%x.log\n{SHOW}\n"
    'test -e "a #b.log" && echo "SEEN $SLURM_JOB_NAME"',
    "shebang_flags": '#!/bin/bash -eu\n#SBATCH -o o\necho SEEN $- $# "$2"',
    "python": "#!/usr/bin/env python3\n#SBATCH --mem=80\nimport os, sys\n"
    "print('SEEN', sys.argv[1:], os.environ['SLURM_MEM_PER_NODE'])",
    "no_errexit": "#!/bin/bash\nfalse | true\nfalse\necho SEEN went on ${#1} ${2#two}",
    "chdir": "#!/bin/bash\n#SBATCH -D sub\n#SBATCH -o here.out -e here.err\n"
    '[[ $PWD == "$SLURM_SUBMIT_DIR/sub" ]] && echo SEEN in sub; ls here.* | sed "s/^/SEEN /" >&2',
    "export_none": "#!/bin/bash\n#SBATCH --export=NONE\n"
    "echo SEEN $SLURM_EXPORT_ENV ${SSH_CONNECTION:+leaked}",
    "heterogeneous": "#!/bin/bash\n#SBATCH -n1 -c1 --mem=50 -o het.log\n"
    "#SBATCH hetjob\n#SBATCH -n2 --mem=60\n"
    "echo SEEN $SLURM_HET_SIZE $SLURM_NTASKS_HET_GROUP_1 $SLURM_MEM_PER_NODE_HET_GROUP_1",
}


def seen_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "script")
    texts = (path.read_text() for path in files if path.parent.name in {"logs", "sub", Path(folder).name})
    return sorted(line for text in texts for line in text.splitlines() if line.startswith("SEEN "))


def empty_folder(site):
    folder = f"{site.data_dir}/{uuid.uuid4().hex}"
    site.lab.ssh.run(f"mkdir -p {folder}/sub")
    return folder


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_behaves_as_by_hand(slurm_job, slurm_site, name):
    script, arguments = slurm_site.write(f"{name}.sbatch", SCRIPTS[name] + "\n"), ["one", "two words"]
    by_hand = empty_folder(slurm_site)
    job_id = slurm_site.lab.ssh.run(
        f"cd {by_hand} && sbatch --parsable {script} {shlex.join(arguments)}"
    ).strip()

    done = slurm_job(remote_script=script, arguments=arguments)

    wait_until(lambda: job_id not in {one.partition("+")[0] for one in slurm_site.live_jobs()})
    assert done.succeeded
    assert seen_in(done.job["workdir"].removesuffix("/sub")) == seen_in(by_hand) != []
    assert all(done.log.count(f"] {line}") == 1 for line in seen_in(by_hand))


@pytest.mark.parametrize("name", ["array_sparse", "mpi_hybrid", "usr1_checkpoint", "windows_crlf"])
def test_a_sample_script_gives_what_sbatch_made_of_it(slurm_job, name):
    expected = sample_path(f"sbatch/{name}.expected").read_text().splitlines()

    done = slurm_job(script_file=str(sample_path(f"sbatch/{name}.sbatch")))

    assert done.succeeded
    assert seen_in(done.job["workdir"]) == expected
    assert all(f"] {line}" in done.log for line in expected)


def test_arguments_beat_options_then_directives_then_defaults(slurm_job, slurm_site, add_connection):
    defaults = {"cpus": 5, "memory": "90M", "time_limit": "9m", "job_name": "default name", "ranks": 4}
    conn_id = add_connection("with_defaults", slurm_site.connection_with(defaults=defaults))
    script = f"""
        #!/bin/bash
#SBATCH -c 4 --mem=70 -n 3 --comment "my own"
#SBATCH -t 7 -o logs/%j.out
{SHOW} $SLURM_JOB_NAME $(squeue -hj $SLURM_JOB_ID -o '%l %k') > seen
"""

    done = slurm_job(
        hpc_conn_id=conn_id, script=script, options=["-c 3", "-n", "2"], cpus=2, memory_per_cpu="30M"
    )

    assert done.text("seen").startswith("SEEN n=2 c=2 mem=/30 default name 7:00 my own airflow-hpc:")
    assert done.has(f"logs/{done.job['job_id']}.out")


def test_our_variables_survive_export_none(slurm_job):
    done = slurm_job(
        script="#!/bin/sh\n#SBATCH --export=NONE -c2\necho $HPC_CPUS $A > $HPC_WORKDIR/seen", env={"A": "a"}
    )

    assert done.text("seen") == "2 a\n"


def test_a_retry_of_a_scripts_own_array_runs_only_what_failed_in_the_same_folder(slurm_job):
    script = """#!/bin/bash
#SBATCH --array=2,4,6 -o result.%a
cd "$SLURM_SUBMIT_DIR"
echo "result $SLURM_ARRAY_TASK_ID"
echo $SLURM_ARRAY_TASK_COUNT >> ran.$SLURM_ARRAY_TASK_ID
[[ $SLURM_ARRAY_TASK_ID != 4 || $(wc -l < ran.4) == 2 ]]
"""

    done = slurm_job(script=script, retries=1)

    assert done.succeeded
    assert [done.text(f"ran.{index}") for index in (2, 4, 6)] == ["3\n", "3\n3\n", "3\n"]
    assert [done.text(f"result.{index}") for index in (2, 4)] == ["result 2\n", "result 4\n"]
    assert "element 4 of job" in str(done.run.errors("job")[0])


@pytest.mark.parametrize(
    ("script", "error", "words"),
    [
        ("#!/bin/bash\n#SBATCH -n 1\n\n", InvalidArgument, "is empty"),
        ("#!/bin/bash\n#SBATCH --chdir=/no/such\ntrue", InvalidArgument, "/no/such, which does not exist"),
        ("#!/bin/bash\n#SBATCH --no-such-option\ntrue", SubmitRejected, "--no-such-option"),
        ("#!/bin/bash\n#SBATCH -J two words\ntrue", SubmitRejected, "words"),
    ],
)
def test_a_script_that_cannot_run_is_refused(slurm_job, script, error, words):
    refused = slurm_job(script=script)

    assert isinstance(refused.error, error) and words in str(refused.error)


def test_an_own_arrays_outputs_are_found_once_all_its_elements_have_ended(slurm_job, tmp_path):
    script = """#!/bin/bash
#SBATCH --array=1,5
[[ $SLURM_ARRAY_TASK_ID == 1 ]] || until grep -qs ^end .hpc/journals/0; do sleep 0.1; done
touch o_$HPC_ITEM.txt
"""
    outputs = {"all": "o_*.txt", "last": "o_5.txt", "each": "o_$HPC_ITEM.txt"}

    done = slurm_job(script=script, outputs=outputs, download_output_data=[f"o_*.txt > {tmp_path}"])

    both = [f"{done.job['workdir']}/o_{index}.txt" for index in (1, 5)]
    assert done.xcom() == {"all": both, "last": both[1], "each": both}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["o_1.txt", "o_5.txt"]


def test_a_log_pattern_names_the_element_whatever_packs_and_retries_do(slurm_job, slurm_site):
    logs = empty_folder(slurm_site)
    script = f"""#!/bin/bash
#SBATCH -J el -o {logs}/%x_%2a%%.out -e own.err
echo el $SLURM_ARRAY_TASK_ID
[[ $HPC_INDEX != 2 ]] || ! mkdir {logs}/once
"""

    done = slurm_job(script=script, array=3, array_pack=2, retries=1)

    assert {path.name: path.read_text() for path in Path(logs).glob("*.out")} == {
        f"el_0{index}%.out": f"el {index}\n" for index in range(3)
    }
    assert "File exists" in done.text("2/own.err")


def test_a_relative_chdir_starts_in_workdir_and_pbs_lines_count(slurm_job, slurm_site):
    folder = empty_folder(slurm_site)
    script = (
        "#!/bin/bash\n#SBATCH -D sub\n#PBS -N old -o old.out\necho $SLURM_JOB_NAME $SLURM_SUBMIT_DIR $PWD"
    )

    done = slurm_job(script=script, workdir=folder)

    assert done.text("old.out") == f"old {folder} {folder}/sub\n"
    assert (done.job["name"], done.job["workdir"]) == ("old", f"{folder}/sub")
