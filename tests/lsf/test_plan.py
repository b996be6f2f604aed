import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider.cluster.schedulers.base import Reply
from airflow_hpc_provider.cluster.schedulers.lsf import Lsf
from airflow_hpc_provider.cluster.schedulers.lsf.options import read_directives
from airflow_hpc_provider.cluster.schedulers.lsf.requirements import merge
from airflow_hpc_provider.exceptions import InvalidArgument, Unreachable
from airflow_hpc_provider.jobs.layout import JobFolder
from airflow_hpc_provider.jobs.request import Request, Resources
from tests.lsf.dialogues import converse

FOLDER = JobFolder("/work/dag/run/task/1-0123456789ab")
NAME = "task-0123456789ab"
GB = 1024**3
NEW = "IBM Spectrum LSF Standard 10.1.0.14, Apr 20 2023\n"
OLD = "IBM Platform LSF Standard 9.1.1.1, Jul 17 2013\n"
VOLCLAVA = "volclava project 2.2, Jan  2 2027\n"
CONF = "LSF_SERVERDIR=/lsf\n"
IN_MB, IN_GB = "LSF_UNIT_FOR_LIMITS=MB\n", 'LSF_UNIT_FOR_LIMITS="g" # since May\n'
JOB_LIMIT = "LSB_JOB_MEMLIMIT=y\n"
PARAMETERS = "    MAX_JOB_ARRAY_SIZE = 500\n"
PER_TASK = PARAMETERS + "    RESOURCE_RESERVE_PER_TASK = Y\n"
USUAL = NEW + IN_MB + JOB_LIMIT + PARAMETERS


def plan(script="true", site=USUAL, extras=None, request=None, **resources):
    lsf = Lsf(extras or {})
    asked = Request(FOLDER, NAME, script, Resources(**resources), **(request or {}))
    return lsf.plan(asked, converse(lsf.inspect_site(), Reply(site))[0] if lsf.needs_site(asked) else {})


def words(planned, units=1):
    """What bsub is given, once bash has read the submission."""
    script = planned.submission.replace("exec bsub", r"printf '%s\0'", 1)
    printed = subprocess.run(
        ["bash", "-c", script, "bash", str(units)], capture_output=True, check=True
    ).stdout
    return printed.decode().split("\0")[:-1]


def options(*args, **kwargs):
    listed = words(plan(*args, **kwargs))
    assert len(set(listed[::2])) == len(listed) / 2
    found = dict(zip(listed[::2], listed[1::2], strict=True))
    assert found.pop("-o") == FOLDER.scheduler_log
    assert found.pop("-Jd").endswith(FOLDER.token)
    return {flag: value for flag, value in found.items() if (flag, value) != ("-J", NAME)}


def test_every_argument():
    asked = {"cpus": 8, "memory": 16 * GB, "disk": GB, "gpus": 2, "gpu_type": "TeslaV100", "time_limit": 5401}
    assert options(**asked, job_queue="long", account="p1", node="n7") == {
        "-n": "8",
        "-M": "16384MB",
        "-R": "rusage[mem=16384MB:tmp=1024] span[hosts=1]",
        "-gpu": "num=2:j_exclusive=yes:gmodel=TeslaV100",
        "-W": "91",
        "-q": "long",
        "-P": "p1",
        "-m": "n7",
    }
    assert options() == {}


@pytest.mark.parametrize(
    ("site", "extras", "limit", "reservation"),
    [
        (NEW + IN_GB + PARAMETERS, {}, "8192MB", "8192MB"),
        (NEW + PARAMETERS, {}, "8192MB", "8192MB"),
        (NEW + PER_TASK, {}, "8192MB", "2048MB"),
        (OLD + CONF + PARAMETERS, {}, "8388608", "8192"),
        (OLD + "LSF_UNIT_FOR_LIMITS=KB\n" + PARAMETERS, {}, "8388608", "8388608"),
        (OLD + IN_MB + PARAMETERS, {}, "8192", "8192"),
        (OLD + IN_GB + PARAMETERS, {}, "8", "8"),
        (OLD + IN_GB + "\tLSF_UNIT_FOR_LIMITS = MB\n" + PARAMETERS, {}, "8192", "8192"),
        (VOLCLAVA + CONF + PARAMETERS, {}, "8192", "8192"),
        (VOLCLAVA + IN_GB + PER_TASK, {}, "8", "2"),
        (NEW + PER_TASK, {"memory_unit": "gb", "memory_scope": "job"}, "8", "8"),
        ("", {"memory_unit": "KB", "memory_scope": "slot"}, "2097152", "2048"),
        (USUAL, {"memory_scope": "process"}, "2048MB", "8192MB"),
    ],
)
def test_memory_fits_the_site(site, extras, limit, reservation):
    for memory in ({"memory": 8 * GB}, {"memory_per_cpu": 2 * GB}):
        found = options(site=site, extras=extras, cpus=4, **memory)
        assert (found["-M"], found["-R"]) == (limit, f"rusage[mem={reservation}] span[hosts=1]")


