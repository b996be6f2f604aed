"""Uploads and downloads beside tar over ssh. Both sides are logged in already."""

import asyncio
import json
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.rig import show, timed
from tests.faults.driver import WORKER_FILES, read_access
from tests.labs.base import free_port

ROUNDS = 3


def _relay(port, target, delay):
    async def carry(reader, writer):
        loop = asyncio.get_running_loop()
        while data := await reader.read(1 << 18):
            loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


@contextmanager
def round_trip_of(seconds, target):
    port = free_port()
    relay = multiprocessing.Process(target=_relay, args=(port, target, seconds / 2), daemon=True)
    relay.start()
    time.sleep(0.5)
    try:
        yield port
    finally:
        relay.kill()


def transfers(rig):
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        small.mkdir()
        large.mkdir()
        for number in range(count := rig.scaled(2000)):
            (small / f"{number}.dat").write_bytes(os.urandom(4096))
        with (large / "one").open("wb") as file:
            for _ in range(megabytes := rig.scaled(1024)):
                file.write(os.urandom(1 << 20))
        with round_trip_of(0.02, rig.slurm.ssh.port) as port:
            _compare(rig, port, small, f"{count:,} files of 4 kB, 20 ms round trip")
        _compare(rig, rig.slurm.ssh.port, large, f"one file of {megabytes:,} MB")


def _compare(rig, port, source, what):
    lab, back = rig.slurm.ssh, source.with_name("back")
    there = lab.home / "there"
    options = f"-o ControlPath={source}.socket -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no"
    ssh = f"ssh -q {options} -i {lab.key_file} -p {port} {lab.user}@127.0.0.1"

    def shell(command):
        subprocess.run(command, shell=True, check=True)

    def both_ways(up, down):
        seconds = timed(up), timed(down)
        assert len(os.listdir(back)) == len(os.listdir(source))
        shutil.rmtree(there)
        shutil.rmtree(back)
        return seconds

    shell(f"{ssh} -M -f -N")
    with read_access(json.dumps(json.loads(rig.slurm.connection()) | {"port": port})).open() as backend:
        assert backend.work_dir
        ours = (
            lambda: backend.put(WORKER_FILES.read(str(source), str(there)), fresh=str(there)),
            lambda: WORKER_FILES.write(backend.get([str(there)]), [str(back)]),
        )
        theirs = (
            lambda: shell(f"tar -C {source} -c . | {ssh} 'mkdir {there} && tar -C {there} -x'"),
            lambda: shell(f"mkdir {back} && {ssh} tar -C {there} -c . | tar -C {back} -x"),
        )
        rounds = [(*both_ways(*ours), *both_ways(*theirs)) for _ in range(ROUNDS)]
        tracemalloc.start()
        both_ways(*ours)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    shell(f"{ssh} -O exit")
    our_up, our_down, tar_up, tar_down = map(median, zip(*rounds, strict=True))
    show(f"{what}, up", our_up, "s", tar_over_ssh=tar_up)
    show(f"{what}, down", our_down, "s", tar_over_ssh=tar_down)
    show(f"{what}, most memory allocated", peak / 1e6, "MB")
