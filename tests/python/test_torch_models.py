"""Other people's models, unpatched and small, with weights that would show a fault."""

import contextlib
import copy
import functools
import importlib.util
import os
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

from fuseline.torch import accelerate
from torch_modules import (
    assert_agrees,
    assert_same,
    esmfold_block,
    products_in_pytorch,
    profiled,
    randomized,
    traces,
)

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("ignore:fuseline")]
CASES = Path(os.environ.get("FUSELINE_CASES", Path(__file__).parents[3] / "shared/models"))
MODELS = {}  # Each gives a module, and its arguments at a size.


def model(function):
    MODELS[function.__name__] = function
    return function


def tokens_mask(batch, n):
    return (torch.arange(n) < torch.arange(batch)[:, None] * -2 + n - 1).float()


def pair_mask(n):
    return tokens_mask(1, n)[:, None] * tokens_mask(1, n)[..., None]


def pairs(n):
    return torch.randn(1, n, n, 32)


def text(kind, **config):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    built = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=1, **sizes | config)
    built.use_cache = False
    return transformers.AutoModel.from_config(built), lambda n: {
        "input_ids": torch.randint(2, 50, (2, n)),
        "attention_mask": tokens_mask(2, n).long(),
    }


MODELS["bert"] = functools.partial(text, "bert", intermediate_size=96, num_hidden_layers=6)
MODELS["esm2"] = functools.partial(
    text,
    "esm",
    intermediate_size=96,
    position_embedding_type="rotary",
    token_dropout=True,
    mask_token_id=3,
)
MODELS["gpt2"] = functools.partial(text, "gpt2", bos_token_id=0, eos_token_id=0)
MODELS["llama"] = functools.partial(text, "llama", intermediate_size=96, num_key_value_heads=2)


@model
def vit():
    config = transformers.ViTConfig(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=96,
        image_size=32,
    )
    return transformers.ViTModel(config), lambda n: [torch.randn(n, 3, 32, 32)]


@model
def whisper_encoder():
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = transformers.WhisperConfig(
        d_model=64,
        encoder_layers=8,
        encoder_attention_heads=4,
        encoder_ffn_dim=96,
        max_source_positions=10,
    )
    return WhisperEncoder(config), lambda n: [torch.randn(n, 80, 20)]


@model
def resnet50():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 32, 64])
    return transformers.ResNetForImageClassification(config), lambda n: [torch.randn(n, 3, 64, 64)]


@model
def esmfold_trunk_block():
    return esmfold_block(), lambda n: [
        torch.randn(1, n, 32),
        pairs(n)[..., :16].clone(),
        tokens_mask(1, n),
    ]


@model
def boltz_pairformer():
    from boltz.model.layers.pairformer import PairformerModule

    module = PairformerModule(64, 32, num_blocks=3, num_heads=4, pairwise_num_heads=2, v2=True)
    return module, lambda n: [torch.randn(1, n, 64), pairs(n), tokens_mask(1, n), pair_mask(n)]


