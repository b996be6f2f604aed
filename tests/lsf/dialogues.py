"""Holding a scheduler's dialogue with canned replies."""

import re

from airflow_hpc_provider.cluster.schedulers.base import Reply


def converse(dialogue, *replies):
    """The result, and the bash that was asked for. Every reply must be used, and no more be needed."""
    asked, waiting = [], list(replies)
    try:
        asked.append(next(dialogue))
        while True:
            assert waiting, f"no reply for {asked[-1]}"
            asked.append(dialogue.send(waiting.pop(0)))
    except StopIteration as stop:
        assert not waiting
        return stop.value, asked


def programs(asked):
    return [re.search(r"\b(bjobs|bhist|bkill|lsid)\b", script)[1] for script in asked]


NO_COLUMNS = Reply("", "bjobs: invalid option -- 'n'\nUsage: bjobs [-h] [-V] [-w |-l |-UF] [-a]\n", 255)
NO_HISTORY = Reply("No matching job found\n")
