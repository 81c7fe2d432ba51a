"""Hugging Face's models against ports of them, and against themselves."""

import copy

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.ports import port_gpt2, port_resnet
from tests.comparing.support import as_if_trained, assert_clean, found, transpose
from torchdebug import diff

IDS = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ATTENTIONS = ("split", "fused", "module")


def gpt2(**options):
    config = hf.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=3, n_head=4, **options)
    return hf.GPT2LMHeadModel(config).eval()


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    return hf.ResNetForImageClassification(config).eval()


def llama(**options):
    config = hf.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SIZES, **options)
    return as_if_trained(hf.LlamaForCausalLM(config))


def bert():
    return as_if_trained(hf.BertModel(hf.BertConfig(vocab_size=50, **SIZES)))


def vit():
    return as_if_trained(hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **SIZES)))


def plant(port, fault, index):
    """Put a fault into a block of a port of GPT-2, and return the difference that it should give."""
    block = port.layers[index]
    is_module = block.attention == "module"
    if fault == "eps":
        block.n1.eps = 1e-6
        layer = "n1"
    elif fault == "transposed":
        transpose(block.mha.out_proj if is_module else block.o)
        layer = "mha.out_proj" if is_module else "o"
    elif fault == "unloaded":
        block.up.reset_parameters()
        layer = "up"
    else:
        block.gelu = "none"
        layer = "down"
    return fault, f"layers.{index}.{layer}"


FAULTS = ("eps", "transposed", "unloaded", "activation")  # In their order within a block.


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    sides=st.tuples(st.sampled_from(("original", *ATTENTIONS)), st.sampled_from(ATTENTIONS)),
    faults=st.sets(st.tuples(st.integers(0, 2), st.sampled_from(FAULTS)), max_size=3),
    shape=st.sampled_from([(1, 5), (2, 7), (4, 4)]),
    is_trained=st.booleans(),
)
def test_each_planted_fault_is_found_and_nothing_else(seed, sides, faults, shape, is_trained):
    torch.manual_seed(seed)
    original = as_if_trained(gpt2()) if is_trained else gpt2()
    reference = original if sides[0] == "original" else port_gpt2(original, sides[0])
    port = port_gpt2(original, sides[1])
    faults = sorted(faults, key=lambda each: (each[0], FAULTS.index(each[1])))
    planted = [plant(port, fault, index) for index, fault in faults]
    report = diff(reference, port, torch.randint(50, shape))
    assert [(each.kind, each.layer) for each in report.differences] == planted, str(report)
    assert not (report.unpaired_reference or report.unpaired_candidate or report.cancelled)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_the_original_as_the_candidate(attention):
    original = as_if_trained(gpt2())
    port = port_gpt2(original, attention)
    assert_clean(port, original, IDS)
    transpose(original.transformer.h[1].attn.c_proj)
    assert found(port, original, IDS) == [("transposed", "transformer.h.1.attn.c_proj")]


def test_the_wording():
    original = as_if_trained(gpt2())
    port = port_gpt2(original)
    for index, fault in ((0, "activation"), (1, "transposed"), (1, "unloaded"), (2, "eps")):
        plant(port, fault, index)
    assert str(diff(original, port, IDS)).splitlines()[:5] == [
        "28 of 28 layers paired. 4 differences:",
        "The models part ways between layers.0.up and layers.0.down (transformer.h.0.mlp.c_proj): "
        "the candidate applies the exact GELU, and the reference GELU's tanh approximation.",
        "layers.1.o differs from transformer.h.1.attn.c_proj on the same input: its weight is transposed.",
        "layers.1.up differs from transformer.h.1.mlp.c_fc on the same input: its weight has unrelated "
        "values, as if it was never loaded.",
        "layers.2.n1 has eps=1e-06; transformer.h.2.ln_1 has 1e-05.",
    ]


def test_a_fault_in_every_block_takes_one_line():
    original = gpt2()
    port = port_gpt2(original)
    for index in range(3):
        plant(port, "eps", index)
    report = diff(original, port, IDS)
    assert len(report.differences) == 3
    assert str(report).splitlines()[1].endswith("has 1e-05. Likewise at layers.1.n1 and layers.2.n1.")


