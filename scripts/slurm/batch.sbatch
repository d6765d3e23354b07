#!/usr/bin/env bash
# Answers a file of requests, with a rank for each GPU.
#
#   sbatch --gpus-per-node=4 scripts/slurm/batch.sbatch MODEL -i REQUESTS.jsonl -o RESULTS.jsonl [FLAG...]
#
# Results are appended as they finish, so a job that is requeued or submitted again does only what
# is missing. sbatch's own flags override the lines below; without GPUs, each task is a rank.
# LOCKSTEP names the program if it is not on the PATH.
#SBATCH --job-name=lockstep-batch
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --output=lockstep-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
set -euo pipefail

exec "${LOCKSTEP:-lockstep}" batch "$@"
