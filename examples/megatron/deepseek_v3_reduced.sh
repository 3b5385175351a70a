#!/usr/bin/env bash
# deepseek_v3.sh made small enough for four ranks that share one GPU:
# TP=2, PP=2 with two virtual stages, EP=2. Arguments go to Megatron; see common.sh.
source "$(dirname "$0")/common.sh"

use_sample_text
# At this size the host sets the pace, so FP8 is off unless you give FP8=1.
export DATA shared_ranks=4 FP8=${FP8:-0}
# Ranks that share a GPU also share its work queues.
export CUDA_DEVICE_MAX_CONNECTIONS=2
flags=(
    --num-layers 4
    --hidden-size 512
    --ffn-hidden-size 1024
    --num-attention-heads 4
    --q-lora-rank 256
    --kv-lora-rank 256
    --vocab-size 257
    --seq-length 256
    --max-position-embeddings 256

    --num-experts 32
    --moe-layer-freq '[0]+[1]*3'
    --moe-ffn-hidden-size 256
    --moe-shared-expert-intermediate-size 256

    --expert-model-parallel-size 2
    --pipeline-model-parallel-size 2
    --pipeline-model-parallel-layout 'Et|t|tt|mL'

    --micro-batch-size 2
    --global-batch-size 8
    --train-iters 20
    --lr 1e-3
    --lr-warmup-iters 2
    --split 90,10,0
    --eval-iters 1
    --log-interval 1
    --num-workers 0
)
"$here/deepseek_v3.sh" "${flags[@]}" "$@"
