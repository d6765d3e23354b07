#!/usr/bin/env bash
# Serves a model on one node, with a rank for each GPU.
#
#   sbatch --gpus-per-node=4 scripts/slurm/serve-one-node.sbatch MODEL [FLAG of `lockstep serve`...]
#   lockstep chat --endpoint-file lockstep-JOB.json    # It appears once the server is ready.
#   scancel JOB                                        # Open requests finish first.
#
# sbatch's own flags override the lines below; without GPUs, each task is a rank. LOCKSTEP names the
# program if it is not on the PATH. The time limit is announced a minute early, to drain.
#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --output=lockstep-%j.log
#SBATCH --signal=B:TERM@60
set -euo pipefail

# The whole cluster can reach the server, but only you can read its key in the endpoint file.
LOCKSTEP_API_KEY=${LOCKSTEP_API_KEY:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
export LOCKSTEP_API_KEY

# scancel signals every process, and srun would answer by killing the ranks.
exec "${LOCKSTEP:-lockstep}" serve --launcher mpirun --host 0.0.0.0 --port 0 \
  --endpoint-file "lockstep-$SLURM_JOB_ID.json" "$@"
