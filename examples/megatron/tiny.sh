#!/usr/bin/env bash
# Trains a small MoE model on real text at EP=4, with four ranks sharing one GPU.
# Arguments go to Megatron; common.sh lists the variables.
source "$(dirname "$0")/common.sh"

shared_ranks=${RANKS:-4}
use_sample_text
flags=(
    --num-layers 2
    --hidden-size 256
    --num-attention-heads 4
    --ffn-hidden-size 512
    --vocab-size 257
    --seq-length 128
    --max-position-embeddings 128

    --num-experts 8
    --moe-router-topk 2
    --moe-aux-loss-coeff 0.01
    --expert-model-parallel-size "$shared_ranks"

    --micro-batch-size 8
    --train-iters 100
    --lr 1e-3
    --min-lr 1e-4
    --lr-warmup-iters 10
    --split 90,10,0
    --eval-iters 2
    --num-workers 0
)
if ! has_module transformer_engine; then
    flags+=(
        --transformer-impl local
        --no-persist-layer-norm
        --no-masked-softmax-fusion
        --no-rope-fusion
    )
fi
train "${flags[@]}" "$@"
