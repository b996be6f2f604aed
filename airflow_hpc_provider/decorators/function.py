"""What makes an operator run a Python function. It follows ``@task.external_python``."""

from __future__ import annotations

import inspect
import json
import os
import pickle
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.exceptions import AirflowSkipException

from airflow_hpc_provider.exceptions import InvalidArgument, JobFailed, StagingFailed
from airflow_hpc_provider.jobs.names import XCOM_KEYS
from airflow_hpc_provider.operators.hpc import HpcOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_hpc_provider.jobs.backend import Backend
    from airflow_hpc_provider.jobs.spec import Function
    from airflow_hpc_provider.lifecycle.results import Results

FUNCTION_FIELDS = ("op_args", "op_kwargs", "python")
# The parts of Airflow's context that mean something where Airflow is not installed.
_CONTEXT_KEYS = (
    *("ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz", "run_id", "params", "task_instance_key_str"),
    *("logical_date", "data_interval_start", "data_interval_end"),
)


class FunctionOperator(DecoratedOperator, HpcOperator):
    """
    The function must stand alone: its imports are inside it, and it uses no names from the DAG file.

    :param python: The interpreter on the cluster, or the words that start it. It needs no packages.
    :param serializer: How the result comes back: ``json``, or ``pickle`` for a cluster that you trust.
    :param skip_on_exit_code: Exit codes that mark the task as skipped.
    """

    template_fields_renderers: ClassVar[dict[str, str]] = {"op_args": "py", "op_kwargs": "py", "env": "json"}

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        python: str | Sequence[str] = "python3",
        serializer: str = "json",
        skip_on_exit_code: int | Container[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(python_callable=python_callable, **kwargs)
        if serializer not in {"json", "pickle"}:
            raise InvalidArgument(f"serializer={serializer!r} must be 'json' or 'pickle'.")
        if not inspect.isfunction(python_callable) or python_callable.__name__ == "<lambda>":
            raise InvalidArgument("Only a function written with def can run as a job.")
        if inspect.iscoroutinefunction(python_callable) or inspect.isgeneratorfunction(python_callable):
            raise InvalidArgument("A coroutine or generator cannot run as a job; return a value instead.")
        self.python = python
        self.serializer = serializer
        self.skip_on_exit_code = (
            [skip_on_exit_code] if isinstance(skip_on_exit_code, int) else skip_on_exit_code
        )

    def function(self, context: Context) -> Function:
        from airflow_hpc_provider.jobs.spec import Function

        function: Any = self.python_callable
        if borrowed := set(function.__code__.co_freevars) - {function.__name__}:
            raise InvalidArgument(
                f"{function.__name__} uses {', '.join(sorted(borrowed))} from the code around it, which "
                "does not exist on the cluster. Pass values as arguments, and import inside the function."
            )
        lines, line = inspect.getsourcelines(function)
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        unbound = list(parameters)[len(self.op_args) :]
        known: Mapping[str, Any] = context
        from_context = {
            key: known[key]
            for key in _CONTEXT_KEYS
            if key in known and (key in unbound or (takes_all and key not in parameters))
        }
        arguments = {
            "args": _portable(list(self.op_args)),
            "kwargs": _portable({**from_context, **self.op_kwargs}),
        }
        call = {
            "source": "".join(lines),
            "line": line,
            "file": os.path.basename(function.__code__.co_filename),
            "serializer": self.serializer,
            **arguments,
        }
        try:
            pickled = pickle.dumps(call, 4)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InvalidArgument(
                f"An argument of {function.__name__} cannot be sent to the cluster: {error}"
            ) from error
        program = files(__package__).joinpath("remote.py").read_bytes()
        python = (self.python,) if isinstance(self.python, str) else tuple(self.python)
        texts = ("".join(lines), *_texts_in(arguments))
        return Function(
            (*python, "-u"), "".join(lines), {"function.py": program, "call.pickle": pickled}, texts
        )

    def result(self, backend: Backend, results: Results, outputs: dict[str, Any]) -> Any:
        paths = [element.folder.result(element.index) for element in results.elements]
        deadline = time.monotonic() + backend.file_delay
        while not _all_whole(texts := backend.read_texts(paths)):
            if time.monotonic() > deadline:
                raise StagingFailed(
                    f"The function ended without leaving its result in {results.manifest.folder.control}."
                )
            time.sleep(1)
            backend.list_folders([results.manifest.folder.control])

        def refuse(number: str) -> None:
            raise JobFailed(
                f"The function returned {number}, which XCom cannot hold. Return None or text in its place. "
                f"The result is still in {results.manifest.folder.control}."
            )

        values = [
            pickle.loads(bytes.fromhex(text or ""))
            if self.serializer == "pickle"
            else json.loads(text or "", parse_constant=refuse)
            for text in texts
        ]
        if results.manifest.is_array:
            # Airflow infers it from "-> dict", which describes one element's result.
            self.multiple_outputs = False
            return values
        is_unpacked = self.multiple_outputs and isinstance(values[0], Mapping)
        if is_unpacked and (taken := values[0].keys() & {*XCOM_KEYS, *outputs}):
            raise JobFailed(
                f"The function's result has the key {min(taken)!r}, which would replace the task's own "
                "XCom of that name. Rename it, or set multiple_outputs=False."
            )
        return values[0]

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._skipping(
            lambda: self._handle_output(super(FunctionOperator, self).execute_complete(context, event))
        )

    def execute(self, context: Context) -> Any:
        return self._skipping(lambda: super(FunctionOperator, self).execute(context))

    def _skipping(self, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except JobFailed as failure:
            # With a reason, the code is not simply the function's: it may be pre_exec's, or one element's.
            if (
                failure.state == "failed"
                and not failure.reason
                and failure.exit_code in (self.skip_on_exit_code or ())
            ):
                raise AirflowSkipException(f"The function exited with code {failure.exit_code}.") from failure
            raise


def _all_whole(texts: list[str | None]) -> bool:
    return all(text and text.endswith("\n") for text in texts)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _portable(value: Any) -> Any:
    """Airflow's lazy sequences and pendulum's times, as types of the standard library."""
    if isinstance(value, datetime):
        plain = datetime.fromisoformat(value.isoformat())
        return plain.astimezone(UTC) if plain.tzinfo else plain
    if isinstance(value, Mapping) and type(value).__module__.startswith(("builtins", "airflow.")):
        return {key: _portable(item) for key, item in value.items()}
    if type(value) in (list, tuple) or (
        isinstance(value, Sequence) and type(value).__module__.startswith("airflow.")
    ):
        items = [_portable(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value
