"""Any text survives the trip through a real shell, and back through the journal."""

import os
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_hpc_provider import wrapper
from airflow_hpc_provider.jobs.journal import parse_journal
from airflow_hpc_provider.jobs.shell import assignments, join

PIECES = [*" \t\n\r'\"\\$`*?[]{}()<>|&;#%!~=-:,ab1é日\x01\x7f\udcff", "$(id)", "\\n", "${x}"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def bash(script, locale):
    done = subprocess.run(
        ["bash"], input=os.fsencode(script), capture_output=True, env={"LC_ALL": locale}, check=True
    )
    return os.fsdecode(done.stdout)


locales = st.sampled_from(["C", "C.UTF-8"])


@seeded
@given(st.lists(texts, min_size=1), locales)
def test_quoted_words_stay_words_even_when_quoted_twice(words, locale):
    line = assignments({"outer": [assignments({"inner": words})]})

    assert "\n" not in line
    assert bash(f'{line}; eval "$outer"; printf "%s\\0" "${{inner[@]}}"', locale).split("\0")[:-1] == words


@seeded
@given(texts, texts, locales)
def test_the_journal_gives_back_what_was_recorded(problem, path, locale):
    fields = join(["element", "index=0", f"problem={problem}", f"file=3:{path}"])

    journal = parse_journal(
        bash(f"{wrapper.source('journal.sh')}\njournal=/dev/stdout\nrecord {fields}", locale)
    )

    assert (journal.results[0].fields["problem"], journal.results[0].files) == (problem, [(3, path)])


def test_a_line_that_is_still_being_written_is_not_read():
    text = "start\telements=1\nelement\tindex=0\texit=0\nend\tconfirmed=1\tsignal=TERM\n"

    assert [parse_journal(text[:cut]).end for cut in range(len(text))] == [None] * len(text)
    assert parse_journal(text).end["signal"] == "TERM"
