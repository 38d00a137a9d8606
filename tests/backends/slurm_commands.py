"""Commands for the Slurm test cluster, and accessors for a Slurm step's result."""

import os
import subprocess


def run_slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def run_as_admin(*command):
    sudo = ["sudo", f"SLURM_CONF={os.environ['SLURM_CONF']}"] if os.geteuid() else []
    return run_slurm(*sudo, *command)


def get_task_states(job_id):
    return run_slurm("squeue", "-h", "-r", "-t", "all", "-o", "%T", "-j", job_id).split()


def get_jobs(result):
    return result.metadata["slurm"]["jobs"]


def get_artifact_ids(result, role="data"):
    return [artifact.artifact_id for artifact in result.artifacts(role)]


def create_ssh_resource(**queue):
    from dagster_slurm import SlurmQueueConfig, SlurmResource, SSHConnectionResource

    return SlurmResource(ssh=SSHConnectionResource.from_env(), queue=SlurmQueueConfig(**queue))
