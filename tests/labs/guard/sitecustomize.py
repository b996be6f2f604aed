"""Make Google's credential discovery raise, since it would call a metadata address.

Python runs this file at start-up in every process that has its folder on PYTHONPATH. It patches on import,
so a process that never uses Google's libraries never loads them.
"""

import sys
from importlib.machinery import PathFinder


def _refuse(*_args, **_kwargs):
    from google.auth.exceptions import DefaultCredentialsError

    raise DefaultCredentialsError("Credential discovery is turned off in the tests: pass credentials.")


class _Guard:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "google.auth._default" or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            module.default = _refuse

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, _Guard)
