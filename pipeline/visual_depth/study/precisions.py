"""Which precisions suit the hardware that a model's jobs will run on, told without torch.

The controller and each job must come to the same list. So on a cluster, whose nodes differ, only the model's entry
decides. Elsewhere this machine does too, but never the GPUs that one process happens to be shown.
"""

import os
import platform
import shutil
from pathlib import Path
from typing import Any

from visual_depth.config.entries import Model

CPU_INFO = Path("/proc/cpuinfo")
BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
PACKAGED_SBATCH = ("/usr/bin/sbatch", "/bin/sbatch")
SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def expected_device(model: Model) -> str:
    """Returns `cpu` or `cuda`, or `auto` where that depends on whether a run goes to the cluster."""
    if model.device != "auto":
        return model.device
    if _is_on_a_cluster():
        return "auto"
    return "cuda" if shutil.which("nvidia-smi") else "cpu"


def suitable_precisions(model: Model) -> list[dict[str, Any]]:
    """Returns the entries of `Precision` that are likely to be faster than base. NF4 saves memory, and seldom time."""
    device, is_here, entries = expected_device(model), not _is_on_a_cluster(), []
    if model.dtype == "float32" and (device != "cpu" or (is_here and _cpu_has_bfloat16())):
        entries.append({"use": "Precision", "dtype": "bfloat16"})
    if device == "cpu" and model.dtype != "float16" and (not is_here or _cpu_has_int8()):
        entries.append({"use": "Precision", "tower": "int8"})
    return entries


def _is_on_a_cluster() -> bool:
    """Returns whether SLURM is set up here. A distribution's package alone, with no configuration, is no cluster."""
    if "SLURM_JOB_ID" in os.environ or "SLURM_CONF" in os.environ:
        return True
    sbatch = shutil.which("sbatch")
    return bool(sbatch) and (sbatch not in PACKAGED_SBATCH or any(map(os.path.exists, SLURM_CONFIGS)))


def _cpu_flags() -> set[str]:
    return set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()


def _cpu_has_bfloat16() -> bool:
    """Returns whether the CPU multiplies bfloat16 natively, and oneDNN has not been told to use older instructions."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    return bool(BFLOAT16_FLAGS & _cpu_flags()) and any(
        word in limit for word in ("DEFAULT", "ALL", "BF16", "FP16", "AMX")
    )


def _cpu_has_int8() -> bool:
    return platform.machine() == "x86_64" and "avx2" in _cpu_flags()
