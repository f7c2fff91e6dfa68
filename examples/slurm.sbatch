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

# Before the job's time is up, the run saves and exits with 75. That must not count as a bad exit,
# or Slurm would kill the slower ranks and report their signal instead.
export UNFINISHED=$SLURM_SUBMIT_DIR/.unfinished-$SLURM_JOB_ID
task='trap : TERM; lfc-run "$@"; status=$?; ((status == 75)) || exit $status; touch "$UNFINISHED"'

# For ranks on CPUs, add --mpi=pmix.
srun --kill-on-bad-exit=1 bash -c "$task" task "$@" || exit

# The same command resumes the run.
if rm "$UNFINISHED" 2>/dev/null; then
  scontrol requeue "$SLURM_JOB_ID"
fi
