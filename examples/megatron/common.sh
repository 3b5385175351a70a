# Sourced by the scripts beside it, which call `train` with Megatron's flags.
#
#   EP_LAYERS=0        use Megatron's own dispatcher and experts
#   FUSED_EXPERTS=0    use Megatron's own experts
#   DATA, TOKENIZER    an indexed data set's prefix and its Hugging Face tokenizer; unset: mock data
#   CHECKPOINTS        a directory to save to and resume from
#   GPUS_PER_NODE, NUM_NODES, NODE_RANK, MASTER_ADDR, MASTER_PORT    for torchrun
#   LAUNCHER           a command to run in torchrun's place
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python3}

has_module() {
    "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1"
}

train() {
    local launcher flags=()
    if [[ -n ${LAUNCHER:-} ]]; then
        read -ra launcher <<<"$LAUNCHER"
    elif [[ -n ${shared_ranks:-} ]]; then
        launcher=("$python" -m ep_layers.tools launch --ranks "$shared_ranks")
    else
        launcher=(
            "$python" -m torch.distributed.run
            --nproc-per-node "${GPUS_PER_NODE:-8}"
            --nnodes "${NUM_NODES:-1}"
            --node-rank "${NODE_RANK:-0}"
            --master-addr "${MASTER_ADDR:-localhost}"
            --master-port "${MASTER_PORT:-29500}"
        )
    fi
    if [[ ${EP_LAYERS:-1} != 0 ]]; then
        flags+=(--moe-ep-layers)
        if [[ ${FUSED_EXPERTS:-1} != 0 ]]; then
            flags+=(--moe-ep-layers-fused-experts)
        fi
    fi
    if [[ -n ${DATA:-} ]]; then
        flags+=(--data-path "$DATA")
    else
        flags+=(--mock-data)
    fi
    if [[ -n ${TOKENIZER:-} ]]; then
        flags+=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER")
    else
        flags+=(--tokenizer-type NullTokenizer)
    fi
    if [[ -n ${CHECKPOINTS:-} ]]; then
        flags+=(--save "$CHECKPOINTS" --load "$CHECKPOINTS" --save-interval 1000)
    fi
    if ! has_module fused_weight_gradient_mlp_cuda; then # from Apex
        flags+=(--no-gradient-accumulation-fusion)
    fi
    flags+=(
        --bf16
        --swiglu
        --normalization RMSNorm
        --position-embedding-type rope
        --disable-bias-linear
        --untie-embeddings-and-output-weights
        --attention-dropout 0
        --hidden-dropout 0
        --moe-token-dispatcher-type alltoall
        --moe-router-dtype fp32
        --use-distributed-optimizer
        --lr-decay-style cosine
        --weight-decay 0.1
        --split 99,1,0
        --no-create-attention-mask-in-dataloader
        --log-interval 10
        --eval-interval 1000
        --eval-iters 10
    )
    # Of two values for one flag, the later counts.
    "${launcher[@]}" "$here/pretrain.py" "${flags[@]}" "$@"
}

# Sets DATA to real text, tokenised on first use, unless the caller has set it.
use_sample_text() {
    if [[ -z ${DATA:-} ]]; then
        DATA=${XDG_CACHE_HOME:-$HOME/.cache}/ep_layers/megatron/python_reference
        [[ -e $DATA.idx ]] || "$python" "$here/prepare_data.py" "$DATA"
    fi
}
