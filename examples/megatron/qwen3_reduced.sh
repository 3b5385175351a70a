#!/usr/bin/env bash
# qwen3_30b_a3b.sh with its widths, but two layers of 64 experts, for four ranks that share one GPU.
# Arguments go to Megatron; see common.sh.
source "$(dirname "$0")/common.sh"

use_sample_text
export DATA shared_ranks=4 PIPELINE=0
flags=(
    --num-layers 2
    --vocab-size 257
    --seq-length 2048
    --num-experts 64
    --expert-model-parallel-size 4

    --global-batch-size 16
    --train-iters 20
    --lr 3e-4
    --lr-warmup-iters 2
    --split 90,10,0
    --eval-iters 1
    --log-interval 1
    --num-workers 0
)
"$here/qwen3_30b_a3b.sh" "${flags[@]}" "$@"
