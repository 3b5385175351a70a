"""Writes tiny checkpoints in the published quantised formats, and gives what they stand for.

The values come from tables of the formats, in float64, with no float8 arithmetic.
"""

import contextlib
import itertools
import json
import re
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ep_layers.integrations.transformers import checkpoint
from tests.integrations.transformers import models
from tests.reference import E4M3

FP8 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
MXFP4 = {"modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"], "quant_method": "mxfp4"}
SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
# As in DeepSeek-V3, kv_a_proj_with_mqa ends in a short block. So does the dense layer, both ways.
RAGGED = SIZES | {"kv_lora_rank": 136, "intermediate_size": 160}
E2M1 = torch.tensor([(m + 2 * (e > 0)) * 2.0 ** (max(e, 1) - 2) for e in range(4) for m in (0, 1)])


def block_fp8(shape, generator, scale_dtype, block=(128, 128)):
    """Random codes and scales, and the weight. No two blocks' scales are alike."""
    codes = torch.randint(96, 127, shape, generator=generator)
    signs = torch.randint(2, shape, generator=generator)
    grid = [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)]
    scales = (2 ** (torch.rand(*shape[:-2], *grid, generator=generator) * 3 - 14)).to(scale_dtype)
    weight = E4M3[codes] * (1 - 2 * signs)
    for i, j in itertools.product(*map(range, grid)):
        rows, columns = (
            slice(n * step, (n + 1) * step) for n, step in zip((i, j), block, strict=True)
        )
        weight[..., rows, columns] *= scales.double()[..., i, j, None, None]
    return (codes + 128 * signs).to(torch.uint8).view(torch.float8_e4m3fn), scales, weight


def mxfp4(shape, generator):
    """Blocks and scales for a weight [E, in, out], and the weight."""
    count, inputs, outputs = shape
    codes = torch.randint(16, (count, outputs, inputs), generator=generator)
    scales = torch.randint(120, 125, (count, outputs, inputs // 32), generator=generator)
    weight = E2M1[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (scales.repeat_interleave(32, 2) - 127)
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).view(count, outputs, -1, 16)
    return blocks.to(torch.uint8), scales.to(torch.uint8), weight.mT


def publish(model, folder, scale_dtype=torch.float32, block=(128, 128), **saving):
    """Writes a checkpoint with random projections to `folder`, and its float32 twin beside it."""
    twin = twin_of(folder)
    for each in folder, twin:
        model.save_pretrained(each, **saving)
    stored = load_file(folder / "model.safetensors")
    wide, generator = dict(stored), torch.Generator().manual_seed(0)
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, tensor in wide.items():
        if is_gpt_oss and name.endswith("_proj"):
            del stored[name]
            *parts, wide[name] = mxfp4(tensor.shape, generator)
            stored[f"{name}_blocks"], stored[f"{name}_scales"] = parts
        elif not is_gpt_oss and tensor.dim() > 1 and ("_proj" in name or ".experts." in name):
            *parts, wide[name] = block_fp8(tensor.shape, generator, scale_dtype, block)
            stored[name], stored[f"{name}_scale_inv"] = parts
    write(twin, {name: tensor.float() for name, tensor in wide.items()})
    write(folder, stored)
    configure(folder, MXFP4 if is_gpt_oss else FP8 | {"weight_block_size": block})
    return folder


def twin_of(folder):
    return folder.with_name(f"{folder.name}-wide")


def dense(folder, dtype=torch.float32, kind=AutoModelForCausalLM):
    """Plain transformers' model of what the checkpoint stands for."""
    return kind.from_pretrained(twin_of(folder), dtype=dtype, experts_implementation="eager")


def write(folder, tensors):
    copies = {n: t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def configure(folder, quantization):
    path = folder / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization})
    )


def publish_all(root):
    """Qwen3 has published scales in bfloat16."""
    return {
        kind: publish(models.build(kind, torch.bfloat16, **sizes), root / kind, scale_dtype)
        for kind, sizes, scale_dtype in [
            ("deepseek_v3", RAGGED, torch.float32),
            ("qwen3_moe", SIZES | {"num_hidden_layers": 1}, torch.bfloat16),
            ("gpt_oss", {"hidden_size": 64, "intermediate_size": 96}, None),
        ]
    }


@contextlib.contextmanager
def experts_read():
    """Gives the numbers of the experts of which the block reads any bytes."""
    found, read = set(), checkpoint.Stored.__getitem__

    def noting(stored, part):
        if match := re.search(r"\.experts\.(\d+)\.", stored.name):
            found.add(int(match[1]))
        elif models.is_expert(stored.name):
            found.update(range(models.EXPERTS)[slice(None) if part is ... else part[0]])
        return read(stored, part)

    with mock.patch.object(checkpoint.Stored, "__getitem__", noting):
        yield found