@pytest.mark.parametrize("names", ["q", "k", "v", "kqv"])
def test_faults_in_a_split_projection(names):
    original = as_if_trained(gpt2())
    for kind, spoil in (("transposed", transpose), ("unloaded", nn.Linear.reset_parameters)):
        port = port_gpt2(original)
        for name in names:
            spoil(getattr(port.layers[1], name))
        differences = found(original, port, IDS)
        if (kind, names) == ("unloaded", "kqv"):  # Nothing tells k from q, so the attention may differ too.
            differences = differences[:3]
        assert differences == [(kind, f"layers.1.{name}") for name in names]


def test_faults_in_a_fused_projection():
    original = as_if_trained(gpt2())
    port = port_gpt2(original, "fused")
    port.layers[0].qkv.weight.data = original.transformer.h[0].attn.c_attn.weight.data.reshape(96, 32)
    port.layers[2].qkv.reset_parameters()
    report = diff(original, port, IDS)
    assert [each.layer for each in report.differences] == ["layers.0.qkv", "layers.2.qkv"]
    assert "reshaped and not transposed" in str(report.differences[0])
    port = port_gpt2(original, "module")
    nn.init.xavier_uniform_(port.layers[1].mha.in_proj_weight)
    assert found(original, port, IDS) == [("unloaded", "layers.1.mha.in_proj[query]")]


def test_a_fault_in_the_residual_stream_shows_once():
    original = as_if_trained(gpt2())
    port = port_gpt2(original)
    port.layers.register_forward_pre_hook(lambda module, args: 2 * args[0])
    port.layers[2].heads = 2
    report = diff(original, port, IDS)
    gaps = [(each.after, each.layer) for each in report.differences]
    assert gaps == [("tokens", "layers.0.n1"), ("layers.2.v", "layers.2.o")]


def test_unloaded_positions_show_once():
    original = gpt2()
    port = port_gpt2(original)
    port.positions.reset_parameters()
    assert found(original, port, IDS) == [("unloaded", "positions")]


def test_padding_is_not_compared():
    original = gpt2()
    mask = torch.ones_like(IDS)
    mask[0, 4:] = 0
    assert_clean(original, port_gpt2(original), IDS, attention_mask=mask)
    assert found(original, port_gpt2(original), IDS, attention_mask=mask.flip(1))


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_resnet(is_trained):
    original = as_if_trained(resnet()) if is_trained else resnet()
    port = port_resnet(original)
    images = torch.randn(2, 3, 32, 32)
    assert_clean(original, port, images)
    port.blocks[0].skip[1].eps = 1e-3
    transpose(port.blocks[1].conv2)
    port.blocks[2].conv1.reset_parameters()
    port.blocks[3].conv2.padding = (2, 2)
    port.blocks[3].conv2.dilation = (2, 2)
    assert found(original, port, images) == [
        ("eps", "blocks.0.skip.1"),
        ("transposed", "blocks.1.conv2"),
        ("unloaded", "blocks.2.conv1"),
        ("attribute", "blocks.3.conv2"),
    ]


def test_statistics_that_were_not_loaded_and_train_mode():
    original = as_if_trained(resnet())
    port = port_resnet(original)
    images = torch.randn(2, 3, 32, 32)
    port.blocks[1].bn2.reset_running_stats()
    assert "its running_mean is all 0" in str(diff(original, port, images).differences[0])
    assert found(original, port_resnet(original).train(), images) == [("mode", "bn")]


@pytest.mark.parametrize("build", [gpt2, llama, bert, vit, resnet])
def test_a_model_against_itself(build):
    model = as_if_trained(build())
    batch = IDS if model.main_input_name == "input_ids" else torch.randn(2, 3, 16, 16)
    assert assert_clean(model, copy.deepcopy(model), batch).output_error == 0
    assert_clean(model.train(), model, batch)
    modes = [] if build in (llama, vit) else ["mode"]  # These two have no dropout.
    assert [kind for kind, _ in found(copy.deepcopy(model).eval(), model, batch)] == modes
    for dtype in (torch.bfloat16, torch.float16):
        report = assert_clean(model.eval(), copy.deepcopy(model).to(dtype), batch)
        assert f"These lose the most in {str(dtype).removeprefix('torch.')}, against float32" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "key"),
    [
        (bert, "encoder.layer.1.attention.self.query.weight"),
        (bert, "encoder.layer.0.output.LayerNorm.bias"),
        (bert, "embeddings.position_embeddings.weight"),
        (llama, "model.layers.1.input_layernorm.weight"),
        (vit, "embeddings.position_embeddings"),
    ],
)
def test_a_reload_with_a_missing_key(build, key, dtype):
    model = build()
    reloaded = type(model)(model.config).eval()
    reloaded.load_state_dict({name: each for name, each in model.state_dict().items() if name != key}, False)
    batch = torch.randn(2, 3, 16, 16) if build is vit else IDS
    if build is vit and dtype == torch.bfloat16:
        reloaded.embeddings.position_embeddings.data *= 10
    (difference,) = diff(model, reloaded.to(dtype), batch).differences
    assert difference.kind == "unloaded"
    assert key.rpartition(".")[0] in str(difference) and key.rpartition(".")[2] in str(difference)


