import pytest

from airflow_hpc_provider.cluster.schedulers.slurm.plan import parse_slurm_time, plan_job
from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Request, Resources


def plan(directives="", **resources):
    return plan_job(
        Request(JobFolder("/w/50%/1-0123456789ab"), "t", f"{directives}\ntrue", Resources(**resources)), {}
    )


def test_gpus_replace_only_the_gpus_of_a_gres():
    assert "--gres=gpu:2,nvme:100 " in plan("#SBATCH --gres=gpu:v100:1,nvme:100", gpus=2).submission


def test_the_winner_removes_its_rival_and_leaves_the_rest_of_the_line():
    planned = plan("#SBATCH --mem-per-c=1G -c4\n#SBATCH -t 5 # minutes", memory=1 << 30)

    assert planned.directives == '#SBATCH "-c4"\n#SBATCH -t 5 # minutes\n'
    assert (planned.resources.cpus, planned.resources.memory_per_cpu, planned.resources.time_limit) == (
        4,
        None,
        300,
    )


def test_a_percent_sign_in_our_log_path_is_no_pattern():
    assert "--output=/w/50%%/" in plan().submission


@pytest.mark.parametrize("options", [("--wrap", "x"), ("-p", "a", "stray"), ("--test-only",)])
def test_options_that_would_run_something_else_are_refused(options):
    with pytest.raises(InvalidArgument):
        plan(options=options)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 5400), ("1:30", 90), ("36:00:00", 129600), ("2-3:04", 183840), ("0", None)]
)
def test_a_directives_time_follows_slurms_rules(text, seconds):
    assert parse_slurm_time(text) == seconds


def test_gpu_options_go_together_unless_an_argument_replaces_them():
    options = ("--gpus-per-node=4", "--gpus-per-task=1")

    assert " ".join(options) in plan(options=options).submission
    none = plan("#SBATCH --gres=gpu:2", options=options, gpus=0)
    assert "--gpus" not in none.submission and none.directives == ""


def test_an_array_in_a_pbs_line_is_the_scripts_own():
    assert plan("#PBS -t 1-3").own_indices == (1, 2, 3)
    assert plan("#SBATCH --ignore-pbs\n#PBS -t 1-3").own_indices == ()
