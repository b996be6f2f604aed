"""From entries and placeholders to each element's exact words and paths, checked before submission."""

from __future__ import annotations

import fnmatch
import glob
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from airflow_hpc_provider.exceptions import InvalidArgument, StagingFailed
from airflow_hpc_provider.jobs.backend import Backend, Pattern
from airflow_hpc_provider.jobs.spec import JobSpec
from airflow_hpc_provider.lifecycle.worker_files import WorkerFiles
from airflow_hpc_provider.staging.entries import Directive, Entry
from airflow_hpc_provider.staging.placeholders import Placeholders, refuse_shell_variable, varies_by_element
from airflow_hpc_provider.staging.transfers import Transfer, check_targets, is_absolute, parents, under


@dataclass(slots=True)
class Variant:
    """What an element runs and stages. Relative paths are in the element's own folder."""

    words: list[str]
    logs: list[str]
    directives: list[Directive]
    outputs: list[Directive]
    inputs: list[Transfer] = field(default_factory=list)


class Elements:
    """An array whose elements differ in no path or word has one variant for them all."""

    def __init__(
        self,
        backend: Backend,
        worker: WorkerFiles,
        spec: JobSpec,
        placeholders: Placeholders,
        indices: Sequence[int],
        *,
        is_array: bool,
        share_a_folder: bool,
    ) -> None:
        # In one folder, what an element finds depends on which others have ended.
        gathered = [
            e for e in spec.outputs if share_a_folder and not e.varies and e.action in ("output", "download")
        ]
        spec = replace(spec, outputs=tuple(entry for entry in spec.outputs if entry not in gathered))
        self._share_a_folder = share_a_folder
        self._backend, self._worker, self._spec, self._placeholders = backend, worker, spec, placeholders
        self._on_node = replace(
            placeholders,
            shared=backend.node_path(placeholders.shared),
            task_folder=lambda name: backend.node_path(placeholders.task_folder(name)),
        )
        self._fixed = {
            e: self._directive(e, placeholders) for e in (*spec.inputs, *spec.outputs) if not e.varies
        }
        texts = (*spec.words, spec.stdout or "", spec.stderr or "")
        self.vary = len(self._fixed) < len({*spec.inputs, *spec.outputs}) or any(
            map(varies_by_element, texts)
        )
        self.indices = indices
        self.variants = (
            {index: self._variant(index) for index in indices}
            if self.vary and is_array
            else {-1: self._variant(None)}
        )
        self.gathered = [self._directive(entry, placeholders) for entry in gathered]
        """The outputs that are looked for once, when all elements have ended."""
        self.uploads: list[Transfer] = []

    def of(self, index: int) -> Variant:
        return self.variants[index if self.vary else -1]

    def outside_paths(self) -> set[str]:
        """Absolute paths on the backend that the job reads or writes, up to any wildcard."""
        paths = set()
        for variant in self.variants.values():
            paths.update(variant.logs)
            for directive in (*variant.directives, *variant.outputs):
                if directive.action != "upload":
                    paths.add(_fixed_part(directive.source) if directive.is_glob else directive.source)
                if directive.action not in {"download", "output"}:
                    paths.add(directive.target if directive.into else directive.target.rpartition("/")[0])
        return set(filter(is_absolute, paths))

    def _variant(self, index: int | None) -> Variant:
        spec = self._spec
        item = spec.items[index] if spec.items and index is not None else None
        here = Placeholders(self._placeholders.shared, self._placeholders.task_folder, index, item)
        on_node = Placeholders(self._on_node.shared, self._on_node.task_folder, index, item)
        return Variant(
            [on_node.expand(word) for word in spec.words],
            [self.on_backend(path, here) if path else "" for path in (spec.stdout, spec.stderr)],
            [self._fixed.get(entry) or self._directive(entry, here) for entry in spec.inputs],
            [self._fixed.get(entry) or self._directive(entry, here) for entry in spec.outputs],
        )

    def on_backend(self, text: str, placeholders: Placeholders) -> str:
        refuse_shell_variable(text)
        return self._tidy(placeholders.expand(text))

    def _tidy(self, path: str) -> str:
        return self._backend.absolute(path) or "/".join(
            part for part in path.split("/") if part not in {"", "."}
        )

    def _directive(self, entry: Entry, placeholders: Placeholders) -> Directive:
        directive = entry.resolve(placeholders)
        source, target = directive.source, directive.target
        if entry.action == "upload":
            source = self._worker.absolute(source, is_glob=directive.is_glob)
        else:
            source = self._tidy(source) or "."
        if entry.action == "download":
            target = self._worker.absolute(target)
        elif entry.action != "output":
            target = self._tidy(target)
        return directive._replace(source=source, target=target)

    def refuse_what_they_would_fight_over(self) -> None:
        spec, share_a_folder = self._spec, self._share_a_folder
        for log, path in zip((spec.stdout, spec.stderr), self.of(self.indices[0]).logs, strict=True):
            is_shared = log and not varies_by_element(log) and (share_a_folder or is_absolute(path))
            if is_shared and path != "/dev/null":
                raise InvalidArgument(
                    f"Every element would overwrite the log {log}; put $HPC_INDEX in its name."
                )
        for entry in spec.outputs if share_a_folder else ():
            if entry.action in {"link", "copy", "move"} and not entry.varies:
                raise InvalidArgument(
                    f"The elements of a script's own array share a folder, so each would {entry.action} "
                    f"{entry.source} while others still write it. Name it in outputs, and stage it in a "
                    "later task."
                )

    def find_inputs(self, directory: str, common_uploads: str | None) -> None:
        """
        With ``common_uploads``, elements have folders of their own, and link to one upload of what they
        share.
        """
        wanted = {directive for variant in self.variants.values() for directive in variant.directives}
        on_backend = [directive for directive in wanted if directive.action != "upload"]
        patterns = [
            Pattern(under(glob.escape(directory) if d.is_glob else directory, d.source), d.is_glob)
            for d in on_backend
        ]
        matches = dict(zip(on_backend, self._backend.match(patterns), strict=True))
        matches |= {
            d: self._worker.match(d.source, is_glob=d.is_glob) for d in wanted if d.action == "upload"
        }
        fixed, uploads = set(self._fixed.values()), []
        for index, variant in self.variants.items():
            own = f"{directory}/{index}" if common_uploads else directory
            for directive in variant.directives:
                for source in self._sources(directive, matches[directive], variant.inputs):
                    transfer = Transfer(source, directive.target_for(source), directive.action)
                    if (
                        directive.action == "upload"
                        and common_uploads
                        and directive in fixed
                        and not is_absolute(transfer.target)
                    ):
                        uploads.append(transfer._replace(target=under(common_uploads, transfer.target)))
                        transfer = Transfer(uploads[-1].target, transfer.target, "link")
                    elif directive.action == "upload":
                        uploads.append(transfer._replace(target=under(own, transfer.target)))
                    variant.inputs.append(transfer)
            variant.inputs = list(dict.fromkeys(variant.inputs))
            check_targets(variant.inputs, "inputs")
        self.uploads = list(dict.fromkeys(uploads))
        self._check_across_elements(directory, own_folders=bool(common_uploads))

    def _sources(self, directive: Directive, matches: list[str], earlier: list[Transfer]) -> list[str]:
        if not is_absolute(directive.source):
            matches = [*matches, *_among(directive, earlier)]
        if not matches:
            where = "the worker" if directive.action == "upload" else self._backend.name
            moved = " An earlier success of this task would have moved it to its own folder." * (
                directive.action == "move"
            )
            raise StagingFailed(
                f"{directive.source} in {directive.action}_input_data "
                f"{'matches nothing' if directive.is_glob else 'does not exist'} on {where}. Nothing was "
                f"submitted.{moved}"
            )
        return matches

    def _check_across_elements(self, directory: str, *, own_folders: bool) -> None:
        inputs = (transfer for variant in self.variants.values() for transfer in variant.inputs)
        if len(self.variants) > 1:
            check_targets((t for t in inputs if not own_folders or is_absolute(t.target)), "inputs")
        for variant in self.variants.values():
            linked = {output.source for output in variant.outputs if output.action == "link"}
            for output in variant.outputs:
                if output.action == "move" and output.source in linked:
                    raise InvalidArgument(
                        f"{output.source} cannot be both linked and moved: the link would break."
                    )
        # Two elements that fill one target would each believe that their result is there.
        check_targets(self._certain_outputs(directory, own_folders=own_folders), "outputs")

    def _certain_outputs(self, directory: str, *, own_folders: bool) -> Iterator[Transfer]:
        for index in self.indices if self.vary else self.indices[:2]:
            own = f"{directory}/{index}" if own_folders else directory
            for output in self.of(index).outputs:
                if output.action != "output" and not (output.is_glob or output.optional):
                    yield output_transfer(output, under(own, output.source), own)


