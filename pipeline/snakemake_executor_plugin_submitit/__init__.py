"""Provides Snakemake's `submitit` executor. Every start of Snakemake imports this, so submitit is imported late."""

from snakemake_interface_executor_plugins.settings import CommonSettings

from snakemake_executor_plugin_submitit.executor import Executor
from snakemake_executor_plugin_submitit.options import ExecutorSettings
from snakemake_executor_plugin_submitit.runs import cancel_abandoned_runs

__all__ = ["Executor", "ExecutorSettings", "cancel_abandoned_runs", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # sbatch passes the whole environment on
    auto_deploy_default_storage_provider=False,
)
