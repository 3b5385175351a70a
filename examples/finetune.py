"""Fine-tune a transformers mixture-of-experts model on a text, with TRL and expert parallelism.

    torchrun --nproc-per-node 8 examples/finetune.py allenai/OLMoE-1B-7B-0924 \\
        --data my_text.txt --output tuned/ --ep-size 4 --lora

What trains is float32, and a GPU computes in bfloat16. Stock transformers or PEFT loads the output.
"""

import math

import torch
from datasets import Dataset
from job import RunError, main, make_writable_folder, new_parser, number, path
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.distributed import DistributedConfig
from trl import SFTConfig, SFTTrainer

import ep_layers.integrations.transformers  # noqa: F401  (it registers "ep_layers")

MAX_BYTES = 2**27  # every rank tokenises the whole text
PIECE = 2**16  # characters that are tokenised at a time, rounded up to a whole line
MODEL_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "tokenizer*.json")
EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


def parse_arguments(argv=None):
    parser = new_parser(__doc__)
    add, count = parser.add_argument, {"type": number(int, 1), "metavar": "N"}
    add("model", help="a folder or a name on the Hub, with a tokenizer")
    add("--data", type=path, required=True, metavar="FILE", help="UTF-8 text")
    add("--output", type=path, required=True, metavar="FOLDER", help="with no model in it")
    add("--lora", action="store_true", help="train adapters on the experts and linear layers")
    add("--steps", default=100, help="optimizer steps (100)", **count)
    add("--batch-size", help="sequences in a step, over all ranks (one for each)", **count)
    add("--seq-len", type=number(int, 2), default=1024, metavar="N", help="tokens (1024)")
    add("--lr", type=number(float, 0), metavar="N", help="learning rate (1e-5, or 2e-4 for LoRA)")
    add("--ep-size", help="ranks that share the experts (all)", **count)
    add("--plain", action="store_true", help="use transformers' own experts, to compare")
    return parser.parse_args(argv)


def read_sequences(args):
    """The tokenizer, and the text's tokens in rows of --seq-len."""
    name = repr(str(args.data))
    if (size := args.data.stat().st_size) > MAX_BYTES or not args.data.is_file():
        raise RunError(f"{name} ({size} bytes) must be a file of at most {MAX_BYTES} bytes")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise RunError(f"cannot load a tokenizer from {args.model!r}: {cause}") from None
    pieces = [torch.zeros(0, dtype=torch.long)]
    try:
        with args.data.open(encoding="utf-8-sig") as file:
            while text := "".join(file.readlines(PIECE)):
                ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
                pieces.append(torch.tensor(ids, dtype=torch.long))
    except UnicodeDecodeError:
        raise RunError(f"{name} is not UTF-8 text") from None
    if len(tokens := torch.cat(pieces)) < args.seq_len:
        raise RunError(f"{name} gives {len(tokens)} tokens, but --seq-len is {args.seq_len}")
    return tokenizer, tokens.unfold(0, args.seq_len, args.seq_len)


def check_arguments(job, args):
    """Find out before training whether it can work, and would replace no model."""
    if job.size % args.ep_size:
        raise RunError(f"--ep-size is {args.ep_size}, but must divide the {job.size} ranks")
    if args.batch_size % job.size:
        raise RunError(f"--batch-size is {args.batch_size}, but {job.size} ranks must divide it")
    if args.plain and args.lora and job.size > 1:
        raise RunError("--plain cannot train LoRA on split experts; run it in one process")
    make_writable_folder(args.output)
    if found := [file.name for pattern in MODEL_FILES for file in args.output.glob(pattern)]:
        raise RunError(f"{str(args.output)!r} holds a model's {found[0]!r}; name another --output")


def run(job, args):
    args.ep_size, args.batch_size = args.ep_size or job.size, args.batch_size or job.size
    with job.together():
        check_arguments(job, args)
        tokenizer, sequences = read_sequences(args)
    data, on_gpu = Dataset.from_dict({"input_ids": sequences.numpy()}), job.device.type == "cuda"

    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=torch.bfloat16 if args.lora and on_gpu else torch.float32,
        experts_implementation=None if args.plain else "ep_layers",  # for an --ep-size of 1
        distributed_config=DistributedConfig(
            fsdp_size=job.size,
            ep_size=args.ep_size,
            ep_implementation="all_to_all" if args.plain else "ep_layers",
        ),
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=16,
        lora_alpha=32,
        target_modules="all-linear",
        target_parameters=EXPERTS,
    )
    settings = SFTConfig(
        args.output,
        max_steps=args.steps,
        learning_rate=(2e-4 if args.lora else 1e-5) if args.lr is None else args.lr,
        per_device_train_batch_size=args.batch_size // job.size,
        per_device_eval_batch_size=args.batch_size // job.size,
        max_length=None,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        save_strategy="no",
    )
    set_seed(0)
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=data,
        eval_dataset=data.take(min(len(data), 4 * args.batch_size)),
        processing_class=tokenizer,
        peft_config=lora if args.lora else None,
    )
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    if not math.isfinite(last := trainer.evaluate()["eval_loss"]):
        raise RunError(f"the loss is {last} after step {args.steps}; lower --lr")
    trainer.save_model()
    job.say(f"loss: {first:.4f} at first, {last:.4f} at last")
    job.say(f"saved to {str(args.output)!r}")


if __name__ == "__main__":
    main(run, parse_arguments())
