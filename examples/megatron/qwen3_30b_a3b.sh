#!/usr/bin/env bash
# A model shaped like Qwen3-30B-A3B, laid out for 16 GPUs: PP=2, EP=8. PIPELINE=0 gives PP=1.
# Run it on every node, or through slurm.sh. Arguments go to Megatron; see common.sh.
source "$(dirname "$0")/common.sh"

export CUDA_DEVICE_MAX_CONNECTIONS=1
flags=(
    --num-layers 48
    --hidden-size 2048
    --num-attention-heads 32
    --kv-channels 128
    --group-query-attention
    --num-query-groups 4
    --qk-layernorm
    --norm-epsilon 1e-6
    --ffn-hidden-size 6144
    --vocab-size 151936
    --seq-length 4096
    --max-position-embeddings 40960
    --rotary-base 1000000

    --num-experts 128
    --moe-ffn-hidden-size 768
    --moe-router-topk 8
    --moe-aux-loss-coeff 0.001
    --moe-router-fusion

    --expert-model-parallel-size 8
    --overlap-grad-reduce
    --overlap-param-gather
    --recompute-granularity selective
    --recompute-modules moe_act layernorm

    --micro-batch-size 1
    --global-batch-size 256
    --train-iters 100000
    --lr 1.2e-4
    --min-lr 1.2e-5
    --lr-warmup-iters 500
)
if [[ ${PIPELINE:-1} != 0 ]]; then
    flags+=(--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4)
fi
train "${flags[@]}" "$@"
