"""Generation gives the whole model's tokens, or an error on every rank."""

import copy

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import ep_layers as ep
from ep_layers.integrations.transformers import enable, serve
from tests.backends import on_ranks
from tests.integrations.transformers import models, plugged


def prompt(rank, device="cpu"):
    return models.batch(rank, device)["input_ids"][:1, : 3 + rank]


@on_ranks(4, "cpu")
def test_ranks_generate_for_different_numbers_of_steps(env):
    """Two replicas of two ranks, which never wait for each other."""
    group = env.subgroups([[0, 1], [2, 3]])
    whole = models.build("mixtral").eval()
    model = enable(copy.deepcopy(whole), group)
    ids = prompt(env.rank)
    stop = whole.generate(ids, max_new_tokens=3)[0, -1].item()
    cases = {
        0: [{"eos_token_id": stop}, {"cache_implementation": "static", "max_new_tokens": 1}, {}],
        1: [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2, "synced_gpus": True}],
    }
    for case in cases[env.rank % 2][: 3 if env.rank < 2 else 1]:
        options = {"max_new_tokens": 8} | case
        want = whole.generate(ids, **options | {"synced_gpus": False})
        assert torch.equal(model.generate(ids, **options), want)
        assert (want.shape[1] - ids.shape[1] <= 3) == (env.rank % 2 == 0 and bool(case))

    if env.rank < 2:
        kind, text = [(ep.EPError, "failed on rank 1"), (ValueError, "misspelt")][env.rank]
        with pytest.raises(kind, match=text):
            model.generate(ids, max_new_tokens=2, **{"misspelt": 1} if env.rank else {})
    assert torch.equal(model.generate(ids, max_new_tokens=2), whole.generate(ids, max_new_tokens=2))


@on_ranks(2)
def test_generate_raises_on_every_rank_after_a_failed_call(env):
    limits = {"mode": "low_latency", "max_tokens_per_rank": 4}
    whole = models.build("olmoe").eval().to(env.device)
    model = enable(copy.deepcopy(whole), env.group, transport=env.transport, **limits)
    prompt = torch.arange(2, 7, device=env.device)[None]
    with pytest.raises(ep.CapacityExceeded, match="rank 1 has 5 tokens"):
        model.generate(prompt[:, : 4 + env.rank], max_new_tokens=3)
    tokens = model.generate(prompt[:, :4], max_new_tokens=1 + env.rank)
    assert torch.equal(tokens, whole.generate(prompt[:, :4], max_new_tokens=1 + env.rank))

    alone = enable(whole, None, max_tokens_per_rank=8, max_recv_rows=2)
    with pytest.raises(ep.CapacityExceeded, match="max_recv_rows is 2"):
        alone.generate(prompt, max_new_tokens=1)


def work_through(env, model, whole, counts):
    for number in range(counts[env.rank]):
        ids, options = prompt(number + env.rank, env.device), {"max_new_tokens": 2 + env.rank}
        assert torch.equal(model.generate(ids, **options), whole.generate(ids, **options))
    serve(model)


@on_ranks(2)
def test_ranks_with_fewer_prompts_or_none_serve_the_others(env):
    whole = models.build("mixtral").eval().to(env.device)
    model = enable(copy.deepcopy(whole), env.group, transport=env.transport)
    for counts in (0, 2), (3, 1), (0, 0):
        work_through(env, model, whole, counts)


def plugged_in(env, folder):
    whole = models.build("mixtral").eval()
    work_through(env, plugged.load(folder), whole, (2, 0))
    model = plugged.load(folder, tp_size=2)
    options = {"inputs": prompt(0), "max_new_tokens": 3}
    assert torch.equal(model.generate(**options), whole.generate(**options))
    with pytest.raises(ep.InvalidInput, match="give them the same prompts"):
        serve(model) if env.rank else model.generate(**options)
    with pytest.raises(ep.InvalidInput, match="call generate on a padded batch"):
        model.generate_batch([[2, 3]])


def test_with_transformers_own_sharding(world, tmp_path):
    models.build("mixtral").save_pretrained(tmp_path)
    world.run(plugged_in, 2, tmp_path)


@on_ranks(2, "cpu")
def test_a_rank_that_neither_generates_nor_serves_is_named(env):
    group = env.fresh_group()
    model = enable(models.build("mixtral").eval(), group, timeout=2)
    env.barrier()
    model.generate(prompt(0), max_new_tokens=1)
    if env.rank == 0:
        with pytest.raises(ep.PeerTimeout, match=r"serve\(model\).*rank 1") as error:
            model.generate(prompt(0), max_new_tokens=1)
        assert error.value.ranks == [1]
    torch.distributed.barrier(group)  # which rank 1 was in all along


@on_ranks(2, "cpu")
def test_a_draft_model_must_be_whole_and_continuous_batching_is_refused(env):
    whole, small = models.build("mixtral").eval(), models.build("olmoe").eval()
    model, draft = (enable(copy.deepcopy(each), env.group) for each in (whole, small))
    options = {"inputs": prompt(env.rank), "max_new_tokens": 4 + 2 * env.rank}
    for main in model, whole:
        with pytest.raises(ep.InvalidInput, match="cannot draft"):
            main.generate(**options, assistant_model=draft)
    with pytest.raises(ep.EPError, match=["failed on rank 1", "cannot draft"][env.rank]):
        model.generate(**options, assistant_model=draft if env.rank else None)
    with pytest.raises(ep.InvalidInput, match="padded batch"):
        model.generate_batch([[2, 3]] * env.rank + [[4]])
    with pytest.raises(ep.EPError, match=["failed on rank 1", "padded batch"][env.rank]):
        model.generate(**options, cache_implementation="paged" if env.rank else None)
    tokens = model.generate(**options, assistant_model=enable(small, None))
    assert torch.equal(tokens, whole.generate(**options))


def test_continuous_batching_works_where_the_experts_are_all_here():
    whole = models.build("mixtral").eval()
    model = copy.deepcopy(whole)
    model.set_experts_implementation("ep_layers")
    prompts, settings = [[2, 3, 4], [5]], GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    sizes = {"num_blocks": 16, "max_batch_tokens": 16}
    results = model.generate_batch(prompts, settings, ContinuousBatchingConfig(**sizes))
    want = [whole.generate(torch.tensor([p]), max_new_tokens=4)[0, len(p) :] for p in prompts]
    assert [each.generated_tokens for each in results.values()] == [w.tolist() for w in want]
    with pytest.raises(ep.InvalidInput, match="use_cuda_graph"):
        model.generate_batch(prompts, settings, ContinuousBatchingConfig(use_cuda_graph=True))
