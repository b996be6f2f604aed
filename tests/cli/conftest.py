import json
import secrets
from typing import NamedTuple

import pytest


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out)


@pytest.fixture
def hpc(run_dag, capfd):
    """Run ``airflow hpc ...`` in this process, through Airflow's own parser."""
    from airflow.cli import cli_parser

    def hpc(*words):
        capfd.readouterr()
        status = 0
        try:
            args = cli_parser.get_parser().parse_args(["hpc", *map(str, words)])
            args.func(args)
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        return Printed(1, out, err + status) if isinstance(status, str) else Printed(status, out, err)

    return hpc


@pytest.fixture
def own_connection(add_connection):
    """A connection to a site with an empty work folder. Returns its id and that folder."""

    def add(site, **extras):
        work_dir = f"{site.data_dir}/{secrets.token_hex(4)}"
        return add_connection("own", site.connection_with(**{"work_dir": work_dir, **extras})), work_dir

    return add
