import pytest

from airflow_hpc_provider.cluster.backend import ClusterBackend
from airflow_hpc_provider.cluster.schedulers.local import Local
from airflow_hpc_provider.cluster.transports import open_transport
from airflow_hpc_provider.jobs.spec import parse_spec
from airflow_hpc_provider.lifecycle.mentions import mentioned_paths, states_of


@pytest.fixture(scope="module")
def backend():
    with ClusterBackend(Local, open_transport(None, None, None, None, {}), {}, "") as backend:
        yield backend


def states(backend, **arguments):
    spec = parse_spec({"script": "true", **arguments}, {})
    return states_of(backend, mentioned_paths(backend, spec, spec.words))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deep/b", "D=@; E=$D/deep\ncat ${E}/b"),
        ("s_1.fq", "cat @/s_$HPC_ITEM.fq"),
        ("s_1.fq", "cat @/s_{1,2}.fq"),
        ("deep/b", 'cat "$DATA"/deep/b'),
        ("rel", "cd @; cat rel"),
        ("sp ace", r"cat @/sp\ ace"),
        ("sp ace", 'cat "@/sp ace"'),
        ("a", "cc -I@/a"),
        ("a", "curl file://@/a"),
        ("b", "bowtie2 --reads=@/a,@/b"),
        ("index.fa.fai", "bowtie2 -x @/index"),
        ("stdin", "#SBATCH -i @/stdin\ncat"),
    ],
)
def test_a_change_to_a_mentioned_file_is_seen(backend, tmp_path, name, text):
    (tmp_path / "deep").mkdir()
    (tmp_path / name).write_text("old")
    script, env = text.replace("@", str(tmp_path)), {"DATA": str(tmp_path)} if "DATA" in text else {}
    before = states(backend, script=script, env=env)
    assert states(backend, script=script, env=env) == before

    (tmp_path / name).write_text("changed")

    assert states(backend, script=script, env=env) != before


def test_what_is_no_input_or_is_secret_is_not_looked_at(backend):
    script = (
        'sed s/a/b/ /proc/cpuinfo "$X"/* /data/$USER/f >/dev/null; curl https://example.org/a; mktemp -p /tmp'
    )

    assert states(backend, script=script, env={"API_TOKEN": "/looks/like/a/path"}) == {}
