"""The Slurm backends: arrays of tasks that exchange files on a shared filesystem."""
