"""A mixture of experts through the V2 calls of torchtitan 0.3, vLLM 0.36 and SGLang 1.0.1.

Each test passes the arguments that the program passes, and reads what it reads. Expert e
multiplies its rows by e + 1.
"""

import pytest
import torch

from ep_layers.integrations import deep_ep
from tests.backends import on_ranks
from tests.integrations.deep_ep.world import Shape, new_elastic_buffer

SHAPE = Shape((8, 3), 256, 3, 4)
E, K, L, H = SHAPE.num_experts, SHAPE.top_k, SHAPE.num_local, SHAPE.hidden


def tokens_of(env):
    mine = SHAPE.ranks[env.rank].to(env.device)
    return mine.x, mine.ids, mine.weights.nan_to_num(0)


def factors(ids, weights, first=0):
    return torch.where(ids >= 0, weights * (ids + first + 1), 0).sum(1, keepdim=True)


def assert_close(actual, wanted):
    torch.testing.assert_close(actual.float(), wanted.float(), rtol=0.02, atol=0.02)


def quantized(x, exponents=False):
    """Values with a power-of-two scale for each 128, or for each 32 in packs of four exponents."""
    blocks = x.float().unflatten(1, (-1, 32 if exponents else 128))
    powers = (blocks.abs().amax(2) / 448).log2().ceil()
    values = (blocks / powers.exp2()[:, :, None]).flatten(1).to(torch.float8_e4m3fn)
    return values, (powers + 127).byte().view(torch.int32) if exponents else powers.exp2()


