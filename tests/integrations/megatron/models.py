"""Small Megatron layers and models, and one training step of them. Imported on the ranks only."""

import contextlib
import dataclasses
import zlib
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core import activations, num_microbatches_calculator, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, cuda_graphs
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from ep_layers.integrations.megatron import EPLayersConfig
from tests.integrations.megatron.world import has_engine, megatron_version

VOCABULARY = 128
MICRO_BATCH = 2
NUM_MICRO_BATCHES = 2


@dataclasses.dataclass
class Config(EPLayersConfig, TransformerConfig):
    pass


def uses_engine(env):
    return env.device.type == "cuda" and has_engine()


def sequence_length(env):
    return 128 if env.device.type == "cuda" else 16


def our_options(env):
    # Few SMs, so that other jobs fit on a shared GPU.
    return {"transport": env.transport, "num_sms": 4, "timeout": 30}


def make_config(env, layout, *, ours=False, **settings):
    """With `ours`, layers built from the config use ep_layers."""
    on_gpu = env.device.type == "cuda"
    bf16 = settings.pop("bf16", on_gpu)
    dtype = torch.bfloat16 if bf16 else torch.float32
    hidden = 256 if on_gpu else 32
    defaults = {
        **layout.sizes,
        "num_layers": 2 * layout.pp,
        "hidden_size": hidden,
        "num_attention_heads": 4,
        "ffn_hidden_size": hidden,
        "moe_ffn_hidden_size": hidden,
        "num_moe_experts": 8,
        "moe_router_topk": 2,
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": 0.01,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": uses_engine(env),
        "transformer_impl": "transformer_engine" if uses_engine(env) else "local",
        "attention_backend": AttnBackend.unfused,
        "sequence_parallel": layout.tp > 1,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "gradient_accumulation_fusion": False,
        "use_cpu_initialization": not on_gpu,
        "perform_initialization": False,
        "bf16": bf16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "batch_p2p_comm": False,
        "overlap_p2p_comm": bool(layout.vpp),
    }
    if "attention_backend" in settings:
        settings["attention_backend"] = AttnBackend[settings["attention_backend"]]
    if isinstance(name := settings.get("activation_func"), str):
        settings["activation_func"] = getattr(activations, name)
    if ours:
        defaults["moe_ep_layers"] = True
        defaults |= {f"moe_ep_layers_{name}": value for name, value in our_options(env).items()}
    _reset_globals(env, graphs=settings.get("cuda_graph_impl", "none") != "none")
    return Config(**defaults | settings)


def _reset_globals(env, graphs):
    """Megatron expects one model in a process."""
    tensor_parallel.random.initialize_rng_tracker(graphs, False, graphs, force_reset=True)
    tensor_parallel.model_parallel_cuda_manual_seed(1, graphs, False, graphs)
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1, device=env.device))
    if uses_engine(env):
        from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

        FP8GlobalStateManager.reset()
    if megatron_version() < (0, 21):
        moe_utils.get_moe_layer_wise_logging_tracker().clear()
    else:
        moe_utils.get_moe_metrics_tracker().metrics.clear()


def random(*shape, seed):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return torch.randn(*shape, generator=generator)


@torch.no_grad()
def randomise(module, seed=0):
    """Gives every expert and every shard its own weights, and replicas the same."""
    for name, parameter in module.named_parameters():
        if "experts." in name and "shared_experts." not in name:
            shard = parallel_state.get_expert_tensor_and_model_parallel_rank()
        elif getattr(parameter, "tensor_model_parallel", False):
            shard = parallel_state.get_tensor_model_parallel_rank()
        else:
            shard = 0
        values = random(*parameter.shape, seed=(name, shard, seed))
        if parameter.dim() == 1:
            parameter.copy_(values * 0.1 + ("norm" in name))
        else:
            parameter.copy_(values * parameter.shape[-1] ** -0.5)
    for name, buffer in module.named_buffers():
        if name.endswith("expert_bias"):
            buffer.copy_(random(*buffer.shape, seed=name) * 0.1)


