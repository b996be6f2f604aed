"""Many small jobs."""

import time

from benchmarks.rig import epoch, show, timed
from tests.labs.base import wait_until


def packed(rig):
    count, pack = rig.scaled(10_000), 100
    ssh = rig.slurm.ssh
    ssh.run("mkdir -p by-hand && echo 'sleep 0.1; echo $1 > out' > by-hand/element.sh")
    loop = (
        f"for ((i = SLURM_ARRAY_TASK_ID * {pack}; i < (SLURM_ARRAY_TASK_ID + 1) * {pack}; i++)); do "
        "mkdir $i && (cd $i && exec bash ../element.sh $i > stdout 2> stderr); done"
    )

    def by_hand():
        ssh.run(f"cd by-hand && sbatch --array=0-{-(-count // pack) - 1} <<'END'\n#!/bin/bash\n{loop}\nEND")
        wait_until(lambda: not rig.slurm.live_jobs(), timeout=900, interval=0.25)

    theirs = timed(by_hand)
    ours = timed(
        lambda: rig.run(script="sleep 0.1; echo $HPC_INDEX > out", array=count, array_pack=pack).traces()
    )
    show(f"{count:,} elements of 0.1 s in packs of {pack}, with traces", ours, "s", hand_written_array=theirs)


def short_jobs(rig):
    count = rig.scaled(1000)
    ours = f"SlurmOperator(task_id='t', hpc_conn_id='ours', script='true', array={count}"
    bodies = {
        "packed": f"{ours}, array_pack=50)",
        "unpacked": f"{ours})",
        "mapped": "SSHOperator.partial(task_id='t', ssh_conn_id='peer', cmd_timeout=None)"
        f".expand(command=['srun true'] * {count})",
    }
    seconds = {}
    with rig.airflow(slots=8) as airflow:
        for name, body in bodies.items():
            run = airflow.start_dag(body)
            while run.state not in ("success", "failed"):
                time.sleep(2)
            tasks = run.tasks()
            print(f"  {name}: {sum(task['state'] != 'success' for task in tasks)} tasks failed")
            seconds[name] = max(epoch(t["end_date"]) for t in tasks) - min(
                epoch(t["start_date"]) for t in tasks
            )
    for name in ("packed", "unpacked"):
        show(
            f"{count:,} short jobs as one array, {name}",
            seconds[name],
            "s",
            mapped_SSHOperator=seconds["mapped"],
        )
