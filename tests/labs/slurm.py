"""A real two-node SLURM with accounting and memory limits, behind a real sshd."""

import os
import re
import secrets
import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.labs.base import Lab, end, free_port, is_alive, require, run_command, unavailable, wait_until
from tests.labs.sshd import SshLab

CGROUPS = Path("/sys/fs/cgroup")
NODE_CPUS = 32
NODE_MEMORY_MB = 32000


def _lines(settings):
    return "".join(f"{name}={value}\n" for name, value in settings.items())


class SlurmLab(Lab):
    """Keyword arguments are slurm.conf settings, such as ``MinJobAge=2``.

    Partitions: ``main``; ``parked``, whose jobs stay pending; ``preemptible``, whose jobs give way to those
    of ``urgent``. Each node claims 32 CPUs, 32,000 MB and four ``gpu:a100``, whatever the machine has.
    ``ssh`` is the login node, and its user has the account ``lab``.
    """

    # SLURM listens on whatever address the machine's name has.
    hostname = "localhost"

    def __init__(self, **settings):
        self._overrides = settings
        self._daemons = {}
        self.ssh = None

    def run(self, *argv, **options):
        """Run a command as SLURM's administrator and return its output."""
        return run_command(*argv, env=self.env, cwd=self.folder, **options)

    def connection(self, **extras):
        return self.ssh.connection(**{"scheduler": "slurm", **extras})

    def live_jobs(self):
        """The ids of the jobs that have not ended. An array is listed once."""
        return sorted(set(self.run("squeue", "--noheader", "--all", "--format=%F").split()), key=int)

    def cancel_all(self):
        self.run("scancel", f"--user={self.user}")
        wait_until(lambda: not self.live_jobs(), "the queue to empty")

    def requests(self):
        """How many requests of each type the login user has sent to the controller. Subtract two readings."""
        # sdiag counts by type or by user, but not by both.
        pattern = rf"Processing RPC: (\w+) from UID={self.ssh.uid}\b"
        return Counter(re.findall(pattern, self.daemon_log("slurmctld")))

    def add_account(self, **limits):
        """Give the login user a new account with limits such as ``MaxSubmitJobs=2``, and return its name."""
        name = f"account{secrets.token_hex(3)}"
        self._add_account(name, *_lines(limits).split())
        trial = f"sbatch --test-only --account={name} --wrap=true 2>&1"
        wait_until(lambda: "Invalid account" not in self.ssh.run(trial, check=False), f"the account {name}")
        return name

    def preempt(self, job_id):
        """Take the node of a job that runs in ``preemptible``, for a moment."""
        node = self.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%N").strip()
        self.ssh.run(f"sbatch -p urgent -w {node} -c {NODE_CPUS} -o /dev/null --wrap true")

    @contextmanager
    def shim(self, name, script):
        """Stand a bash script in for a command on the login's PATH. The real one is ``/usr/bin/<name>``."""
        draft = self.bin / f".{name}"
        draft.write_text(f"#!/bin/bash\n{script}\n")
        draft.chmod(0o755)
        path = draft.rename(self.bin / name)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def configured(self, **settings):
        """Change slurm.conf for the length of a ``with`` block."""
        try:
            self._write_slurm_conf(settings)
            self.run("scontrol", "reconfigure")
            yield
        finally:
            self._write_slurm_conf({})
            self.run("scontrol", "reconfigure")

    def stop_controller(self):
        self._stop("slurmctld")

    def start_controller(self):
        self._start("slurmctld", ["slurmctld", "-D"], lambda: self._accepts("slurmctld"))
        wait_until(lambda: "UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def stop_accounting(self):
        self._stop("slurmdbd")

    def start_accounting(self):
        """Also wait until the controller has handed over the records that it kept meanwhile."""
        self._start("slurmdbd", ["slurmdbd", "-D"], lambda: self._accepts("slurmdbd"))
        if "slurmctld" in self._daemons and is_alive(self._daemons["slurmctld"]):
            wait_until(lambda: "DBD Agent queue size: 0" in self.run("sdiag"), "accounting to catch up")

    def stop_node(self, node):
        """
        Fail a node: its daemons and jobs die, and the controller marks it down, which ends or requeues its
        jobs.
        """
        self._stop(node, signal.SIGKILL)
        # A step's daemon that lived on would report its job as failed, which a dead node cannot.
        running = self._processes_on(node)
        end([process for process in running if process.info["name"] == "slurmstepd"])
        end(running)
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=stopped")

    def _processes_on(self, node):
        tops = [*CGROUPS.glob(f"*/slurm_{node}"), *CGROUPS.glob(f"*/{node}_slurmstepd.scope")]
        pids = {
            int(pid) for top in tops for file in top.rglob("cgroup.procs") for pid in file.read_text().split()
        }
        return [process for process in psutil.process_iter(["name"]) if process.pid in pids]

    def start_node(self, node):
        # -c kills whatever the node's jobs left running, as a reboot would.
        self._start(node, ["slurmd", "-D", "-c", "-N", node], lambda: self._accepts(node))
        wait_until(
            lambda: self.run("sinfo", "-h", "-n", node, "-p", "main", "-o", "%t").strip() in ("idle", "mix"),
            lambda: f"node {node}, whose log ends:\n{self.daemon_log(node)[-3000:]}",
        )

    def close(self):
        super().close()
        if self.ssh:
            self.ssh.close()

    def _start(self, name, argv, ready):
        if name not in self._daemons or not is_alive(self._daemons[name]):
            self._daemons[name] = self.spawn(name, *argv)
            self.wait_for_daemon(name, self._daemons[name], ready)

    def _stop(self, name, number=signal.SIGTERM):
        end([self._daemons[name]], number)

    def _accepts(self, name):
        sockets = self._daemons[name].net_connections("tcp")
        return any(one.status == "LISTEN" and one.laddr.port == self._ports[name] for one in sockets)

    def _add_account(self, name, *limits):
        self.run("sacctmgr", "--immediate", "add", "account", name)
        self.run("sacctmgr", "--immediate", "add", "user", self.user, f"Account={name}", *limits)

    def _check_requirements(self):
        require("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", root=True)
        self._cgroup_version = 2 if (CGROUPS / "cgroup.controllers").exists() else 1
        if not os.access(CGROUPS if self._cgroup_version == 2 else CGROUPS / "memory", os.W_OK):
            unavailable("SLURM needs to write under /sys/fs/cgroup: in a container, make it privileged")

    def _set_up(self):
        self.cluster = f"lab{secrets.token_hex(3)}"
        self.nodes = [f"{self.cluster}a", f"{self.cluster}b"]
        self._ports = {name: free_port() for name in ("slurmdbd", "slurmctld", *self.nodes)}
        self.env["SLURM_CONF"] = str(self.folder / "slurm.conf")
        self.at_exit(Path(__file__).with_name("remove-cgroups.sh"), *self.nodes)
        self.ssh = SshLab(env={"SLURM_CONF": self.env["SLURM_CONF"]}, hostname=self.hostname).open()
        self.user, self.bin = self.ssh.user, self.ssh.bin

        self._write_slurm_conf({})
        self._write_other_confs()
        self._start_munge()
        self._start_database()
        self.start_accounting()
        self.run("sacctmgr", "--immediate", "add", "cluster", self.cluster)
        self._add_account("lab")
        self.start_controller()
        for node in self.nodes:
            self.start_node(node)

    def _start_munge(self):
        self.run("mungekey", "--create", f"--keyfile={self.folder}/munge.key")
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "seed", "pid")]
        argv = ["munged", "--foreground", "--force", f"--socket={self._munge_socket}", *files]
        self._start("munged", argv, self._munge_socket.exists)

    def _start_database(self):
        data = self.folder / "db"
        options = [
            *("--no-defaults", "--user=root", f"--datadir={data}", "--debug-no-sync"),
            *(
                "--innodb-flush-log-at-trx-commit=0",
                "--innodb-log-file-size=16M",
                "--innodb-file-per-table=0",
            ),
        ]
        self.run("mariadb-install-db", *options, "--skip-test-db", "--skip-name-resolve")
        argv = ["mariadbd", *options, "--skip-networking", f"--socket={data}/socket"]
        self.env["MYSQL_UNIX_PORT"] = f"{data}/socket"  # where slurmdbd looks
        self._start("mariadb", argv, lambda: "ready for connections" in self.daemon_log("mariadb"))

    @property
    def _munge_socket(self):
        return self.folder / "munge.socket"

    def _common_settings(self):
        return {
            "AuthType": "auth/munge",
            "AuthInfo": f"socket={self._munge_socket}",
            "SlurmUser": "root",
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        }

    def _write_slurm_conf(self, changes):
        settings = {
            **self._common_settings(),
            "ClusterName": self.cluster,
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": self._ports["slurmctld"],
            "SlurmctldPidFile": self.folder / "slurmctld.pid",
            "SlurmctldDebug": "debug2",  # logs each request with its user
            "StateSaveLocation": self.folder / "state",
            "SlurmdPidFile": self.folder / "%n.pid",
            "SlurmdSpoolDir": self.folder / "spool-%n",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "MailProg": "/bin/true",
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": self._ports["slurmdbd"],
            "AccountingStoragePass": self._munge_socket,
            "AccountingStorageEnforce": "associations,limits,qos",
            "AccountingStorageTRES": "gres/gpu",
            "JobAcctGatherType": "jobacct_gather/cgroup",
            "ProctrackType": "proctrack/cgroup",
            "TaskPlugin": "task/cgroup",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "GresTypes": "gpu",
            "DefMemPerCPU": 200,
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
            "KillWait": 5,
            "MaxJobCount": 50000,
            **self._overrides,
            **changes,
        }
        hardware = f"CPUs={NODE_CPUS} RealMemory={NODE_MEMORY_MB} TmpDisk=10000 Gres=gpu:a100:4"
        nodes = "".join(
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={self._ports[node]} {hardware}\n"
            for node in self.nodes
        )
        partitions = (
            "PartitionName=main Nodes=ALL PreemptMode=OFF Default=YES\n"
            "PartitionName=parked Nodes=ALL PreemptMode=OFF State=DOWN\n"
            "PartitionName=preemptible Nodes=ALL PreemptMode=REQUEUE\n"
            "PartitionName=urgent Nodes=ALL PreemptMode=OFF PriorityTier=2\n"
        )
        draft = self.folder / "slurm.conf.new"
        draft.write_text(_lines(settings) + nodes + partitions)
        draft.replace(self.env["SLURM_CONF"])

    def _write_other_confs(self):
        accounting = {
            **self._common_settings(),
            "DbdHost": "localhost",
            "DbdAddr": "127.0.0.1",
            "DbdPort": self._ports["slurmdbd"],
            "PidFile": self.folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            "StorageUser": "root",
        }
        (self.folder / "slurmdbd.conf").touch(0o600)
        (self.folder / "slurmdbd.conf").write_text(_lines(accounting))

        cgroups = {
            "CgroupPlugin": f"cgroup/v{self._cgroup_version}",
            "ConstrainRAMSpace": "yes",
            "ConstrainSwapSpace": "yes",
        }
        if self._cgroup_version == 2:
            cgroups["IgnoreSystemd"] = "yes"
            (CGROUPS / "system.slice").mkdir(exist_ok=True)
        (self.folder / "cgroup.conf").write_text(_lines(cgroups))

        for index in range(4):
            (self.folder / f"gpu{index}").symlink_to(os.devnull)
        (self.folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={self.folder}/gpu[0-3]\n")
