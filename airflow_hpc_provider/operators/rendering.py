"""How arguments are templated, so that shell text and upstream paths come through unharmed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import XComNotFound
from airflow.sdk.log import mask_secret

from airflow_hpc_provider.jobs.secrets import secrets_of_env, url_passwords
from airflow_hpc_provider.staging.placeholders import Verbatim

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import Context, XComArg


def is_template(text: str) -> bool:
    """Jinja would change other text too: its line ends, and with native rendering "1.10" to 1.1."""
    return "{{" in text or "{%" in text


def without_comments(environment: jinja2.Environment) -> jinja2.Environment:
    """In bash, ``${#a[@]} ... ${b#}`` is no comment."""
    return environment.overlay(comment_start_string="\0<", comment_end_string=">\0")


def upstream_value(argument: XComArg, context: Context) -> Any:
    try:
        return verbatim(argument.resolve(context))
    except XComNotFound:
        # Airflow cannot tell an optional output that was not made from a name that does not exist.
        outputs = getattr(getattr(argument, "operator", None), "outputs", None)
        if isinstance(outputs, Mapping) and str(outputs.get(getattr(argument, "key", ""))).endswith("?"):
            return None
        raise


def verbatim(value: Any) -> Any:
    if isinstance(value, str):
        return Verbatim(value)
    if type(value) is dict:
        return {key: verbatim(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, tuple | bytes):
        # A mapped upstream's values come lazily; a slice fetches them in one request.
        return [verbatim(item) for item in value[:]]
    return value


def mask_secrets_in(rendered: object, *, is_env: bool) -> None:
    """Before Airflow stores the rendered fields for the UI."""
    if is_env and isinstance(rendered, Mapping):
        secrets = secrets_of_env(rendered)
    else:
        secrets = url_passwords(rendered) if isinstance(rendered, str) else set()
    for secret in secrets:
        mask_secret(secret)
