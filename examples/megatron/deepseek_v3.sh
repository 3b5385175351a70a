#!/usr/bin/env bash
# A model shaped like DeepSeek-V3, laid out for 1024 GPUs: TP=2, PP=16, EP=64.
# It trains in FP8 with Megatron's experts, or with FP8=0 in bf16 with fused experts.
# Run it on every node, or through slurm.sh. Arguments go to Megatron; see common.sh.
source "$(dirname "$0")/common.sh"

# The 1F1B overlap runs one micro-batch's transfers beside another's compute.
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-32}
flags=(
    --num-layers 61
    --hidden-size 7168
    --ffn-hidden-size 18432
    --num-attention-heads 128
    --multi-latent-attention
    --q-lora-rank 1536
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --qk-layernorm
    --norm-epsilon 1e-6
    --rope-type rope
    --no-rope-fusion
    --vocab-size 129280
    --seq-length 4096
    --max-position-embeddings 4096
    --mtp-num-layers 1
    --mtp-loss-scaling-factor 0.1

    --num-experts 256
    --moe-layer-freq '[0]*3+[1]*58'
    --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048
    --moe-router-topk 8
    --moe-router-score-function sigmoid
    --moe-router-num-groups 8
    --moe-router-group-topk 4
    --moe-router-topk-scaling-factor 2.5
    --moe-router-enable-expert-bias
    --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 1e-4

    --tensor-model-parallel-size 2
    --sequence-parallel
    --expert-tensor-parallel-size 1
    --expert-model-parallel-size 64
    --pipeline-model-parallel-size 16
    --pipeline-model-parallel-layout 'Ettt|(tt|)*29m|L'
    --overlap-moe-expert-parallel-comm
    --overlap-grad-reduce
    --overlap-param-gather
    --recompute-granularity selective
    --recompute-modules mla_up_proj moe_act

    --micro-batch-size 1
    --global-batch-size 8192
    --train-iters 100000
    --lr 2.2e-4
    --min-lr 2.2e-5
    --lr-warmup-iters 2000
)
# Fused experts do not delay their weight gradients.
if [[ ${FP8:-1} != 0 ]]; then
    FUSED_EXPERTS=0
    flags+=(--fp8-format e4m3 --fp8-recipe blockwise --delay-wgrad-compute)
fi
train "${flags[@]}" "$@"
