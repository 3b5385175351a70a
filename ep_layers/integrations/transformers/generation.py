"""`generate` on ranks that need different numbers of forward passes.

The ranks vote before each pass, and one that has finished runs passes on a single token until all
have. transformers' `synced_gpus` would vote over the whole world, and go on filling the cache of a
rank that has finished.

A vote is a dispatch on the CPU. So it has the layers' timeout, names a missing rank, and cannot
pair with a collective that a rank which has moved on makes on the user's group.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import ContinuousBatchingConfig, GenerationMixin, PreTrainedModel

from ep_layers.dispatcher import Dispatcher, connection_of
from ep_layers.errors import EPError, InvalidInput, PeerTimeout
from ep_layers.integrations.transformers.collectives import groups_of
from ep_layers.integrations.transformers.experts import is_ours, split_runners
from ep_layers.integrations.transformers.patching import wrap
from ep_layers.modules.usage import called_from
from ep_layers.training.model import check_module
from ep_layers.training.reducer import eagerly
from ep_layers.training.step import check

# The highest vote wins. A failure's is _FAILED plus the rank.
_SERVING, _FINISHED, _WORKING, _FAILED = range(4)

_ballots: weakref.WeakKeyDictionary[nn.Module, dict[dist.ProcessGroup, Dispatcher]] = (
    weakref.WeakKeyDictionary()
)


def attach(model: Any) -> None:
    if hasattr(model, "generate"):
        model.generate = functools.partial(generate, model)
    if split_runners(model):
        model.base_model.register_forward_pre_hook(_refuse_drafting)


def serve(model: nn.Module) -> None:
    """Run this rank's experts for the ranks that still generate, until all have called this.

    Where the ranks call `generate` different numbers of times, or some never do, every rank calls
    this once after its last prompt.

    Args:
        model: The transformers model, or a PEFT model around it.

    Raises:
        InvalidInput: If it holds no transformers model.
        PeerTimeout: If a rank neither generates nor serves.
        EPError: If another rank's `generate` fails.
    """
    found = [part for part in check_module(model).modules() if isinstance(part, PreTrainedModel)]
    if not found:
        raise InvalidInput(f"model is a {type(model).__name__}, but must be a transformers model")
    votes = _Votes(found[0])
    with found[0].register_forward_hook(votes.after_pass):
        while votes.follow(_SERVING) != _SERVING:
            pass


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `generate`. All ranks call, each with its own prompts and settings."""
    _refuse_drafting(model)  # with no vote: it is the drafted-for model's `generate` that fails
    kwargs["synced_gpus"] = False
    votes = _Votes(model)
    try:
        with model.register_forward_hook(votes.after_pass):
            # The vote comes before FSDP's hook, which gathers weights.
            with model.register_forward_pre_hook(votes.before_pass, prepend=True):
                result = type(model).generate(model, *args, **kwargs)
            votes.follow(_FINISHED)
    except Exception:
        if votes.in_step:
            votes.cast(_FAILED + (dist.get_rank() if dist.is_initialized() else 0))
        raise
    return result


class _Votes:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._groups = model, groups_of(model)
        self._runner = next(iter(split_runners(model)), None)
        self.in_step = True  # the other ranks' next transfer is a vote

    def cast(self, vote: int) -> int:
        """Returns the highest vote."""
        self.in_step, winner, alone = False, vote, False
        if self._runner is not None and (tp_group := self._runner.tp_group) is not None:
            mates = self._exchange(tp_group, vote)
            if alone := max(mates) == _WORKING != min(mates):
                winner = _FAILED + dist.get_rank()
        for group in self._groups:
            winner = max(self._exchange(group, winner))
        if alone:
            raise InvalidInput(
                f"only some ranks of rank {dist.get_rank()}'s tensor-parallel group have more to "
                "generate; give them the same prompts, settings and random seed"
            )
        if vote < _FAILED <= winner:
            raise EPError(f"generate failed on rank {winner - _FAILED}; see its error")
        return winner

    @torch.no_grad()
    def follow(self, vote: int) -> int:
        """Run passes for as long as another rank needs them. Returns the vote that ended that."""
        token = torch.zeros(1, 1, dtype=torch.long, device=self._model.device)
        while (winner := self.cast(vote)) == _WORKING:
            self._model(input_ids=token, use_cache=False)
        return winner

    @torch.compiler.disable
    def before_pass(self, *_: Any) -> None:
        self.cast(_WORKING)

    @torch.compiler.disable
    def after_pass(self, model: PreTrainedModel, *_: Any) -> None:
        self.in_step = True
        check(model)  # before a token is drawn from the logits, or streamed

    def _exchange(self, group: dist.ProcessGroup, vote: int) -> list[int]:
        ballots, size = _ballots.setdefault(self._model, {}), group.size()
        if group not in ballots:
            runner = self._runner
            timeout = connection_of(runner.dispatcher).options.timeout if runner else None
            ballots[group] = Dispatcher(size, group, transport="collective", timeout=timeout)
        votes = torch.full((size, 1), vote, dtype=torch.float32, device="cpu")
        try:
            got = ballots[group].dispatch(votes, torch.arange(size, device="cpu")[:, None], votes)
        except PeerTimeout as error:
            raise PeerTimeout(
                "a rank neither generates nor serves; where ranks have different numbers of "
                "prompts, each must call ep_layers.integrations.transformers.serve(model) after "
                f"its last. In the vote on the next pass, {error}",
                error.ranks,
            ) from None
        return got.tokens.flatten().int().tolist()


@eagerly
def _refuse_drafting(model: nn.Module, args: object = None) -> None:
    """One rank would draft while another verifies, and each would wait for the other's experts."""
    if called_from("transformers.generation.candidate_generator") and split_runners(model):
        raise InvalidInput(
            "a model whose experts are split cannot draft tokens; load the assistant_model whole "
            "on every rank, as with ep_group=None, or use prompt_lookup_num_tokens"
        )


def _batch_continuously(
    stock: Callable[..., Any],
    model: PreTrainedModel,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Its thread only logs an error, and `generate_batch` then returns what text it has."""
    if split_runners(model):
        raise InvalidInput(
            "generate_batch and continuous batching cannot keep ranks whose experts are split in "
            "step; call generate on a padded batch"
        )
    config = continuous_batching_config
    if any(map(is_ours, model.modules())):
        given = generation_config or model.generation_config
        config = config or getattr(given, "continuous_batching_config", None)
        config = config or ContinuousBatchingConfig()
        if config.use_cuda_graph not in (None, False, (False, False)):
            raise InvalidInput(
                "continuous batching cannot capture ep_layers' experts in CUDA graphs; leave "
                "use_cuda_graph unset"
            )
        config = dataclasses.replace(config, use_cuda_graph=False)
    return stock(model, generation_config, config, *args, **kwargs)


wrap(GenerationMixin, "init_continuous_batching", _batch_continuously)