@functools.cache
def trunk():
    if not (CASES / "trunk.py").exists():
        pytest.skip(f"there is no trunk.py in {CASES}")
    spec = importlib.util.spec_from_file_location("trunk", CASES / "trunk.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@model
def trunk_pairformer_block():
    module = trunk().PairformerBlock(64, 32, heads=4, pair_heads=2)
    return module, lambda n: [torch.randn(1, n, 64), pairs(n), tokens_mask(1, n)]


@model
def trunk_attention_by_sdpa():
    module = trunk().TriangleAttention(32, 2, starting=False, spelling="sdpa")
    return module, lambda n: [pairs(n), pair_mask(n).clamp(min=torch.eye(n))]


@model
def trunk_outer_product_mean():
    return trunk().OuterProductMean(32, 32, 8), lambda n: [
        torch.randn(1, 3, n, 32),
        tokens_mask(3, n)[None],
    ]


@model
def trunk_pair_weighted_averaging():
    module = trunk().PairWeightedAveraging(32, 32, 2)
    return module, lambda n: [
        torch.randn(1, 3, n, 32),
        pairs(n),
        pair_mask(n).clamp(min=torch.eye(n)),
    ]


@model
def trunk_diffusion_block():
    return trunk().DiffusionBlock(64, 4), lambda n: [
        *(torch.randn(3, n, 64) for _ in "as"),
        torch.randn(1, 4, n, n),
        tokens_mask(3, n),
    ]


def placed(arguments, device, dtype=torch.float32):
    def place(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    arguments = pytree.tree_map_only(torch.Tensor, place, arguments)
    return ([], arguments) if isinstance(arguments, dict) else (arguments, {})


def error_of(results, exact):
    pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(exact), strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max()


@pytest.mark.parametrize("mode", ["float32", "float16", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_and_leaves_no_product_in_pytorch(name, mode, device):
    """In 16 bits, the error against float32 may be twice PyTorch's own."""
    structure = name.startswith(("trunk", "boltz", "esmfold"))
    if mode == ("float16" if structure else "bfloat16"):
        pytest.skip("such models run in the other 16-bit type")
    if (name, mode) == ("boltz_pairformer", "bfloat16"):
        pytest.skip("it gives float32 to its 16-bit weights, which PyTorch refuses")
    exact, make_arguments = MODELS[name]()
    exact = randomized(exact).to(device)
    dtype = torch.float32 if mode == "autocast" else getattr(torch, mode)
    module = copy.deepcopy(exact).to(dtype)
    fast = accelerate(module, precision="strict")
    autocast = torch.autocast(device, torch.bfloat16) if mode == "autocast" else None

    counts = []
    for n in (8, 11):
        arguments = make_arguments(n)
        args, kwargs = placed(arguments, device, dtype)
        with autocast or contextlib.nullcontext():
            expected, actual = module(*args, **kwargs), fast(*args, **kwargs)
            names = profiled(functools.partial(fast, *args, **kwargs))[1]
        assert not products_in_pytorch(names)
        counts.append(traces())
        assert_same(actual, expected, 1e-4 if mode == "float32" else 0.5)
        if mode != "float32":
            args, kwargs = placed(arguments, device)
            reference = exact(*args, **kwargs)
            assert error_of(actual, reference) <= 2 * error_of(expected, reference)
    assert counts[0] == counts[1]


def assert_agrees_at(module, calls, device):
    module = randomized(module).to(device)
    fast = accelerate(module, precision="strict")
    for arguments in calls:
        ours, theirs = (placed(copy.deepcopy(arguments), device)[0] for _ in "ab")
        assert_same(fast(*ours), module(*theirs))


def test_the_in_place_path_of_an_openfold_triangle_update(device):
    from transformers.models.esm import modeling_esmfold

    config = type("Config", (), {"pairwise_state_dim": 16})
    module = modeling_esmfold.EsmFoldTriangleMultiplicativeUpdate(config)
    calls = [[torch.randn(1, n, n, 16), pair_mask(n), True, True, 4] for n in (6, 7)]
    assert_agrees_at(module, calls, device)


def test_the_msa_module_of_boltz(device):
    from boltz.model.modules.trunkv2 import MSAModule

    def arguments(rows, n):
        features = {
            name: torch.rand(1, rows, n)
            for name in ("has_deletion", "deletion_value", "msa_paired")
        }
        features |= {"msa": torch.randint(33, (1, rows, n)), "msa_mask": tokens_mask(rows, n)[None]}
        return [pairs(n), torch.randn(1, n, 16), features | {"token_pad_mask": tokens_mask(1, n)}]

    module = MSAModule(16, 32, 16, 2, 0.15, 0.25, pairwise_head_width=8, pairwise_num_heads=2)
    assert_agrees_at(module, [arguments(3, 9), arguments(4, 12)], device)


def test_the_atom_encoder_and_diffusion_module_of_boltz(device):
    from boltz.model.modules.diffusion_conditioning import DiffusionConditioning
    from boltz.model.modules.diffusionv2 import DiffusionModule

    depths = {"atom_encoder_depth": 1, "atom_decoder_depth": 1, "token_transformer_depth": 4}
    conditioning = DiffusionConditioning(16, 32, 16, 8, atom_feature_dim=388, **depths)
    modules = [randomized(x).to(device) for x in (conditioning, DiffusionModule(16, 16, **depths))]
    accelerated = [accelerate(module, precision="strict") for module in modules]
    for n, atoms in ((6, 64), (9, 96)):
        tokens = torch.arange(atoms)[None] * n // atoms
        features = {
            "ref_pos": torch.randn(1, atoms, 3),
            "ref_charge": torch.randn(1, atoms),
            "ref_element": torch.rand(1, atoms, 128),
            "ref_atom_name_chars": torch.rand(1, atoms, 4, 64),
            "ref_space_uid": tokens,
            "atom_pad_mask": tokens_mask(1, atoms),
            "token_pad_mask": tokens_mask(1, n),
            "atom_to_token": torch.nn.functional.one_hot(tokens, n),
        }
        arguments = [
            torch.randn(1, n, 16),
            pairs(n),
            torch.randn(2, atoms, 3),
            torch.rand(2),
            features,
        ]
        (s, z, noisy, times, features), _ = placed(arguments, device)
        results = []
        for condition, denoise in (accelerated, modules):
            q, c, to_keys, *biases = condition(s, z, z * 2, features)
            given = dict(
                zip(["atom_enc_bias", "atom_dec_bias", "token_trans_bias"], biases, strict=True)
            )
            given |= {"q": q, "c": c, "to_keys": to_keys}
            results.append([q, c, biases, denoise(s, s * 2, noisy, times, features, given, 2)])
        assert_same(*results)


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 2), ("llama", 6)])
def test_generate_with_a_cache(kind, layers, device):
    config = MODELS[kind](num_hidden_layers=layers)[0].config
    module = randomized(transformers.AutoModelForCausalLM.from_config(config)).to(device)
    fast = accelerate(module, precision="strict")
    prompt = torch.randint(2, 50, (2, 5), device=device)

    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
        result = model.generate(
            prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False, **options
        )
        return result.sequences, result.logits

    assert_same(generate(fast), generate(module))
    assert not products_in_pytorch(profiled(lambda: generate(fast))[1])


def test_a_global_pool_of_channels_last_stays_in_fuseline(device):
    layers = nn.Conv2d(8, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    module = randomized(nn.Sequential(*layers)).to(device, memory_format=torch.channels_last)
    x = torch.randn(3, 8, 9, 7, device=device).contiguous(memory_format=torch.channels_last)
    assert_agrees(fast := accelerate(module, precision="strict"), module, x)
    assert "aten::as_strided" not in profiled(lambda: fast(x))[1]
