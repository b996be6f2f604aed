"""What all pages share: templates, static files and the wording of figures."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jinja2

from airflow_hpc_provider.trace.formats import MISSING, format_duration, format_memory
from airflow_hpc_provider.trace.summary import tone_of

_HERE = Path(__file__).parent


@cache
def static_files() -> dict[str, Path]:
    files = {path.name: path for path in (_HERE / "static").iterdir()}
    plotly = find_spec("plotly")  # Only its JavaScript is needed, so it is not imported.
    if not plotly or not plotly.origin:
        raise ModuleNotFoundError("The HPC pages need plotly: pip install plotly")
    return {**files, "plotly.js": Path(plotly.origin).parent / "package_data" / "plotly.min.js"}


@cache
def static_version(name: str) -> str:
    """Part of the file's URL, so that browsers may keep it for good."""
    return hashlib.sha256(static_files()[name].read_bytes()).hexdigest()[:12]


def format_cores(cores: float | None) -> str:
    return MISSING if cores is None else f"{round(cores, 2 if cores < 10 else 1):g}"


def format_core_hours(hours: float) -> str:
    if hours >= 100 or hours == 0:
        return f"{hours:,.0f}"
    return f"{hours:.2f}" if hours >= 1 else f"{hours:.3f}" if hours >= 0.001 else "<0.001"


def format_state(state: str) -> str:
    return state.replace("_", " ").capitalize()


@cache
def environment(*more_templates: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_HERE / "templates", *more_templates]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(
        duration=format_duration,
        memory=format_memory,
        cores=format_cores,
        core_hours=format_core_hours,
        state=format_state,
        tone=tone_of,
        number="{:,}".format,
    )
    templates.globals.update(
        static_text=lambda name: static_files()[name].read_text(encoding="utf-8"),
        static_version=static_version,
    )
    return templates


def render(template: str, *more_templates: Path, **values: object) -> bytes:
    # File names on a cluster need not be UTF-8, and reach us with surrogates.
    return environment(*more_templates).get_template(template).render(values).encode(errors="replace")
