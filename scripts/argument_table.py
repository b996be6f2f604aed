"""Rewrite the table in docs/arguments.md from the operator's docstring."""

import inspect
import re
from pathlib import Path

from airflow_hpc_provider.operators.hpc import HpcOperator

PAGE = Path(__file__).resolve().parents[1] / "docs/arguments.md"
HEADER = "| Argument | Meaning |\n|---|---|\n"


def updated_page() -> str:
    described = dict(re.findall(r":param (\w+): (.*(?:\n    .*)*)", inspect.getdoc(HpcOperator) or ""))
    names = [
        name for name in inspect.signature(HpcOperator.__init__).parameters if name not in {"self", "kwargs"}
    ]
    rows = "".join(
        f"| `{name}` | {' '.join(described[name].replace('``', '`').split())} |\n" for name in names
    )
    return re.sub(rf"{re.escape(HEADER)}(\|.*\n)*", lambda _: HEADER + rows, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
