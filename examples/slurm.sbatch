#!/bin/bash
# Trains on 4 nodes of 8 GPUs. First, where lfc and the network are, gather a run of 32 ranks in a
# folder that every node sees:
#
#   lfc train recipe.yaml target=cuda:sm_90 parallel.tp=8 parallel.dp=4 --stage /shared/job
#   sbatch examples/slurm.sbatch /shared/job output=/shared/runs/first
#
#SBATCH --job-name=lfc
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# For ranks on CPUs, add --mpi=pmix.
srun --kill-on-bad-exit=1 lfc-run "$@"
status=$?

# The run saves and exits with 75 before the job's time is up. The same command resumes it.
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
