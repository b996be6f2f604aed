import pytest

from airflow_hpc_provider.exceptions import InvalidArgument
from airflow_hpc_provider.jobs.spec import Rungs, parse_spec


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"script": None}, "exactly one"),
        ({"command": ["a"]}, "script and command"),
        ({"script": None, "command": "echo hi"}, "list of words"),
        ({"script": " \n# only a comment\n"}, "is empty"),
        ({"script": "echo hi".encode("utf-16").decode("latin-1")}, "UTF-16"),
        ({"memory": "1G", "memory_per_cpu": "1G"}, "not both"),
        ({"cpus": 1.5}, "cpus=1.5"),
        ({"cpus": True}, "cpus=True"),
        ({"gpus": "a100"}, "a100:4"),
        ({"job_name": "a\n#SBATCH -N9"}, "one line"),
        ({"env": {"A B": "1"}}, "'A B'"),
        ({"env": {"A": None}}, "A in env is None"),
        ({"options": "--comment='open"}, "cannot be split"),
        ({"array": range(10**9)}, "limit is 100,000"),
        ({"array": "a,b"}, "neither a count nor a list"),
        ({"array_pack": 4}, "needs array="),
        ({"outputs": {"trace": "t"}}, "an XCom key already"),
        ({"scratch": "tmp"}, "absolute folder"),
        ({"partition": "a", "job_queue": "b"}, "give one"),
        ({"memroy": "1G"}, "Did you mean 'memory'"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises(InvalidArgument, match=words):
        parse_spec({"script": "true", **arguments}, {})


@pytest.mark.parametrize("saved", ["\ufeff#!/bin/sh\r\nls\r\n", "#!/bin/sh\rls\r", "\n  #!/bin/sh\n  ls\n  "])
def test_a_script_reads_the_same_however_it_was_saved(saved):
    assert parse_spec({"script": saved}, {}).script == "#!/bin/sh\nls\n"


def test_defaults_fill_in_and_env_is_merged():
    spec = parse_spec(
        {"script": "true", "env": {"A": 1}}, {"env": {"A": "0", "B": "2"}, "modules": "gcc mpi"}
    )

    assert (spec.env, spec.modules) == ({"A": "1", "B": "2"}, ("gcc", "mpi"))


def test_a_ladder_stays_on_its_last_rung():
    ladder = parse_spec({"script": "true", "memory": ["1K", "2K"], "time_limit": "1m"}, {}).resources

    assert [ladder.at(Rungs(step, step)).memory for step in range(3)] == [1024, 2048, 2048]


def test_options_are_split_only_where_that_is_unambiguous():
    spec = parse_spec({"script": "true", "options": ["-p short", "--comment=two words", "-J", "a b"]}, {})

    assert spec.resources.fixed.options == ("-p", "short", "--comment=two words", "-J", "a b")
