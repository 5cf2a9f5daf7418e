"""Which rank this process is."""

import os
import sys
from typing import NamedTuple

from wdsload.errors import OptionError

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here.


class Rank(NamedTuple):
    rank: int
    world_size: int


def current_rank() -> Rank:
    """From `torch.distributed`, else from torchrun's variables, else from those of a step that `srun` started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _from_variables("RANK", "WORLD_SIZE")
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is a single process.
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    in_step = (
        step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP if step else "SLURM_STEP_NUM_TASKS" in os.environ
    )
    sizes = [name for name in ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") if name in os.environ]
    if in_step and sizes and "SLURM_PROCID" in os.environ:
        found = _from_variables("SLURM_PROCID", sizes[0])
        if found.world_size > 1 and _is_under_interactive_task():
            raise OptionError(
                f"This is the terminal of srun --pty, in a step of {found.world_size} tasks, so it is not clear whether"
                " other ranks read the rest of the data. Pass rank=0 and world_size=1 to read all of it, or start the"
                " job with srun or torchrun."
            )
        return found
    return Rank(0, 1)


def _is_under_interactive_task() -> bool:
    """The tasks of a further `srun` inherit the variable, but have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _from_variables(rank_name: str, size_name: str) -> Rank:
    rank, size = os.environ[rank_name], os.environ[size_name]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise OptionError(
            f"{rank_name}={rank!r} and {size_name}={size!r} do not name a rank. Fix them, or pass rank and world_size."
        )
    return Rank(int(rank), int(size))
