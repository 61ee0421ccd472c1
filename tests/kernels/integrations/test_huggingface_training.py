import contextlib
import os

import pytest
import torch

import memhammer as mh
from memhammer import kernels

transformers = pytest.importorskip("transformers")


def loss_and_gradients(model, implementation, batch):
    model.set_attn_implementation(implementation)
    model.zero_grad()
    with mh.simulate("gfx942"):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
    return loss.item(), torch.cat([p.grad.flatten().float() for p in model.parameters()])


def check_against_sdpa(model, batch):
    """Ours is as near to SDPA in float32 as SDPA in 16 bits is, within a factor of two."""
    ours = loss_and_gradients(model, kernels.register_with_transformers(), batch)
    sdpa = loss_and_gradients(model, "sdpa", batch)
    exact = loss_and_gradients(model.float(), "sdpa", batch)
    errors = [float((x[1] - exact[1]).norm() / exact[1].norm()) for x in (ours, sdpa)]
    print(f"losses {ours[0]:.4f}, {sdpa[0]:.4f}, {exact[0]:.4f}; errors of the gradients {errors}")
    assert ours[0] == pytest.approx(sdpa[0], rel=2**-7)
    assert errors[0] <= 2 * errors[1]


def test_a_model_has_sdpas_gradients():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=97, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.15, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).train()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(97, (2, 20))
    check_against_sdpa(model, {"input_ids": tokens, "labels": tokens})


@pytest.mark.skipif(not os.environ.get("MEMHAMMER_THOROUGH"), reason="set MEMHAMMER_THOROUGH=1")
def test_a_pretrained_model_has_sdpas_gradients():
    name = os.environ.get("MEMHAMMER_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is Paris, on the Seine.", "Water is wet."]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    check_against_sdpa(model, {**batch, "labels": labels})


def loss_curve(implementation, replaced=False):
    """Each sequence counts in steps of its own, which only attention can find out."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(
        vocab_size=512, num_attention_heads=8, num_key_value_heads=2, **sizes
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation
        )
        starts, strides = torch.randint(512, (50, 8, 1)), torch.randint(1, 5, (50, 8, 1))
        batches = (starts + strides * torch.arange(512)) % 512
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    with kernels.replace_sdpa() if replaced else contextlib.nullcontext():
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.gpu
def test_a_llama_shaped_model_follows_sdpas_loss_curve():
    sdpa = loss_curve("sdpa")
    assert sdpa[-1] < sdpa[0] / 2
    for ours in (
        loss_curve(kernels.register_with_transformers()),
        loss_curve("sdpa", replaced=True),
    ):
        print(
            f"loss {ours[0]:.3f} to {ours[-1]:.3f}, at most {(ours / sdpa - 1).abs().max():.3%} off"
        )
        torch.testing.assert_close(ours, sdpa, rtol=0.01, atol=0)
