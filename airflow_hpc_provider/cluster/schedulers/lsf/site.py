"""What differs between LSF sites: the dialect, the unit and scope of memory, and the largest array."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_hpc_provider.cluster.schedulers.base import BOUNDED, Reply
from airflow_hpc_provider.cluster.schedulers.lsf.replies import complaint, is_outage
from airflow_hpc_provider.exceptions import InvalidArgument, Unreachable

UNITS = {unit: 1024**power for power, unit in enumerate(("KB", "MB", "GB", "TB", "PB", "EB"), 1)}
SCOPES = ("job", "slot", "process")

# The daemons' own settings come last, and so win: lsf.conf can differ between hosts.
_WANTED = "LSF_UNIT_FOR_LIMITS|LSB_JOB_MEMLIMIT|LSB_MEMLIMIT_ENFORCE|LSF_ENABLE_TMP_UNIT|LSF_SERVERDIR"
INSPECT = f"""\
export LSB_NTRIES=1
type -P bsub >/dev/null || {{ bsub; exit; }}
{BOUNDED} lsid
{{ cat -- "${{LSF_ENVDIR:-/etc}}/lsf.conf"; timeout 10 lsadmin showconf lim; }} 2>/dev/null </dev/null |
  grep -E '^\\s*({_WANTED})\\s*='
type -P bparams >/dev/null || exit 0
{BOUNDED} bparams -a 2>/dev/null || {BOUNDED} bparams -l
"""


def read_site(reply: Reply) -> dict[str, Any]:
    values = dict(
        re.findall(r"""^[ \t]*([A-Z_]+)[ \t]*=[ \t]*["']?([^\s"'#]*)""", reply.stdout, re.MULTILINE)
    )
    has_parameters = "MAX_JOB_ARRAY_SIZE" in values
    if not has_parameters and (reply.status in (124, 137) or is_outage(reply.stderr)):
        raise Unreachable(f"LSF did not answer: {complaint(reply)}")

    def is_set(*names: str) -> bool:
        return any(values.get(name, "").upper() in ("Y", "YES") for name in names)

    version = re.search(r"^(?:IBM|Platform) .*?LSF.*? (\d+(?:\.\d+)+)", reply.stdout, re.MULTILINE)
    unit = values.get("LSF_UNIT_FOR_LIMITS", "" if "LSF_SERVERDIR" in values else None)
    return {
        "volclava": bool(re.search(r"^(volclava|openlava)\b", reply.stdout, re.MULTILINE | re.IGNORECASE)),
        "version": [int(part) for part in version[1].split(".")] if version else [],
        "unit": unit and _unit_name(unit),
        "disk_in_unit": is_set("LSF_ENABLE_TMP_UNIT"),
        "limits_job": is_set("LSB_JOB_MEMLIMIT", "LSB_MEMLIMIT_ENFORCE"),
        "reserves_per_slot": is_set("RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT")
        if has_parameters
        else None,
        "max_array_size": int(values.get("MAX_JOB_ARRAY_SIZE") or 1000),
    }


def _unit_name(text: str) -> str | None:
    name = text.strip().upper().removesuffix("B") + "B"
    return name if name in UNITS else None


@dataclass(frozen=True)
class Site:
    """The facts from ``read_site``, with the connection's overrides."""

    volclava: bool = False
    version: tuple[int, ...] = ()
    """IBM's; empty if it is not known."""
    unit: str | None = None
    """``LSF_UNIT_FOR_LIMITS``: empty where the site leaves it unset, None where it could not be read."""
    disk_in_unit: bool = False
    limits_job: bool = False
    """``-M`` bounds the job's total, not each process."""
    reserves_per_slot: bool | None = None
    max_array_size: int = 1000
    memory_unit: str | None = None
    memory_scope: str | None = None

    @classmethod
    def of(cls, facts: Mapping[str, Any], settings: Mapping[str, Any]) -> Site:
        unit, scope = (str(settings.get(key) or "") for key in ("memory_unit", "memory_scope"))
        if unit and not _unit_name(unit):
            raise InvalidArgument(f"The connection's memory_unit is {unit!r}. Use KB, MB, GB or TB.")
        scope = scope.strip().lower()
        if scope and scope not in SCOPES:
            raise InvalidArgument(f"The connection's memory_scope is {scope!r}. Use job, slot or process.")
        known: dict[str, Any] = {**facts, "version": tuple(facts.get("version", ()))}
        return cls(**known, memory_unit=_unit_name(unit), memory_scope=scope or None)

    @property
    def limit_unit(self) -> str | None:
        """Of a bare number after ``-M``."""
        if self.memory_unit or self.unit:
            return self.memory_unit or self.unit
        if self.unit is None or not (self.volclava or self.version):
            return None
        return "MB" if self.volclava else "KB"

    @property
    def usage_unit(self) -> str | None:
        """Of a bare number in ``rusage``. A site that sets no unit counts limits in KB, but this in MB."""
        return "MB" if self.limit_unit == "KB" and self.unit != "KB" else self.limit_unit

    def write_limit(self, size: int) -> str:
        return self._write(size, self.limit_unit)

    def write_usage(self, size: int) -> str:
        return self._write(size, self.usage_unit)

    def write_disk(self, size: int) -> str:
        if self.volclava or self.disk_in_unit:
            return self.write_usage(size)
        return str(-(-size // UNITS["MB"]))

    def _write(self, size: int, unit: str | None) -> str:
        if self.version >= (10, 1, 0, 2) and not self.memory_unit:
            return f"{-(-size // UNITS['MB'])}MB"
        if unit is None:
            raise InvalidArgument(
                "This LSF site's unit for memory could not be found out from lsid, lsadmin and lsf.conf, and "
                "a guess could be wrong by a factor of 1024. Set memory_unit (KB, MB or GB) in the "
                "connection's extras to the site's LSF_UNIT_FOR_LIMITS."
            )
        return str(-(-size // UNITS[unit]))

    def is_reserved_per_slot(self) -> bool:
        if self.memory_scope in ("job", "slot"):
            return self.memory_scope == "slot"
        if self.reserves_per_slot is None:
            raise InvalidArgument(
                "Whether this LSF site reserves memory per job or per slot could not be found out from "
                "bparams. Set memory_scope (job or slot) in the connection's extras."
            )
        return self.reserves_per_slot


def read_size(text: str, unit: str | None) -> int | None:
    """Bytes in LSF's spellings: ``4096``, ``4G``, ``4096MB``, ``1.8 Gbytes``."""
    found = re.match(r"\s*(\d+(?:\.\d+)?)\s*([KMGTPE])?", text, re.IGNORECASE)
    unit = _unit_name(found[2]) if found and found[2] else unit
    return round(float(found[1]) * UNITS[unit]) if found and unit else None