@torch.no_grad()
def settle_routes(model, config):
    """Lets a token's id decide its routes, so that the rounding of 16 bits cannot change them.

    The first E channels of its embedding name its experts, and the routers mostly read those.
    They must still stand out after four layers with shared experts.
    """
    num_experts = config.num_moe_experts
    for name, parameter in model.named_parameters():
        if name.endswith("word_embeddings.weight"):
            chosen = random(len(parameter), num_experts, seed="routes").topk(config.moe_router_topk)
            parameter.scatter_(1, chosen.indices.to(parameter.device), 32)
        elif name.endswith(("router.weight", "eh_proj.weight")):
            parameter.mul_(0.3).diagonal().add_(1)


def moe_layers(*modules):
    return [each for module in modules for each in module.modules() if isinstance(each, MoELayer)]


def make_layer(env, config):
    spec = get_moe_module_spec(uses_engine(env), config.num_moe_experts, config.moe_grouped_gemm)
    layer = build_module(spec, config=config) if isinstance(spec, ModuleSpec) else spec(config)
    layer.set_layer_number(1)
    randomise(layer.to(env.device))
    return layer


def make_model(env, config, *, distributed_optimizer=False, overlap=False, seed=0):
    """Returns this rank's chunks of a GPTModel, wrapped as Megatron's training loop wraps them."""
    engine, num_chunks = uses_engine(env), config.virtual_pipeline_model_parallel_size or 1
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    chunks = []
    for index in range(num_chunks):
        stage = {"vp_stage": index if num_chunks > 1 else None}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, engine, **stage)
        if config.cuda_graph_impl == "local" and config.cuda_graph_modules:
            for layer_spec in spec.layer_specs:
                layer_spec.module = MoETransformerLayer
        mtp_spec = None
        if config.mtp_num_layers:
            mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, engine, **stage)
        with _sequence_parallel_norms(config, engine):
            model = GPTModel(
                config,
                spec,
                VOCABULARY,
                sequence_length(env),
                pre_process=index == 0 and pipeline.rank() == 0,
                post_process=index == num_chunks - 1 and pipeline.rank() == pipeline.size() - 1,
                position_embedding_type="rope",
                mtp_block_spec=mtp_spec,
                **stage,
            ).to(env.device)
        model.model_type = ModelType.encoder_or_decoder
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        randomise(model, seed)
        if config.bf16 and not config.fp8:
            settle_routes(model, config)
        chunks.append(Float16Module(config, model) if config.bf16 else model)

    config.finalize_model_grads_func = finalize_model_grads
    # Unless it is told of the delay, DDP adds up weight gradients that are not yet written.
    delays = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=distributed_optimizer,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
        bucket_size=1 if overlap else None,  # each parameter is gathered only when it is asked for
        delay_wgrad_compute=any(getattr(config, name, False) for name in delays),
    )
    if config.cuda_graph_impl in ("local", "full_iteration"):
        from megatron.core.full_cuda_graph import get_shared_capture_stream

        torch.cuda.synchronize()
        torch.cuda.set_stream(get_shared_capture_stream())
    chunks = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
    if overlap:
        (only,) = chunks
        config.no_sync_func = only.no_sync
    return chunks


def _sequence_parallel_norms(config, engine):
    """Without the engine, Megatron falls back on a norm that refuses sequence parallelism."""

    def new_norm(cls, config, hidden_size, eps=1e-5, **kwargs):
        norm = torch.nn.LayerNorm(hidden_size, eps)
        norm.weight.sequence_parallel = norm.bias.sequence_parallel = True
        return norm

    if engine or not config.sequence_parallel:
        return contextlib.nullcontext()
    return mock.patch.object(WrappedTorchNorm, "__new__", staticmethod(new_norm))


def make_optimizer(config, chunks):
    settings = OptimizerConfig(
        lr=1e-3,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=chunks[0].ddp_config.use_distributed_optimizer,
    )
    return get_megatron_optimizer(settings, chunks)