def widened(x):
    if not isinstance(x, tuple):
        return x.float()
    values, scales = x
    if scales.dtype == torch.int32:
        scales = (scales.contiguous().view(torch.uint8).float() - 127).exp2()
    return values.float() * scales.repeat_interleave(H // scales.shape[1], dim=1)


def expanded_ids(ends, num_rows, alignment):
    """Each row's local expert [N, 1], or -1, from the handle's sums alone."""
    ids, start = torch.full((num_rows, 1), -1, device=ends.device), 0
    for local, end in enumerate(ends.tolist()):
        ids[start:end], start = local, end + -end % alignment
    return ids


@on_ranks(2, "cpu peer")
def test_torchtitan(env):
    x, ids, weights = tokens_of(env)
    hints = [
        deep_ep.ElasticBuffer.get_buffer_size_hint(
            env.group, n, H, num_topk=K, use_fp8_dispatch=False
        )
        for n in (8, 9)
    ]
    assert hints[0] < hints[1]  # or it would keep a buffer whose limit is too low
    buffer = new_elastic_buffer(
        env,
        num_bytes=hints[0],
        num_max_tokens_per_rank=8,
        hidden=H,
        num_topk=K,
        use_fp8_dispatch=False,
        deterministic=True,
        explicitly_destroy=True,
    )
    assert (buffer.num_bytes, buffer.num_max_tokens_per_rank) == (hints[0], 8)
    options = {"topk_idx": ids, "topk_weights": weights, "num_experts": E}
    options |= {"num_max_tokens_per_rank": 8, "num_sms": buffer.get_theoretical_num_sms(E, K)}
    first, wanted = env.rank * L, x * factors(ids, weights)

    rows, local, scores, handle, _ = buffer.dispatch(
        x, **options, do_expand=False, do_cpu_sync=True
    )
    assert handle.num_recv_tokens_per_expert_list == [int((local == e).sum()) for e in range(L)]
    outputs = (rows * factors(local, scores, first)).bfloat16()
    y, _, event = buffer.combine(
        outputs, handle=handle, topk_weights=None, async_with_compute_stream=True
    )
    event.current_stream_wait()
    assert_close(y, wanted)

    # The backward pass, of the loss whose gradient for y is x.
    grad = buffer.dispatch(x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0].float()
    dots = (grad * rows).sum(1, keepdim=True) * torch.where(local >= 0, local + first + 1, 0)
    grad_rows = (grad * factors(local, scores, first)).bfloat16()
    grad_x, grad_weights, _ = buffer.combine(grad_rows, handle=handle, topk_weights=dots)
    assert_close(grad_x, wanted)
    assert_close(grad_weights, x.float().square().sum(1, keepdim=True) * (ids + 1))

    with torch.inference_mode():
        rows, _, scores, handle, _ = buffer.dispatch(
            x, **options, do_expand=True, do_cpu_sync=False
        )
        local = expanded_ids(handle.psum_num_recv_tokens_per_expert, len(rows), 1)
        outputs = (rows * factors(local, scores[:, None], first)).bfloat16()
        assert_close(buffer.combine(outputs, handle=handle)[0], wanted)
    buffer.check()


@pytest.mark.parametrize("expands", [False, True])
@on_ranks(2, "cpu peer")
def test_vllm(env, expands):
    x, ids, weights = tokens_of(env)
    buffer = new_elastic_buffer(
        env,
        num_max_tokens_per_rank=1024,
        hidden=H,
        num_topk=K,
        use_fp8_dispatch=True,
        allow_hybrid_mode=True,
        num_allocated_qps=0,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )
    assert buffer.get_theoretical_num_sms(num_experts=E, num_topk=K) > 0
    # Its limit follows the batch, in powers of two.
    for sent, limit in (x, 8), (quantized(x), 512), (quantized(x, exponents=True), 8):
        rows, local, scores, handle, event = buffer.dispatch(
            x=sent,
            topk_idx=ids,
            topk_weights=weights,
            num_experts=E,
            num_max_tokens_per_rank=limit,
            do_expand=expands,
            do_cpu_sync=False,
            expert_alignment=4 if expands else 1,
            async_with_compute_stream=False,
        )
        assert event.event is None
        if expands:
            ends, alignment = handle.psum_num_recv_tokens_per_expert, handle.expert_alignment
            local, scores = expanded_ids(ends, len(scores), alignment), scores[:, None]
        else:  # it rewrites the ids in place, as a flat array
            assert local.is_contiguous() and len(local) == 2 * limit
            local[handle.psum_num_recv_tokens_per_scaleup_rank[-1] :] = -1
        outputs = (widened(rows) * factors(local, scores, env.rank * L)).bfloat16()
        y, _, event = buffer.combine(
            x=outputs,
            handle=handle,
            topk_weights=None,
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        event.current_stream_wait()
        assert_close(y, widened(sent) * factors(ids, weights))
    buffer.check()
    buffer.destroy()


@pytest.mark.parametrize(("expands", "waits"), [(True, False), (True, True), (False, True)])
@on_ranks(2, "cpu peer")
def test_sglang(env, expands, waits):
    x, ids, weights = tokens_of(env)
    buffer = new_elastic_buffer(
        env,
        num_max_tokens_per_rank=128,
        hidden=H,
        num_topk=K,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes > 0
    values, scales = quantized(x, exponents=True)
    sent = values, scales.T.contiguous().T
    rows, local, scores, handle, _ = buffer.dispatch(
        sent,
        topk_idx=ids,
        topk_weights=weights,
        num_experts=E,
        num_max_tokens_per_rank=128,
        expert_alignment=128,
        num_sms=0,
        use_tma_aligned_col_major_sf=True,
        do_cpu_sync=waits,
        do_expand=expands,
    )
    ends = handle.psum_num_recv_tokens_per_expert
    assert rows[1].stride(0) == 1 and rows[1].stride(1) % 4 == 0
    if expands:
        assert scores.shape == (len(rows[0]),) and len(scores) % 128 == 0
        local = expanded_ids(ends, len(scores), 128)
    else:
        assert len(local) == handle.psum_num_recv_tokens_per_scaleup_rank[-1].item()
        assert ends.tolist() == [128 * (1 + e) for e in range(L)]
    outputs = widened(rows) * factors(local, scores.view(local.shape), env.rank * L)
    y, _, _ = buffer.combine(outputs.bfloat16(), handle=handle, topk_weights=scores)
    assert_close(y, widened(sent) * factors(ids, weights))
    buffer.check()
