"""A job that is planned and checked, and then written to its folder."""

from __future__ import annotations

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from airflow_hpc_provider.exceptions import InvalidArgument, RemoteError, StagingFailed
from airflow_hpc_provider.jobs import layout
from airflow_hpc_provider.jobs.backend import Backend, FileStream, Pattern
from airflow_hpc_provider.jobs.manifest import Group, Manifest
from airflow_hpc_provider.jobs.ranges import compress_ranges
from airflow_hpc_provider.jobs.request import Plan, Request
from airflow_hpc_provider.jobs.secrets import MASK, is_secret_name, mask
from airflow_hpc_provider.jobs.spec import JobSpec, Rungs
from airflow_hpc_provider.lifecycle.details import Details
from airflow_hpc_provider.lifecycle.elements import Elements, covering_paths
from airflow_hpc_provider.lifecycle.job_files import job_files, text_file
from airflow_hpc_provider.lifecycle.places import Places, Task
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles
from airflow_hpc_provider.staging.placeholders import Placeholders, Verbatim
from airflow_hpc_provider.staging.transfers import is_absolute, relative_to, under

_MOST_BINDS = 32
_SCRIPT_IN_TRACE = 16 * 1024


@dataclass(frozen=True)
class Surroundings:
    """What only Airflow knows."""

    task: Task
    worker: WorkerFiles
    task_folder: Callable[[str], str]
    """Resolves ``Task_...`` and ``Pipeline_...``."""
    node: str | None = None
    """From ``colocate``."""


@dataclass(frozen=True)
class Remainder:
    """What an earlier try has left to do."""

    rungs: Mapping[int, Rungs]
    """For each element that did not succeed."""
    earlier: Manifest
    finished: Sequence[str]
    """The folders of the other elements."""


def work_identity(spec: JobSpec) -> str:
    function = spec.function and spec.function.files
    return layout.digest(
        *(spec.script, function, spec.words, sorted(_public_env(spec).items())),
        *(
            spec.pre_exec,
            spec.post_exec,
            spec.modules,
            spec.container,
            spec.inputs,
            spec.outputs,
            spec.workdir,
        ),
        *(spec.array_size, spec.items),
    )


def _public_env(spec: JobSpec) -> dict[str, str]:
    return {
        name: MASK if is_secret_name(name) else mask(value, spec.secrets) for name, value in spec.env.items()
    }


