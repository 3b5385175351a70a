#!/usr/bin/env bash
# Runs one of the model scripts on every node of a Slurm job:
#
#   sbatch --nodes=4 examples/megatron/slurm.sh examples/megatron/mixtral_8x7b.sh [Megatron's flags]
#
#SBATCH --job-name=megatron-ep-layers
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch --nodes=N slurm.sh MODEL_SCRIPT [Megatron's flags]" >&2
    exit 2
fi
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts[0]}
export NUM_NODES=$SLURM_JOB_NUM_NODES
export GPUS_PER_NODE=${SLURM_GPUS_ON_NODE:-8}
srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' bash "$@"
