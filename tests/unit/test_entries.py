import pytest

from airflow_hpc_provider.exceptions import InvalidArgument, StagingFailed
from airflow_hpc_provider.staging.entries import parse_entries
from airflow_hpc_provider.staging.placeholders import Placeholders, Verbatim
from airflow_hpc_provider.staging.transfers import Transfer, check_targets

T = "$Pipeline_p_Stage_s_Task_t"
FOLDERS = {
    "Pipeline_p_Stage_s_Task_t": "/w/t",
    "Pipeline_p_Stage_s_Task_t2": "/w/other",
    "Task_my_t.1": "/w/[my]",
}
placeholders = Placeholders("/sh", FOLDERS.__getitem__, 7, "it*m")


def resolve(entry, name="link_input_data"):
    [parsed] = parse_entries(name, [[entry], None])
    return parsed.resolve(placeholders)


@pytest.mark.parametrize(
    ("entry", "source", "target"),
    [
        ("/d/a.txt", "/d/a.txt", "a.txt"),
        ("a>b", "a", "b"),
        ("$SHARED/a", "/sh/a", "a"),
        ("a > $SHARED/b", "a", "/sh/b"),
        (f"{T}/o > $SHARED/o", "/w/t/o", "/sh/o"),
        (f"{T}/o > {T}2/o", "/w/t/o", "/w/other/o"),
        ("$Task_my_t.1/o", "/w/[my]/o", "o"),
        ("/d/dir/", "/d/dir", "dir"),
        ("/d/a > in/", "/d/a", "in/a"),
        ("/d/a$b", "/d/a$b", "a$b"),
        ("/d/$HPC_ITEM_1.fq > ${HPC_INDEX}x", "/d/it*m_1.fq", "7x"),
        ({"source": "/d/a > b", "target": "c"}, "/d/a > b", "c"),
        (Verbatim("/d/$SHARED > [x]*?"), "/d/$SHARED > [x]*?", "$SHARED > [x]*?"),
    ],
)
def test_an_entry_resolves(entry, source, target):
    directive = resolve(entry)

    assert (directive.source, directive.target_for(directive.source), directive.is_glob) == (
        source,
        target,
        False,
    )


def test_what_a_placeholder_puts_into_a_glob_is_no_pattern():
    assert resolve("$Task_my_t.1/$HPC_ITEM.*").source == "/w/[[]my]/it[*]m.*"


def test_only_an_output_can_be_optional():
    assert resolve("a?", "copy_output_data")[1:] == ("a", "", False, True, True)
    assert resolve("a?").is_glob


@pytest.mark.parametrize(
    "entry", ["a > b > c", "a >> b", "a >", "> b", "$HOME/a", "$X_p_Y_s_Z_t/o", {"bam": "a"}]
)
def test_a_malformed_entry_is_refused(entry):
    with pytest.raises(InvalidArgument):
        resolve(entry)


def test_arguments_resolve_placeholders_anywhere_and_nothing_else():
    words = [f"--in={T}/x", "$HOME/x", "$SHARED_DIR", "5"]

    assert [placeholders.expand(word) for word in words] == ["--in=/w/t/x", *words[1:]]


@pytest.mark.parametrize(("second", "words"), [("f", "x/f and y/f"), ("f/inside", "inside the link f")])
def test_clashing_targets_are_refused(second, words):
    with pytest.raises(StagingFailed, match=words):
        check_targets([Transfer("x/f", "f", "link"), Transfer("y/f", second, "copy")], "inputs")


def test_a_list_of_sources_is_numbered_so_that_a_glob_keeps_its_order():
    sources = [[Verbatim(f"/{index}/out.bam")] if index != 5 else None for index in range(11)]

    entries = parse_entries("link_input_data", [{"source": sources, "target": "in/part*.bam"}])

    assert [(entry.source, entry.target) for entry in entries[::9]] == [
        ("/0/out.bam", "in/part00.bam"),
        ("/10/out.bam", "in/part10.bam"),
    ]
    assert parse_entries("link_input_data", [{"source": None, "target": "unmade"}]) == ()