def _batches(env, config, step, inputs):
    """`inputs` is "plain", "padded" (each sample's tail is padding) or "packed"."""
    length = sequence_length(env) // config.context_parallel_size
    shape = (1, length * MICRO_BATCH) if inputs == "packed" else (MICRO_BATCH, length)
    rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    for index in range(NUM_MICRO_BATCHES):
        tokens, labels = (random(2, *shape, seed=(step, index, rank)) * 1000).long() % VOCABULARY
        positions = torch.arange(shape[1]).expand(shape)
        batch = {
            "input_ids": tokens,
            "position_ids": positions,
            "labels": labels,
            "loss_mask": torch.ones(shape),
        }
        if inputs == "padded":
            batch["padding_mask"] = positions >= length - 3 - rank
            batch["loss_mask"] = (~batch["padding_mask"]).float()
        batch = {name: value.contiguous().to(env.device) for name, value in batch.items()}
        if inputs == "packed":
            ends = torch.tensor([0, 8 * rank + 24, length, 2 * length], device=env.device).int()
            batch["packed_seq_params"] = PackedSeqParams(
                "thd", ends, ends, max_seqlen_q=length, max_seqlen_kv=length
            )
        yield batch


def _forward_step(batches, model, return_schedule_plan=False):
    batch = next(batches)

    def loss_function(losses):
        loss = (losses.float() * batch["loss_mask"]).mean()
        return loss, {"loss": loss.detach().clone()}

    call = model.build_schedule_plan if return_schedule_plan else model
    return call(attention_mask=None, **batch), loss_function


def train(env, config, chunks, *, steps=1, inputs="plain", optimizer=None):
    """Runs Megatron's own schedule, and returns the last step's losses and gradients by name."""
    num_microbatches_calculator.destroy_num_microbatches_calculator()
    num_microbatches_calculator.init_num_microbatches_calculator(
        rank=env.rank,
        rampup_batch_size=None,
        global_batch_size=MICRO_BATCH * NUM_MICRO_BATCHES,
        micro_batch_size=MICRO_BATCH,
        data_parallel_size=1,
    )
    with _graphs(env, config, chunks) as (schedule, before_step):
        for step in range(steps):
            before_step(step)
            for chunk in chunks:
                chunk.zero_grad_buffer()
            batches = [_batches(env, config, step, inputs) for _ in chunks]
            reports = schedule(
                forward_step_func=_forward_step,
                data_iterator=batches if len(chunks) > 1 else batches[0],
                model=chunks,
                num_microbatches=NUM_MICRO_BATCHES,
                seq_length=sequence_length(env),
                micro_batch_size=MICRO_BATCH,
                forward_only=False,
            )
            results = {f"loss {i}": report["loss"].cpu() for i, report in enumerate(reports)}
            for index, chunk in enumerate(chunks):
                for name, parameter in chunk.named_parameters():
                    results[f"{index}.{name}"] = parameter.main_grad.cpu().clone()
            if optimizer is not None:
                updated, norm, _ = optimizer.step()
                assert updated
                results["gradient norm"] = torch.tensor(float(norm))
    return results


@contextlib.contextmanager
def _graphs(env, config, chunks):
    """Yields the schedule and what to call before each step; checks that graphs were made."""
    schedule, kind = get_forward_backward_func(), config.cuda_graph_impl

    def nothing(step):
        pass

    if kind == "none":
        yield schedule, nothing
    elif kind == "transformer_engine":
        helper = cuda_graphs.TECudaGraphHelper(chunks, config, sequence_length(env), MICRO_BATCH)
        yield schedule, lambda step: step == 1 and helper.create_cudagraphs()
        assert helper.graphs_created()
        helper.delete_cuda_graphs()
    elif kind == "local":
        try:
            yield schedule, nothing
            assert cuda_graphs._CudagraphGlobalRecord.cudagraph_created
        finally:
            cuda_graphs.delete_cuda_graphs()
    else:
        from megatron.core.full_cuda_graph import FullCudaGraphWrapper

        try:
            yield FullCudaGraphWrapper(schedule, cuda_graph_warmup_steps=1), nothing
            assert FullCudaGraphWrapper.cuda_graph["training"] is not None
        finally:
            FullCudaGraphWrapper.reset_cuda_graph()