def test_dropout_left_on_hides_no_other_fault():
    model = bert()
    other = copy.deepcopy(model).train()
    transpose(other.encoder.layer[1].attention.output.dense)
    first, second = diff(model, other, IDS).differences
    assert "the candidate is in train mode, so dropout is on in embeddings.dropout" in str(first)
    assert second.kind == "transposed"


def test_faults_in_a_llama():
    model = llama()

    def variant(**options):
        other = llama(**options)
        other.load_state_dict(model.state_dict())
        return diff(model, other, IDS).differences

    assert variant(attn_implementation="eager") == []
    assert "variance_epsilon=1e-05; the reference has 1e-06" in str(variant(rms_norm_eps=1e-5)[0])
    assert "applies the exact GELU, and the reference SiLU" in str(variant(hidden_act="gelu")[0])
    rotary = variant(rope_parameters={"rope_type": "default", "rope_theta": 100.0})[0]
    assert rotary.layer == "model.layers.0.self_attn.o_proj" and "rotary_emb.inv_freq" in str(rotary)


def test_grouped_queries_fused_in_the_candidate():
    model = llama()
    config = hf.Phi3Config(vocab_size=50, num_key_value_heads=2, rms_norm_eps=1e-6, pad_token_id=0, **SIZES)
    fused = hf.Phi3ForCausalLM(config).eval()
    fused.load_state_dict(model.state_dict(), strict=False)
    for new, old in zip(fused.model.layers, model.model.layers, strict=True):
        pieces = (old.self_attn.q_proj, old.self_attn.k_proj, old.self_attn.v_proj)
        new.self_attn.qkv_proj.weight.data = torch.cat([each.weight.data for each in pieces])
        new.mlp.gate_up_proj.weight.data = torch.cat([old.mlp.gate_proj.weight, old.mlp.up_proj.weight]).data
    assert_clean(model, fused, IDS)
    assert_clean(fused, model, IDS)
    model.model.layers[1].self_attn.k_proj.reset_parameters()
    assert found(fused, model, IDS) == [("unloaded", "model.layers.1.self_attn.k_proj")]


def test_a_cache_is_not_appended_to():
    model = llama()
    cache = model(IDS, use_cache=True).past_key_values
    assert_clean(model, copy.deepcopy(model).bfloat16(), IDS[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == IDS.size(1)


@pytest.mark.download
def test_pretrained_distilgpt2():
    original = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    text = "The quick brown fox jumps over the lazy dog, and then it runs back into the woods."
    ids = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    port = port_gpt2(original)
    assert_clean(original, port, ids)
    planted = [plant(port, fault, index) for index, fault in enumerate(reversed(FAULTS), start=2)]
    assert found(original, port, ids) == planted
    assert_clean(original, copy.deepcopy(original).bfloat16(), ids)


@pytest.mark.download
def test_pretrained_resnet50():
    original = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    images = torch.randn(1, 3, 96, 96)
    port = port_resnet(original)
    assert_clean(original, port, images)
    assert_clean(original, copy.deepcopy(port).bfloat16(), images)
    transpose(port.blocks[2].conv2)
    port.blocks[5].conv1.reset_parameters()
    port.blocks[9].bn3.eps = 1e-6
    port.blocks[15].relu = nn.GELU()
    assert found(original, port, images)[:4] == [
        ("transposed", "blocks.2.conv2"),
        ("unloaded", "blocks.5.conv1"),
        ("eps", "blocks.9.bn3"),
        ("activation", "blocks.15.conv2"),
    ]
