import configparser
import re

from tests.labs.base import REPOSITORY


def project_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def declared_names(*extras):
    """What setup.cfg requires, with these extras."""
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    lists = [
        setup["options"]["install_requires"],
        *(setup["options.extras_require"][name] for name in extras),
    ]
    return {project_name(line) for text in lists for line in text.splitlines() if line}
