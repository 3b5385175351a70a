#!/usr/bin/env bash
# A model shaped like Mixtral 8x7B, laid out for 32 GPUs: PP=4, EP=8.
# Run it on every node, or through slurm.sh. Arguments go to Megatron; see common.sh.
source "$(dirname "$0")/common.sh"

export CUDA_DEVICE_MAX_CONNECTIONS=1
flags=(
    --num-layers 32
    --hidden-size 4096
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --ffn-hidden-size 14336
    --vocab-size 32000
    --seq-length 4096
    --max-position-embeddings 32768
    --rotary-base 1000000

    --num-experts 8
    --moe-router-topk 2
    --moe-aux-loss-coeff 0.01

    --expert-model-parallel-size 8
    --pipeline-model-parallel-size 4
    --num-layers-per-virtual-pipeline-stage 2
    --overlap-grad-reduce
    --overlap-param-gather

    --micro-batch-size 1
    --global-batch-size 256
    --train-iters 100000
    --lr 1e-4
    --min-lr 1e-5
    --lr-warmup-iters 500
)
train "${flags[@]}" "$@"
