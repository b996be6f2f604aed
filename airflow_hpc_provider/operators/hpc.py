"""The operator for any backend. This module is imported with every DAG file, so it stays light."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, BaseOperatorLink, XComArg

from airflow_hpc_provider.jobs.names import CLOUD_ARGUMENTS, JOB_ARGUMENTS
from airflow_hpc_provider.links import CloudConsoleLink, HpcLink
from airflow_hpc_provider.operators import rendering

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import Context

    from airflow_hpc_provider.jobs.backend import Backend
    from airflow_hpc_provider.jobs.spec import Function
    from airflow_hpc_provider.lifecycle.results import Results
    from airflow_hpc_provider.operators.execution import Execution

Text = str | XComArg | None
Count = int | str | XComArg | None
Flag = bool | str | XComArg | None
Words = str | Sequence[Any] | XComArg | None


class HpcOperator(BaseOperator):
    """
    Run a job where the connection says: on SLURM, LSF, Google Batch or this machine.

    Give exactly one of ``script``, ``script_file``, ``remote_script`` and ``command``. Every argument is
    templated.

    :param script: Shell text. Without a shebang or directives it runs under ``bash -eo pipefail``.
    :param script_file: A script beside the DAG file, or at an absolute path on the worker. Never templated.
    :param remote_script: A script on the cluster. A relative path starts in ``workdir``, or else the home
        folder.
    :param command: A list of words, started once per rank. No shell reads them.
    :param arguments: Words passed to the script.
    :param env: Variables for the job, passed in a file that only its owner can read.
    :param pre_exec: Shell lines run before the payload, which gets the variables and functions that they
        export.
    :param post_exec: Shell lines run after the payload has succeeded.
    :param modules: Environment modules to load.
    :param container: An image to run in: a name, a URL or a file on the cluster. Required on Google.
    :param container_options: Raw arguments for the container runtime.
    :param workdir: Run here instead of in the job's own folder. It is made if it is missing.
    :param scratch: Run on the node's own disk and copy everything back: ``True``, a folder, or like
        ``"$LOCAL"``.
    :param stdout: A file for standard output, which is still shown in the task log.
    :param stderr: A file for standard error, likewise.
    :param cpus: CPUs per rank, on one host. Also sets ``OMP_NUM_THREADS``.
    :param ranks: Processes in all, as for MPI.
    :param nodes: Nodes to spread the ranks over.
    :param memory: Per node, like ``"16G"``. A list is a ladder: a retry steps up after running out of memory.
    :param memory_per_cpu: Instead of ``memory``.
    :param gpus: Per node: ``4`` or ``"a100:4"``.
    :param disk: Local disk per node, like ``"100G"``.
    :param time_limit: Like ``"90m"``, ``"1-12:00:00"`` or a ``timedelta``. A list is a ladder, as for
        ``memory``.
    :param job_queue: The scheduler's queue or partition. ``queue`` is Airflow's own.
    :param account: The account or project to charge.
    :param job_name: By default, the task id and a token.
    :param colocate: An upstream task id: run on the node that it ran on.
    :param options: Raw scheduler arguments, as text or a list.
    :param upload_input_data: Files from the worker or object storage, sent before submission.
    :param link_input_data: Files on the cluster, linked into the job's folder.
    :param copy_input_data: Files on the cluster, copied into the job's folder.
    :param move_input_data: Like a copy, whose source is deleted once the task has succeeded.
    :param download_output_data: Results to fetch to the worker or object storage.
    :param link_output_data: Results to link from elsewhere on the cluster.
    :param copy_output_data: Results to copy elsewhere on the cluster.
    :param move_output_data: Like a copy, whose source is deleted once the task has succeeded.
    :param stage_on_error: Stage out whatever exists even if the job fails.
    :param outputs: Names for paths or globs. Each becomes an XCom holding absolute paths.
    :param array: A count or a list of items: run an element for each, up to 100,000.
    :param array_limit: How many scheduler jobs of the array may run at once.
    :param array_pack: How many elements run one after another in each scheduler job.
    :param hpc_conn_id: The connection. If it is ``hpc_default`` and that is not defined, the job runs on
        this machine.
    :param deferrable: Wait in the triggerer. With ``False`` the task holds its worker slot.
    :param cache: Skip the job if an equal one has succeeded and its outputs are intact.
    :param tag: A label for the trace.
    :param project_id: Google: the project, by default the connection's.
    :param location: Google: the region.
    :param zones: Google: zones of that region to choose from.
    :param machine_type: Google: by default, a custom type that fits ``cpus`` and ``memory``.
    :param preemptible: Google: use Spot VMs.
    :param cpu_platform: Google: the least CPU platform.
    :param boot_disk_size: Google: like ``"50G"``.
    :param use_private_address: Google: give the VM no external address.
    :param network: Google: the VPC network.
    :param subnetwork: Google: its subnetwork.
    :param service_account: Google: the account that the VM runs as.
    :param entrypoint: Google: the path of bash in the image.
    :param labels: Google: labels for the job and its VMs.
    :param impersonation_chain: Google: service accounts that Airflow acts as.
    """

    template_fields: Sequence[str] = ("hpc_conn_id", "deferrable", *JOB_ARGUMENTS, *CLOUD_ARGUMENTS)
    template_fields_renderers: ClassVar[dict[str, str]] = {"script": "bash", "env": "json"}
    operator_extra_links: Collection[BaseOperatorLink] = (HpcLink(), CloudConsoleLink())
    ui_color = "#d5e8f7"

    trigger_path: ClassVar[str] = "airflow_hpc_provider.triggers.hpc:HpcTrigger"
    """The trigger's ``hook_class`` decides which connections are accepted."""
    job_arguments: ClassVar[tuple[str, ...]] = (*JOB_ARGUMENTS, *CLOUD_ARGUMENTS)

    def __init__(
        self,
        *,
        script: Text = None,
        script_file: Text = None,
        remote_script: Text = None,
        command: Words = None,
        arguments: Words = None,
        env: Mapping[str, Any] | XComArg | None = None,
        pre_exec: Words = None,
        post_exec: Words = None,
        modules: Words = None,
        container: Text = None,
        container_options: Words = None,
        workdir: Text = None,
        scratch: Flag = None,
        stdout: Text = None,
        stderr: Text = None,
        cpus: Count = None,
        ranks: Count = None,
        nodes: Count = None,
        memory: Words = None,
        memory_per_cpu: Text = None,
        gpus: Count = None,
        disk: Text = None,
        time_limit: timedelta | Words = None,
        job_queue: Text = None,
        account: Text = None,
        job_name: Text = None,
        colocate: Text = None,
        options: Words = None,
        upload_input_data: Words = None,
        link_input_data: Words = None,
        copy_input_data: Words = None,
        move_input_data: Words = None,
        download_output_data: Words = None,
        link_output_data: Words = None,
        copy_output_data: Words = None,
        move_output_data: Words = None,
        stage_on_error: Flag = None,
        outputs: Mapping[str, Any] | XComArg | None = None,
        array: int | Words = None,
        array_limit: Count = None,
        array_pack: Count = None,
        hpc_conn_id: str | XComArg = "hpc_default",
        deferrable: bool | str | XComArg = True,
        cache: Flag = None,
        tag: Text = None,
        project_id: Text = None,
        location: Text = None,
        zones: Words = None,
        machine_type: Text = None,
        preemptible: Flag = None,
        cpu_platform: Text = None,
        boot_disk_size: Text = None,
        use_private_address: Flag = None,
        network: Text = None,
        subnetwork: Text = None,
        service_account: Text = None,
        entrypoint: Text = None,
        labels: Mapping[str, Any] | XComArg | None = None,
        impersonation_chain: Words = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given = locals()
        for name in (*JOB_ARGUMENTS, *CLOUD_ARGUMENTS):
            setattr(self, name, given[name])
        self.hpc_conn_id = hpc_conn_id
        self.deferrable = deferrable
        self._execution: Execution | None = None

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        if isinstance(content, XComArg):
            rendered = rendering.upstream_value(content, context)
        elif isinstance(content, str) and not rendering.is_template(content):
            return content
        else:
            environment = jinja_env or self.get_template_env()
            if isinstance(content, str):
                environment = rendering.without_comments(environment)
            rendered = super().render_template(content, context, environment, seen_oids)
        rendering.mask_secrets_in(rendered, is_env=content is getattr(self, "env", None))
        return rendered

    def _start_execution(self, context: Context) -> Execution:
        # Imported here, so that parsing a DAG does not pay for it.
        from airflow_hpc_provider.operators.execution import Execution

        self._execution = Execution(self, context)
        return self._execution

    def function(self, context: Context) -> Function | None:
        """The Python function to run instead of a script, for decorators."""
        return None

    def result(self, backend: Backend, results: Results, outputs: dict[str, Any]) -> Any:
        """The task's return value, once its job has succeeded."""
        return outputs

    def execute(self, context: Context) -> Any:
        return self._start_execution(context).start()

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._start_execution(context).finish(event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method == "__fail__":
            self._start_execution(context).give_up()
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._execution:
            self._execution.kill()
