"""A real Slurm of a few nodes on this machine's loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.processes import clean_environment, free_ports, wait_until

CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.sock,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
{nodes}
PartitionName=p Nodes=ALL Default=YES State=UP
"""

NODE = "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=8 RealMemory=65536"

SITE_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf")


class Slurm:
    def __init__(self, conf):
        # Ranks under a bare srun keep their secret in the home folder.
        self.environment = clean_environment(SLURM_CONF=conf, HOME=conf.parent)
        self.node_daemons = {}

    def run(self, *command, **options):
        return subprocess.run(
            list(map(str, command)),
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )

    def submit(self, script, *arguments, options=()):
        """Returns the job's id. Its log is beside the script."""
        result = self.run("sbatch", "--parsable", *options, script, *arguments, cwd=script.parent)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def wait(self, job, patience=120):
        """Returns the state in which the job ends."""
        query = ("squeue", "--noheader", "--states=COMPLETED,FAILED,CANCELLED", "--format=%T", "--jobs", job)
        return wait_until(lambda: self.run(*query).stdout.strip(), patience)


@contextlib.contextmanager
def start_slurm(node_count=2):
    path = f"{os.environ['PATH']}:/usr/sbin"
    tools = {
        name: shutil.which(name, path=path)
        for name in ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
    }
    if missing := [name for name, found in tools.items() if not found]:
        pytest.skip(f"needs Slurm: {', '.join(missing)} not found")
    if os.geteuid() != 0:
        pytest.skip("only root can start Slurm")
    # A second slurmd would share the first one's control groups.
    if "SLURM_CONF" in os.environ or any(map(os.path.exists, SITE_CONFIGURATIONS)):
        pytest.skip("this machine belongs to a Slurm cluster already")

    with contextlib.ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", ignore_cleanup_errors=True))
        )
        conf = folder / "slurm.conf"
        host, (port, *ports) = socket.gethostname().split(".")[0], free_ports(1 + node_count)
        names = [f"n{number + 1}" for number in range(node_count)]
        nodes = [NODE.format(name=name, host=host, port=own) for name, own in zip(names, ports, strict=True)]
        conf.write_text(CONF.format(host=host, folder=folder, port=port, nodes="\n".join(nodes)))
        slurm = Slurm(conf)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(name, *arguments):
            daemon = subprocess.Popen(
                [tools[name], *arguments], env=slurm.environment, stdout=log, stderr=log, cwd=folder
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.send_signal, signal.SIGKILL)
            return daemon

        subprocess.run([tools["mungekey"], "--keyfile", folder / "munge.key"], check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        daemons = [start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)]
        wait_until(lambda: (folder / "munge.sock").exists() or daemons[0].poll() is not None)
        daemons.append(start("slurmctld", "-D"))
        slurm.node_daemons = {name: start("slurmd", "-D", "-N", name) for name in names}
        daemons += slurm.node_daemons.values()

        def is_up():
            if any(daemon.poll() is not None for daemon in daemons):
                pytest.skip(f"Slurm cannot start here: {(folder / 'daemons.log').read_text()[-500:]}")
            return (
                slurm.run("sinfo", "--noheader", "--Node", "--format=%t").stdout.split()
                == ["idle"] * node_count
            )

        wait_until(is_up)
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--partition=p")
            for name, daemon in slurm.node_daemons.items():
                if daemon.poll() is not None:
                    slurm.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=lost")
            wait_until(lambda: not slurm.run("squeue", "--noheader").stdout)