class Draft:
    def __init__(
        self,
        backend: Backend,
        spec: JobSpec,
        around: Surroundings,
        places: Places,
        remainder: Remainder | None,
    ) -> None:
        self._backend, self.spec, self._around, self._places = backend, spec, around, places
        self._mentioned_folders: set[str] = set()
        placeholders = Placeholders(places.shared, self._task_folder)
        self._workdir = self._resolve_workdir(placeholders)
        self._paths: list[str] = []
        self._resumes_own_array = False
        # A first plan tells whether directives or options make the job an array of its own.
        own_indices = () if spec.array_size else self._plan(Rungs()).own_indices
        size, is_array = spec.array_size or len(own_indices) or 1, bool(spec.array_size or own_indices)
        if remainder and remainder.earlier.elements != size:
            remainder = None
        rungs = remainder.rungs if remainder else dict.fromkeys(range(size), Rungs())
        earlier = remainder.earlier if remainder and len(rungs) < size else None
        self._carried = remainder.finished if remainder and spec.array_size and not self._workdir else ()
        if earlier and own_indices:
            # Its elements share one folder, where those that succeeded have left their files.
            self._workdir, self._resumes_own_array = earlier.directory, True

        identity = work_identity(spec)
        if own_indices:
            self.spec = spec = replace(spec, items=tuple(map(str, own_indices)))
        self.elements = Elements(
            backend,
            around.worker,
            spec,
            placeholders,
            sorted(rungs),
            is_array=is_array,
            share_a_folder=bool(own_indices),
        )
        outside = {*self.elements.outside_paths(), *self._mentioned_folders, places.shared, self._workdir}
        self._paths = covering_paths(filter(None, outside), _MOST_BINDS)
        self.plans, groups = self._plan_groups(rungs, own_indices)
        self.manifest = self._manifest(groups, size, is_array=is_array)

        if spec.scratch and (self.plans[0].resources.nodes or 1) > 1:
            raise InvalidArgument("scratch is on one node's disk, so it cannot be used with several nodes.")
        if size > 1:
            self.elements.refuse_what_they_would_fight_over()

        common_uploads = f"{places.folder.path}/inputs" if spec.array_size else None
        self.elements.find_inputs(self.manifest.directory, common_uploads)
        inputs = (transfer for variant in self.elements.variants.values() for transfer in variant.inputs)
        moved = sorted({t.source for t in inputs if t.action == "move" and is_absolute(t.source)})
        self.details = Details(
            self._record(),
            [u for u in self.elements.uploads if common_uploads and relative_to(common_uploads, u.target)],
            {index: variant.inputs for index, variant in self.elements.variants.items()},
            {index: variant.outputs for index, variant in self.elements.variants.items()},
            identity,
            earlier.path if earlier else None,
            gathered=self.elements.gathered,
            stage_on_error=spec.stage_on_error,
            moved=dict(zip(moved, backend.fingerprint(moved), strict=True)),
        )

    def _plan_groups(
        self, rungs: Mapping[int, Rungs], own_indices: tuple[int, ...]
    ) -> tuple[list[Plan], list[Group]]:
        """Elements on different rungs of a ladder need a submission each."""
        by_rungs: dict[Rungs, list[int]] = defaultdict(list)
        for index in sorted(rungs):
            by_rungs[rungs[index]].append(index)
        if own_indices:
            by_rungs = {Rungs(*map(max, zip(*by_rungs, strict=True))): sorted(rungs)}
        plans, groups = [self._plan(step) for step in by_rungs], list[Group]()
        for (step, indices), plan in zip(by_rungs.items(), plans, strict=True):
            units = len(own_indices) or -(-len(indices) // self.spec.array_pack)
            groups.append(_group(sum(group.units for group in groups), units, indices, step, plan))
        return plans, groups

    def _manifest(self, groups: list[Group], size: int, *, is_array: bool) -> Manifest:
        places, task, plan = self._places, self._around.task, self.plans[0]
        return Manifest(
            path=places.folder.path,
            backend=self._backend.name,
            name=plan.name,
            events=places.events,
            shared=places.shared,
            directory=self._directory(plan),
            dag_id=task.dag_id,
            run_id=task.run_id,
            task_id=task.task_id,
            map_index=task.map_index,
            try_number=task.try_number,
            deployment=task.deployment,
            created=int(time.time()),
            groups=tuple(groups),
            elements=size,
            is_array=is_array,
            pack=self.spec.array_pack,
            own_indices=plan.own_indices,
            first_index=plan.first_index,
            max_array_size=plan.max_array_size,
            one_batch_at_a_time=bool(self.spec.array_limit),
            job_queue=plan.resources.job_queue,
            cluster=plan.cluster,
            wants_accounting=plan.wants_accounting,
        )

    def _task_folder(self, name: str) -> str:
        self._mentioned_folders.add(folder := self._around.task_folder(name))
        return folder

    def _resolve_workdir(self, placeholders: Placeholders) -> str | None:
        if not self.spec.workdir:
            return None
        if not (workdir := self._backend.absolute(placeholders.expand(self.spec.workdir))):
            raise InvalidArgument(
                f"workdir={self.spec.workdir!r} must be absolute, or start with ~, $SHARED or "
                "$Task_<task_id>."
            )
        return workdir

    def _plan(self, rungs: Rungs) -> Plan:
        spec, folder = self.spec, self._places.folder
        name = layout.plain_name(self._around.task.task_id, 40)
        return self._backend.plan(
            Request(
                folder,
                f"{name if name[0].isalpha() else f'task{name}'}-{folder.token}",
                spec.script,
                replace(spec.resources.at(rungs), node=self._around.node),
                spec.defaults.at(rungs),
                self._workdir,
                bool(spec.array_size),
                spec.array_limit,
                spec.container,
                spec.container_options,
                tuple(self._paths),
                spec.cloud,
                self._resumes_own_array,
            )
        )

    def _directory(self, plan: Plan) -> str:
        submitted_from = self._workdir or self._places.folder.path
        if not plan.directory or plan.directory == submitted_from:
            return submitted_from
        # SLURM would run the job in /tmp instead, and report success.
        if (
            is_absolute(plan.directory)
            and not self._backend.match([Pattern(plan.directory, is_glob=False)])[0]
        ):
            raise InvalidArgument(f"The job is set to run in {plan.directory}, which does not exist.")
        return under(submitted_from, plan.directory).rstrip("/")

    def _record(self) -> dict[str, object]:
        spec = self.spec
        source = spec.function.source if spec.function else spec.script
        words = spec.words if self.elements.vary else self.elements.of(0).words
        # Quoting can change a secret's text, so it comes after masking.
        script = source or shlex.join(mask(word, spec.secrets) for word in words)
        env = "".join(f"{name}={value}\n" for name, value in _public_env(spec).items())
        return {
            # A script saved as Latin-1 runs as it is, but XCom takes only Unicode.
            "script": mask(script, spec.secrets)[:_SCRIPT_IN_TRACE].encode(errors="replace").decode(),
            "env": env.removesuffix("\n") or None,
            "module": ",".join(spec.modules) or None,
            "container": spec.container,
            "tag": spec.tag and mask(spec.tag, spec.secrets),
        }

    def write(self) -> None:
        """The manifest comes last, since it marks the folder as complete."""
        manifest, worker = self.manifest, self._around.worker
        folder, uploads = manifest.folder, self.elements.uploads
        binds = [
            *self._paths,
            *(word for word in self.spec.words if isinstance(word, Verbatim)),
            *(t.source for v in self.elements.variants.values() for t in v.inputs if t.action == "link"),
        ]
        carried = "".join(f"{self._backend.node_path(path)}\0" for path in self._carried)
        files = chain(
            (
                FileStream(path)
                for path in dict.fromkeys((manifest.events, manifest.shared, folder.path, manifest.directory))
            ),
            job_files(
                self._backend,
                self.spec,
                manifest,
                self.plans,
                self.elements,
                [b for b in binds[: 4 * _MOST_BINDS] if b.startswith("/")],
            ),
            [text_file(folder.details, self.details.to_json())],
            [text_file(folder.carried, carried)] if carried else [],
            chain.from_iterable(worker.read(upload.source, upload.target) for upload in uploads),
        )
        try:
            targets = [upload.target for upload in uploads if relative_to(folder.path, upload.target) is None]
            self._backend.put(files, fresh=folder.path, targets=targets)
            self._backend.write_texts({folder.manifest: manifest.to_json()})
        except RemoteError as error:
            raise StagingFailed(
                f"Could not write the job's files under {folder.path}: {error}\n"
                "Nothing was submitted. Check the free space and permissions there, or the connection's "
                "work_dir."
            ) from error


def _group(first: int, units: int, indices: list[int], rungs: Rungs, plan: Plan) -> Group:
    resources = plan.resources
    cpus = (resources.cpus or 1) * (resources.ranks or resources.nodes or 1)
    memory = resources.memory or (
        resources.memory_per_cpu and resources.memory_per_cpu * cpus // (resources.nodes or 1)
    )
    return Group(
        *(first, units, compress_ranges(indices), tuple(rungs), resources.ranks, cpus, memory),  # type: ignore[arg-type]
        *(resources.disk, resources.time_limit, resources.gpus, resources.gpu_type),
    )
