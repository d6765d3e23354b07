#!/usr/bin/env bash
# Serves a model that one node cannot hold, with a rank for each GPU of several. Each node needs
# lockstep and the model at the same paths. If the ranks die, they are started again, twice at most.
#
#   sbatch --nodes=2 --gpus-per-node=4 scripts/slurm/serve-nodes.sbatch MODEL [FLAG of `serve`...]
#   lockstep chat --endpoint-file lockstep-JOB.json    # It appears once the server is ready.
#   scancel --batch --signal=TERM JOB                  # Lets open requests finish; plain scancel does not.
#
# sbatch's own flags override the lines below; without GPUs, each task is a rank. LOCKSTEP names the
# program if it is not on the PATH. The time limit is announced a minute early, to drain.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --output=lockstep-%j.log
#SBATCH --signal=B:TERM@60
set -euo pipefail

# The whole cluster can reach the server, but only you can read its key in the endpoint file.
LOCKSTEP_API_KEY=${LOCKSTEP_API_KEY:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
export LOCKSTEP_API_KEY

exec "${LOCKSTEP:-lockstep}" serve --host 0.0.0.0 --port 0 --max-restarts 2 \
  --endpoint-file "lockstep-$SLURM_JOB_ID.json" "$@"