def output_transfer(directive: Directive, source: str, directory: str) -> Transfer:
    return Transfer(source, under(directory, directive.target_for(source)), directive.action)


def _among(directive: Directive, earlier: Iterable[Transfer]) -> Iterator[str]:
    """A relative source may be something that an earlier entry puts in the job's folder."""
    for transfer in earlier:
        origin = transfer.target if transfer.action == "upload" else transfer.source
        if directive.is_glob and fnmatch.fnmatchcase(transfer.target, directive.source):
            yield origin
        elif not directive.is_glob and transfer.target in (directive.source, *parents(directive.source)):
            yield origin + directive.source[len(transfer.target) :]


def _fixed_part(pattern: str) -> str:
    return next(parent for parent in (*parents(pattern), "") if not glob.has_magic(parent))


def covering_paths(paths: Iterable[str], limit: int) -> list[str]:
    """
    At most ``limit`` folders that cover these paths, climbing towards the root where there are too many.
    """
    covering = set(paths)
    while len(covering) > limit:
        deepest = max(path.count("/") for path in covering)
        if deepest <= (2 if any("://" in path for path in covering) else 1):
            break
        covering = {path.rpartition("/")[0] if path.count("/") == deepest else path for path in covering}
    return sorted(path for path in covering if covering.isdisjoint(parents(path)))
