import contextlib
import copy
import os

import pytest
import torch

import memhammer as mh
from memhammer import kernels

transformers = pytest.importorskip("transformers")

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
TOKENS = torch.tensor([[5, 9, 2, 77, 31, 8, 4], [0, 0, 0, 12, 50, 3, 64]])


def random_model(config, dtype=torch.float16):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def both_ways(model, run, reference="sdpa"):
    """What `run` returns with our attention and with Transformers' own."""
    on_cpu = model.device.type == "cpu"
    with torch.no_grad(), mh.simulate("gfx1151") if on_cpu else contextlib.nullcontext() as record:
        model.set_attn_implementation(reference)
        expected = run()
        model.set_attn_implementation(kernels.register_with_transformers())
        result = run()
    assert not on_cpu or record.launches
    return result, expected


def generate(model, tokens, mask, count, **options):
    done = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return done.sequences, torch.stack(done.logits).float()


@pytest.mark.parametrize(("rows", "cache"), [(1, "dynamic"), (2, "dynamic"), (1, "static")])
def test_generation_matches_sdpa_with_and_without_padding(rows, cache):
    model, tokens = random_model(transformers.LlamaConfig(**SHAPE)), TOKENS[:rows]
    ours, sdpa = both_ways(
        model, lambda: generate(model, tokens, tokens != 0, 3, cache_implementation=cache)
    )
    assert torch.equal(ours[0], sdpa[0])
    torch.testing.assert_close(ours[1], sdpa[1], atol=0.02, rtol=0)


def test_a_window_and_a_softcap_apply():
    config = transformers.Gemma2Config(
        **SHAPE, sliding_window=3, attn_logit_softcapping=1.0, query_pre_attn_scalar=4
    )
    model = random_model(config)
    ours, eager = both_ways(model, lambda: model(TOKENS[:1]).logits, reference="eager")
    torch.testing.assert_close(ours, eager, atol=0.02, rtol=0)


def test_a_float32_model_is_told_of_the_rounding():
    model = random_model(transformers.LlamaConfig(**SHAPE), torch.float32)
    with pytest.warns(UserWarning, match="float16"):
        ours, sdpa = both_ways(model, lambda: model(TOKENS[:1]).logits)
    torch.testing.assert_close(ours, sdpa, atol=0.02, rtol=0)


def test_what_cannot_be_done_is_refused():
    attend = transformers.AttentionInterface()[kernels.register_with_transformers()]
    x = torch.zeros(1, 2, 3, 32, dtype=torch.float16)
    for option in ({"output_attentions": True}, {"indices": TOKENS}):
        with pytest.raises(ValueError, match=next(iter(option))):
            attend(None, x, x, x, None, **option)
    for name in ("sdpa", "eager", "some/repository", "my_flash", "our_sdpa"):
        with pytest.raises(ValueError, match=name):
            kernels.register_with_transformers(name)


def load(kind, config, implementation):
    """As `from_pretrained` does it: unlike `set_attn_implementation`, that checks nothing."""
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "dtype": torch.float16}
    return getattr(transformers, kind).from_config(copy.deepcopy(config), **options).eval()


@pytest.mark.parametrize(
    "config",
    [
        transformers.BloomConfig(vocab_size=97, hidden_size=64, n_head=2, n_layer=1),
        transformers.MPNetConfig(**SHAPE),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_with_its_own_attention_code_is_refused(config):
    model = load("AutoModel", config, kernels.register_with_transformers())
    with pytest.raises(ValueError, match=f"{type(config).__name__} has attention code of its own"):
        model(TOKENS[:1])


def test_a_model_that_was_not_written_for_sdpa_stays_causal():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sides = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.PegasusXConfig(
        vocab_size=97, d_model=64, block_size=4, init_std=0.15, **sides
    )
    with torch.no_grad(), mh.simulate("gfx1151") as run:
        ours, eager = (
            load("AutoModel", config, name)(TOKENS, TOKENS != 0, TOKENS).last_hidden_state
            for name in (kernels.register_with_transformers(), "eager")
        )
    assert run.launches
    torch.testing.assert_close(ours, eager, atol=0.02, rtol=0)


def test_the_mask_does_not_break_a_compiled_graph():
    model = random_model(transformers.MistralConfig(**SHAPE, sliding_window=3))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    ours, sdpa = both_ways(model, lambda: compiled(TOKENS, TOKENS != 0).logits[TOKENS != 0])
    torch.testing.assert_close(ours, sdpa, atol=0.02, rtol=0)


def test_a_pretrained_model_generates_the_same_tokens():
    chosen = os.environ.get("MEMHAMMER_TEST_MODEL")
    name = chosen or "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    except OSError as error:
        if chosen:
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    for prompts in (["The capital of France is"], ["One, two, three, four, five,", "Water is"]):
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        ours, sdpa = both_ways(
            model, lambda b=batch: generate(model, b.input_ids, b.attention_mask, 4)[0]
        )
        assert tokenizer.batch_decode(ours) == tokenizer.batch_decode(sdpa)


@pytest.mark.gpu
def test_a_llama_shaped_model_gives_matching_logits():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = random_model(transformers.LlamaConfig(vocab_size=1000, **sizes, **heads))
        tokens = torch.randint(1, 1000, (3, 300))
        padded = torch.arange(300) >= torch.tensor([[0], [17], [250]])

    def prompt_then_token(mask):
        first = model(tokens[:, :-1], attention_mask=mask[:, :-1])
        last = model(tokens[:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
        return torch.cat([first.logits, last.logits], 1)[mask].float()

    for mask in (torch.ones_like(padded), padded):
        ours, sdpa = both_ways(model, lambda mask=mask: prompt_then_token(mask))
        assert ((ours - sdpa).norm(dim=-1) / sdpa.norm(dim=-1)).max() < 0.01
