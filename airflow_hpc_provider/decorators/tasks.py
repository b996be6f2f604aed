"""The decorators that the provider registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk.bases.decorator import TaskDecorator, task_decorator_factory

from airflow_hpc_provider.decorators.function import FUNCTION_FIELDS, FunctionOperator
from airflow_hpc_provider.operators.hpc import HpcOperator
from airflow_hpc_provider.operators.life_sciences import LifeSciencesOperator
from airflow_hpc_provider.operators.lsf import LsfOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator


class HpcFunctionOperator(FunctionOperator):
    custom_operator_name = "@task.hpc"
    template_fields = (*FUNCTION_FIELDS, *HpcOperator.template_fields)


class SlurmFunctionOperator(FunctionOperator, SlurmOperator):
    custom_operator_name = "@task.slurm"
    template_fields = (*FUNCTION_FIELDS, *SlurmOperator.template_fields)


class LsfFunctionOperator(FunctionOperator, LsfOperator):
    custom_operator_name = "@task.lsf"
    template_fields = (*FUNCTION_FIELDS, *LsfOperator.template_fields)


class LifeSciencesFunctionOperator(FunctionOperator, LifeSciencesOperator):
    custom_operator_name = "@task.life_sciences"
    template_fields = (*FUNCTION_FIELDS, *LifeSciencesOperator.template_fields)


def _decorator(operator: type[FunctionOperator]) -> Callable[..., TaskDecorator]:
    def decorate(
        python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
    ) -> TaskDecorator:
        """Run the function as a job. Takes the operator's arguments, and those of ``FunctionOperator``."""
        return task_decorator_factory(
            python_callable, multiple_outputs=multiple_outputs, decorated_operator_class=operator, **kwargs
        )

    return decorate


hpc = _decorator(HpcFunctionOperator)
slurm = _decorator(SlurmFunctionOperator)
lsf = _decorator(LsfFunctionOperator)
life_sciences = _decorator(LifeSciencesFunctionOperator)
