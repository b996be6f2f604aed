"""
Runs a task's function on the cluster, from the job's ``.hpc`` folder.

It needs only the standard library of Python 3.6 or later.
"""

import ast
import json
import linecache
import os
import pickle
import sys
import traceback
import types
from typing import Any

RANK_VARIABLES = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def load_function(call: Any) -> Any:
    """Decorators and annotations name things that exist only in the DAG file, so they are dropped."""
    # Padded so that a traceback has the line numbers of the DAG file.
    is_indented = call["source"][:1].isspace()
    source = "\n" * (call["line"] - 1 - is_indented) + "if True:\n" * is_indented + call["source"]
    tree: Any = ast.parse(source, call["file"])
    definition = tree.body[0].body[0] if is_indented else tree.body[0]
    definition.decorator_list, definition.returns = [], None
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    linecache.cache[call["file"]] = (len(source), None, source.splitlines(True), call["file"])
    # dataclasses, pickle and multiprocessing look for a thing's module by its name.
    namespace = vars(sys.modules.setdefault("__task__", types.ModuleType("__task__")))
    exec(compile(tree, call["file"], "exec"), namespace)
    return namespace[definition.name]


def as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"The function returned a {type(value).__name__}, which JSON cannot hold. Return plain values, "
        "write a file and name it in outputs=, or, if you trust the cluster, set serializer='pickle'."
    )


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    # As for `python -c`, modules in the job's folder can be imported.
    sys.path[0] = os.getcwd()
    with open(os.path.join(folder, "call.pickle"), "rb") as file:
        call = pickle.load(file)
    function = load_function(call)
    try:
        value = function(*call["args"], **call["kwargs"])
    except SystemExit as leaving:
        if leaving.code:
            raise
        value = None
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
    if any(os.environ.get(name, "0") != "0" for name in RANK_VARIABLES):
        return
    text = (
        pickle.dumps(value, 4).hex() if call["serializer"] == "pickle" else json.dumps(value, default=as_json)
    )
    with open(os.path.join(folder, "result." + os.environ.get("HPC_INDEX", "0")), "w") as result:
        result.write(text + "\n")


if __name__ == "__main__":
    main()
