"""``@task.hpc``, ``@task.slurm``, ``@task.lsf`` and ``@task.life_sciences``."""