def test_memory_is_per_node_and_rounded_up():
    found = options(ranks=4, nodes=2, cpus=2, memory=GB)
    assert found == {"-n": "8", "-M": "2048MB", "-R": "rusage[mem=1024MB] span[ptile=4]"}
    assert options(site=OLD + IN_GB + PARAMETERS, memory=GB + 1)["-M"] == "2"


@pytest.mark.parametrize(
    ("site", "resources", "slots", "span"),
    [
        (USUAL, {"ranks": 6}, "6", None),
        (USUAL, {"nodes": 3}, "3", "span[ptile=1]"),
        (USUAL, {"ranks": 5, "nodes": 2}, "5", "span[ptile=3]"),
        (USUAL, {"ranks": 3, "cpus": 2}, "6", "span[block=2]"),
        (OLD + PARAMETERS, {"ranks": 3, "cpus": 2}, "6", "span[ptile=2]"),
        (VOLCLAVA + PARAMETERS, {"ranks": 3, "cpus": 2}, "6", "span[hosts=1]"),
        (USUAL, {"nodes": 2, "options": ("-n", "16")}, "16", "span[ptile=8]"),
    ],
)
def test_ranks_and_nodes(site, resources, slots, span):
    found = options(site=site, **resources)
    assert (found["-n"], found.get("-R")) == (slots, span)
    assert plan(None, site, **resources).launcher and not plan("true", site, **resources).launcher


def test_precedence():
    script = "#BSUB -q script -W 3 -P script\n#BSUB -R 'select[a] rusage[mem=7:lic=1]'\n#BSUB -u me -rn\ntrue"
    raw = ("-q", "raw", "-W", "9", "-u", "you", "-r", "-g", "/group", "-R", "rusage[mem=9] select[b]")
    defaults = Resources(job_queue="default", account="default", memory=GB, cpus=2, options=raw)
    arguments = {
        "job_queue": "argument",
        "options": ("-qoption", "-W", "2"),
        "request": {"defaults": defaults},
    }
    assert options(script, **arguments) == {
        "-q": "argument",
        "-W": "2",
        "-P": "script",
        "-n": "2",
        "-g": "/group",
        "-R": "select[(a) && (b)] rusage[mem=7:lic=1] span[hosts=1]",
    }
    assert plan(script, **arguments).directives == "#BSUB -u me\n#BSUB -rn\n"


def test_an_argument_removes_what_it_conflicts_with():
    script = '#BSUB -nnodes 4\n#BSUB -M 9\n#BSUB -R "span[ptile=1] rusage[mem=9]"\ntrue'
    assert options(script, cpus=2, memory=GB) == {
        "-n": "2",
        "-M": "1024MB",
        "-R": "rusage[mem=1024MB] span[hosts=1]",
    }
    assert plan(script, cpus=2).directives == ""
    defaults = {"defaults": Resources(memory=9 * GB)}
    assert options(memory_per_cpu=GB, request=defaults)["-M"] == "1024MB"


def test_a_script_as_people_write_it():
    planned = plan(
        "#!/bin/bash\n"
        "#BSUB -J first\n"
        '#BSUB -J"align[1-9:4,20]"%2   # the samples\n'
        "##BSUB -q commented\n"
        "# BSUB -n4 \\\n  -W 1:30\n"
        "#BSUB -R span[hosts=1] -M 2GB\n"
        "#BSUB -oo 'my logs/%J.%I.out' -K\n"
        "#BSUB -cwd sub (a folder)\n"
        "echo '#BSUB -q quoted'\n"
        "#BSUB -w 'done(\"a b\")' -gpu -\n"
    )
    assert (planned.name, planned.own_indices, planned.directory) == ("align", (1, 5, 9, 20), "sub")
    assert planned.notice.endswith("no option: (a folder)")
    assert planned.stdout == planned.stderr == "my logs/%J.%I.out"
    assert planned.directives == "#BSUB -w 'done(\"a b\")'\n"
    assert planned.resources == Resources(cpus=4, memory=2 * GB, time_limit=5400)
    assert words(planned)[-2:] == ["-J", "align[1-9:4,20]%2"]


