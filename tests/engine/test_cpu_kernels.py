"""The tuned path as each kind of CPU runs it. The tiny models' layers are too small for it, so they are let in."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from oracle import Oracle
from some_families import on_families
from tiny_models import LAYERS, picture
from visual_depth import Cut, Method, ToMe, apply, load_model
from visual_depth.backends import loading
from visual_depth.backends.engine import kernels
from visual_depth.backends.engine.adapters import new_adapter
from visual_depth.backends.engine.kernels import Cpu, Product, padded_count, this_cpu, tile_attention
from visual_depth.backends.engine.self_check import TOLERANCES, check
from visual_depth.backends.engine.training import Example, target_logits
from visual_depth.methods.suits import view_of
from visual_depth.requests import Turn

TEXT = "What is this?"
# Each runs on whatever instructions this machine has. Only bfloat16 cannot be pretended.
CPUS = {
    "amd-avx512": Cpu(has_onednn=True, has_avx512=True, is_amd=True),
    "amd-avx2": Cpu(has_onednn=True, is_amd=True),
    "intel": Cpu(has_onednn=True, has_avx512=True),
    "no-onednn": Cpu(),
}

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def pretend(monkeypatch):
    def be(name, **changes):
        cpu = replace(CPUS[name], **{"has_bfloat16": this_cpu().has_bfloat16 and CPUS[name].has_onednn} | changes)
        for module in (kernels, loading):
            monkeypatch.setattr(module, "this_cpu", lambda: cpu)

    monkeypatch.setattr(kernels, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "FEWEST_PATCHES", 1)
    monkeypatch.setattr(kernels, "QUERIES_AT_ONCE", 20)
    be("amd-avx512")
    return be


@pytest.fixture
def bfloat16_products(monkeypatch):
    """Where oneDNN has no bfloat16, its float32 product stands in, and the result is rounded."""
    onednn = kernels._onednn

    def widened(rows, weight, bias, *activation):
        return onednn(rows, weight.float(), None if bias is None else bias.float(), *activation)

    if not this_cpu().has_bfloat16:
        monkeypatch.setattr(kernels, "_onednn", widened)


@pytest.fixture
def load(pretend, tiny_folder):
    return lambda family, dtype="float32": load_model(tiny_folder(family), dtype=dtype, device="cpu")


def test_float32_equals_the_oracle_token_for_token(family, load, oracle, images):
    vlm, cuts = load(family), [Cut(1), Cut(LAYERS)]
    assert check(vlm, Turn(tuple(images), TEXT)).size < 1e-4
    expected = [oracle.generate(oracle.inputs(images, TEXT), cut, 6) for cut in cuts]
    assert [reply.token_ids for reply in vlm.sweep(images, TEXT, cuts, 6)] == expected
    assert vlm.sweep(images, TEXT, cuts[:1], 6)[0].token_ids == expected[0]


def test_bfloat16_passes_the_self_check_with_its_states_and_logits_in_float32(family, load, images):
    vlm = load(family, "bfloat16")
    assert check(vlm, Turn(tuple(images), TEXT)).size < TOLERANCES[torch.bfloat16] / 2
    states, (reply,) = vlm.states(images, TEXT), vlm.sweep(images, TEXT, [Method()], 1)
    for values in (states.text[-1], reply.first_logits):
        assert values.dtype == torch.float32 and not torch.equal(values, values.bfloat16().float())


def test_the_states_of_bfloat16_are_those_that_its_weights_give_in_float32(family, load, tiny_folder):
    stock = Oracle.load(tiny_folder(family))
    for weight in stock.model.parameters():
        weight.data = weight.data.bfloat16().float()
    own = load(family, "bfloat16").states([], TEXT).text
    stock.decoder.layers[0].register_forward_pre_hook(lambda _, args: (own[:1], *args[1:]))  # Gemma scales in 16 bits.
    torch.testing.assert_close(own, stock.states(stock.inputs([], TEXT)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("packs", [True, False])
def test_a_product_and_its_gradient_equal_those_in_float64(pretend, cpu, dtype, packs):
    pretend(cpu)
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40, dtype=dtype).requires_grad_(False)
    product, precision = Product(layer, kernels.computed_in(dtype), packs), 8 * torch.finfo(dtype).eps
    for shape in ([1], [2, 1], [1, 37], [131], [3, 67]):
        rows, gradient = torch.randn(*shape, 24, dtype=dtype, requires_grad=True), torch.randn(*shape, 40, dtype=dtype)
        (result := product(rows)).backward(gradient)
        expected = rows.double() @ layer.weight.double().T + layer.bias.double()
        for found in (result, product(rows.detach())):
            torch.testing.assert_close(found, expected.to(dtype), rtol=precision, atol=precision)
        back = gradient.double() @ layer.weight.double()
        torch.testing.assert_close(rows.grad, back.to(dtype), rtol=precision, atol=precision)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_biased", [False, True])
def test_attention_equals_torchs_in_float64(pretend, bfloat16_products, cpu, dtype, is_biased):
    pretend(cpu, has_bfloat16=True)
    torch.manual_seed(0)
    parts = [torch.randn(3, 53, 3, 12).to(dtype).transpose(1, 2) for _ in range(3)]
    bias = torch.randn(1, 1, 1, 53).to(dtype) if is_biased else None
    wide = [part if part is None else part.double() for part in (*parts, bias)]
    expected, precision = scaled_dot_product_attention(*wide, scale=0.3).to(dtype), 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(tile_attention(*parts, bias, scale=0.3), expected, rtol=precision, atol=precision)


@pytest.mark.parametrize("offset", [-200, -40, -18, 0, 44, 52, 200])
def test_attention_in_bfloat16_ignores_a_shift_of_all_scores(pretend, bfloat16_products, offset):
    pretend("amd-avx512", has_bfloat16=True)
    query, key, value = torch.zeros(3, 1, 1, 32, 4, dtype=torch.bfloat16)
    query[..., 0], key[..., 0], value[..., :16, :] = 1, offset, 1
    key[..., :16, 0] += 2  # Half of the keys get e² times the weight of the others.
    found = tile_attention(query, key, value, scale=1.0).float()
    torch.testing.assert_close(found, torch.tensor(2.0).sigmoid().expand_as(found), rtol=0.01, atol=0)


@given(st.integers(1, 100_000))
def test_padding_adds_at_most_an_eighth(rows):
    assert rows <= padded_count(rows) == padded_count(padded_count(rows)) <= 1.125 * rows


def test_onednn_meets_few_shapes_since_it_keeps_a_kernel_for_each(pretend, monkeypatch):
    kernel, shapes = torch.ops.mkldnn._linear_pointwise.default, set()

    def noting(rows, *others):
        shapes.add(rows.shape[:-1].numel())
        return kernel(rows, *others)

    monkeypatch.setattr(torch.ops.mkldnn._linear_pointwise, "default", noting)
    product = Product(torch.nn.Linear(4, 4).requires_grad_(False), torch.float32, packs=True)
    assert [len(product(torch.ones(rows, 4))) for rows in range(1, 1025)] == list(range(1, 1025))
    assert len(shapes) <= 72


@on_families("smolvlm", "qwen3_vl")
def test_the_kernels_change_no_count_of_flops(family, pretend, load, images):
    def flops():
        vlm = load(family)
        return [reply.trace.vision_flops for reply in vlm.sweep(images, TEXT, [Method(), ToMe(0.5)], 1)]

    tuned = flops()
    pretend("no-onednn")
    assert tuned == flops() and tuned[0] > tuned[1] > 0


@on_families("smolvlm", "gemma3")
def test_an_adapter_gets_the_gradient_that_torchs_own_kernels_give(family, pretend, load, images):
    def gradients():
        vlm = load(family)
        torch.manual_seed(0)
        with new_adapter(vlm, rank=2, alpha=4, dropout=0) as adapted:
            example = Example(vlm.encode(Turn(tuple(images), TEXT)), [5, 6, 7])
            target_logits(vlm.decoder, [example], Cut(2)).square().mean().backward()
            return torch.cat([weight.grad.flatten() for weight in adapted.parameters() if weight.requires_grad])

    tuned = gradients()
    pretend("no-onednn")
    assert tuned.abs().max() > 1e-3
    torch.testing.assert_close(tuned, gradients(), rtol=1e-3, atol=1e-5)


@on_families("smolvlm")
@pytest.mark.parametrize("method", [Method(), ToMe(0.5)], ids=str)
def test_the_tower_spends_no_pass_on_its_gelu_on_transposed_states_or_in_torchs_attention(family, load, images, method):
    vlm = load(family)
    layer, contiguous = vlm.model.model.vision_model.encoder.layers[0], []
    layer.register_forward_pre_hook(lambda _, args: contiguous.append(args[0].is_contiguous()))
    with torch.profiler.profile() as profile, torch.inference_mode():
        vlm.encoder.run_tower(vlm.chat(Turn(tuple(images), TEXT)), view_of(method, LAYERS))
    ran = {event.key for event in profile.key_averages()}
    assert contiguous and all(contiguous) and "mkldnn::_linear_pointwise" in ran
    assert not ran & {"aten::gelu", "aten::scaled_dot_product_attention"}


@on_families("smolvlm")
def test_an_applied_setting_follows_weights_that_change_and_leaves_nothing_behind(family, pretend, tiny_folder):
    stock = Oracle.load(tiny_folder(family))
    inputs, tower = stock.inputs([picture(1)], TEXT), stock.model.model.vision_model
    undo = apply(stock.model, stock.processor, ToMe(1.0))
    stock.logits(inputs)
    tower.encoder.layers[0].mlp.fc1.weight.data.neg_()
    applied = stock.logits(inputs)
    stock.model(**inputs).logits.sum().backward()
    assert tower.encoder.layers[0].mlp.fc1.weight.grad.any()
    undo()
    assert not any("forward" in vars(module) for module in stock.model.modules())
    torch.testing.assert_close(applied, stock.logits(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_is_bfloat16_only_where_the_cpu_computes_it(pretend, load, has_bfloat16, dtype):
    pretend("intel", has_bfloat16=has_bfloat16)
    assert load("llava", "auto").model.dtype == dtype


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ({"cpu_name": "AMD EPYC 9B45", "avx512_f": True, "avx512_bf16": True}, (True, True)),
        ({"cpu_name": "AMD EPYC 7B13", "avx2": True, "avx512_bf16": False}, (False, False)),
        ({"cpu_name": "Intel Xeon Platinum 8481C", "avx512_f": True, "amx_bf16": True}, (True, False)),
        ({"cpu_name": "Intel Xeon Gold 6230", "avx512_f": True}, (False, False)),  # oneDNN would emulate it.
        ({"cpu_name": "Neoverse V2", "bf16": True}, (True, False)),
    ],
)
def test_a_cpu_is_known_by_what_it_reports(monkeypatch, reported, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: reported)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    cpu = this_cpu.__wrapped__()
    assert (cpu.has_bfloat16, cpu.has_slow_blas) == expected


@pytest.mark.slow
def test_all_of_the_above_on_the_cpus_own_widest_instructions():
    if os.environ["ONEDNN_MAX_CPU_ISA"] == "ALL" or not torch.cpu.get_capabilities().get("avx512_f"):
        pytest.skip("the other tests have used all the instructions that this CPU has")
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    run = subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