def test_log_folders():
    planned = plan("#BSUB -outdir /out -o logs/ -e /err/%J\ntrue")
    assert (planned.stdout, planned.stderr) == ("/out/logs/%J.out", "/err/%J")


def test_an_array_counts_from_one():
    planned = plan(request={"is_array": True, "array_limit": 5})
    assert words(planned, 40)[-1] == f"{NAME}[1-40]%5"
    assert (planned.first_index, planned.max_array_size) == (1, 500)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": OLD + PARAMETERS, "memory": GB}, "Set memory_unit"),
        ({"site": CONF + PARAMETERS, "memory": GB}, "Set memory_unit"),
        ({"site": NEW, "memory": GB, "cpus": 2}, "Set memory_scope"),
        ({"extras": {"memory_unit": "bytes"}}, "memory_unit is 'bytes'"),
        ({"extras": {"memory_scope": "node"}}, "memory_scope is 'node'"),
        ({"site": VOLCLAVA, "gpus": 1}, "gpus needs"),
        ({"site": OLD, "gpus": 1}, "gpus needs"),
        ({"site": VOLCLAVA, "options": ("-env", "all")}, "no option -env"),
        ({"ranks": 4, "nodes": 3}, "multiple of nodes"),
        ({"job_name": "a[1-3]"}, "square bracket"),
        ({"options": ("-R", "a", "b")}, "'b' in options belongs to no option"),
        ({"options": ("-x", "b")}, "'b' in options belongs to no option"),
        ({"options": ("-q",)}, "-q in options has no value"),
        ({"options": ("-Is",)}, "batch job"),
        ({"options": ("-R", "2*{a} + 1*{b}"), "memory": GB}, "cannot be merged"),
        ({"script": "#BSUB -J a[0-3]"}, "counts from 1"),
        ({"script": "#BSUB -J a[1-999999999999]"}, "highest array index is 500"),
        ({"script": "#BSUB -J a[1-3]", "request": {"is_array": True}}, "array of its own"),
        ({"script": '#BSUB -J "a b'}, "never closed"),
        ({"script": "#BSUB -cwd /scratch/%J"}, "Pass workdir="),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        plan(**arguments)


@pytest.mark.parametrize(("cwd", "directory"), [("sub", "sub"), ("/elsewhere", None), ("sub/%J", None)])
def test_only_a_relative_cwd_counts_beside_workdir(cwd, directory):
    assert plan(script=f"#BSUB -cwd {cwd}", request={"workdir": "/project"}).directory == directory


def test_an_outage_is_not_remembered_as_a_fact_about_the_site():
    with pytest.raises(Unreachable, match="Connection refused"):
        converse(Lsf({}).inspect_site(), Reply(NEW + IN_MB, "Connection refused by server\n", 255))


@pytest.mark.parametrize(
    ("parts", "merged"),
    [
        (["2*{select[a]} + 1*{select[b]}"], "2*{select[a]} + 1*{select[b]}"),
        (
            ["rusage[mem=1]", "a || b", "select[c] order[ut]"],
            "select[(a || b) && (c)] rusage[mem=1] order[ut]",
        ),
        (["rusage[mem=1]", "rusage[mem=2, x=1:duration=5]"], "rusage[mem=1,x=1:duration=5]"),
        (["rusage[mem=1]", "rusage[mem=2:decay=1]"], "rusage[mem=1]"),
        (["rusage[mem=1]", "rusage[a=1||b=1]"], "rusage[mem=1:a=1||mem=1:b=1]"),
        (["span[hosts=1]", "span[ptile=2] affinity[core(1)]"], "span[hosts=1] affinity[core(1)]"),
    ],
)
def test_requirements_become_one_string(parts, merged):
    assert merge(parts) == merged


TEXT = st.text(st.characters(exclude_characters="[]", exclude_categories=("Cc", "Cs")), min_size=1)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(TEXT | st.sampled_from(["$(echo x)", "`id`", "a'b\"c", "*", "$1"]))
def test_a_name_stays_as_it_is(text):
    assert options(job_name=text, account=text) == {"-J": text, "-P": text}


@settings(derandomize=True, deadline=None)
@given(TEXT.filter(lambda text: '"' not in text))
def test_a_quoted_directive_is_read_and_passed_on_as_written(text):
    line = f'#BSUB -E "{text}"'
    assert read_directives(f"true\n{line} # note\n") == [("-E", text, line)]
