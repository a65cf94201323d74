import pytest
import torch

from some_families import on_families, on_one_family
from tiny_models import LAYERS, picture
from visual_depth import Cut, FastV, InputError, load_model
from visual_depth.backends.engine.adapters import new_adapter, save_adapter, stored_adapter
from visual_depth.backends.engine.generate import replies_to
from visual_depth.backends.engine.kernels import Dropout
from visual_depth.backends.engine.training import Distiller, Example, end_token, target_logits
from visual_depth.config.sections import Training
from visual_depth.families.flops import TRAINING_STATES
from visual_depth.requests import Adapter, Greedy, Request, Turn

TEXT = "What is this?"
SETTINGS = {
    "learning_rate": 5e-3,
    "micro_batch_size": 2,
    "loss": "cross_entropy",
    "gradient_checkpointing": False,
}
REQUESTS = [([picture(1)], TEXT), ([picture(2, 70, 24), picture(3)], "And these?"), ([], TEXT)]
TURNS = [Turn(tuple(images), text) for images, text in REQUESTS]
TARGETS = [[5, 6, 7, 8], [9], [10, 11]]


@pytest.fixture
def examples(vlm):
    return [Example(vlm.encode(turn), target) for turn, target in zip(TURNS, TARGETS, strict=True)]


def train(vlm, examples, steps, restore=None, save=None, dropout=0.1, budget=None, **settings):
    """The losses, and the logits after them."""
    torch.manual_seed(0)
    with new_adapter(vlm, rank=4, alpha=8, dropout=dropout) as adapted:
        distiller = Distiller(vlm.decoder, adapted, Cut(2), Training(**SETTINGS | settings), 0, budget)
        if restore:
            distiller.restore(restore)
        for _ in range(steps):
            distiller.step(examples)
        if save:
            distiller.save(save / "checkpoint")
            save_adapter(vlm, adapted, save / "adapter", Cut(2), vlm.model.name_or_path)
        adapted.eval()
        return distiller.losses, target_logits(vlm.decoder, examples, Cut(2)).detach().cpu()


@pytest.mark.parametrize("cut", range(LAYERS + 1))
def test_the_training_pass_equals_inference(vlm, oracle, examples, cut):
    logits = target_logits(vlm.decoder, examples, Cut(cut)).split([len(target) for target in TARGETS])
    for request, target, ours in zip(REQUESTS, TARGETS, logits, strict=True):
        stock = oracle.logits(oracle.extended(oracle.inputs(*request), target[:-1]), Cut(cut))[-len(target) :]
        engine = vlm.sweep(*request, [Cut(cut)], 1)[0].first_logits
        torch.testing.assert_close((ours, ours[0].cpu()), (stock, engine), atol=2e-4, rtol=0)


def test_in_training_a_method_sees_the_prompt_alone(vlm, examples):
    logits = target_logits(vlm.decoder, examples, FastV(0.4)).split([len(target) for target in TARGETS])
    for request, ours in zip(REQUESTS, logits, strict=True):
        torch.testing.assert_close(
            ours[0].cpu(), vlm.sweep(*request, [FastV(0.4)], 1)[0].first_logits, atol=2e-4, rtol=0
        )


def test_only_decoder_adapters_get_gradients(family, vlm, examples):
    with new_adapter(vlm, rank=4, alpha=8, dropout=0):
        target_logits(vlm.decoder, examples, Cut(2)).sum().backward()
        trained = {weight for weight in vlm.model.parameters() if weight.grad is not None}
        assert trained == {weight for name, weight in vlm.decoder.module.named_parameters() if "lora_" in name}
        # Experts get no adapter, and this model has one dense layer.
        assert len(trained) == 2 * (4 * LAYERS + 3 * (1 if family == "qwen3_vl_moe" else LAYERS))


@pytest.mark.parametrize("loss", ["cross_entropy", "kl"])
@on_one_family
def test_training_lowers_the_loss(vlm, examples, loss):
    losses, _ = train(vlm, examples, 12, loss=loss, dropout=0)
    assert losses[-1] < 0.8 * losses[0]


@on_families("llava", "qwen3_vl_moe", "gemma3")
def test_accumulation_and_checkpointing_change_nothing(vlm, examples):
    whole, _ = train(vlm, examples, 3, dropout=0, micro_batch_size=3)
    assert train(vlm, examples, 3, dropout=0, micro_batch_size=1, gradient_checkpointing=True)[0] == pytest.approx(
        whole, rel=1e-3
    )


@on_one_family
def test_a_batch_beyond_the_memory_budget_keeps_little_for_its_backward_pass_and_learns_the_same(vlm, examples):
    def trained(budget):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
            return train(vlm, examples, 4, budget=budget)[0], sum(kept)

    (losses, roomy), (tight_losses, tight) = trained(2**30), trained(1)
    assert tight_losses == pytest.approx(losses, rel=1e-5) and tight < roomy / 2
    # Under the cut, the later layers hold only the text. What fits so is not computed again, and of more only the rest.
    whole = sum(len(each.prompt.tokens) + len(each.target) - 1 for each in examples)
    text = whole - sum(int(each.prompt.tokens.is_image.sum()) for each in examples)
    needed = (2 * whole + (LAYERS - 2) * text) * TRAINING_STATES * vlm.decoder.shape.width * 4
    assert trained(needed)[1] == roomy and tight < trained(needed // 3)[1] < roomy


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    layer, ones = Dropout(0.05), torch.ones(999, 301)
    torch.manual_seed(1)
    first, second = layer(ones), layer(ones)
    torch.manual_seed(1)
    assert torch.equal(layer(ones), first) and not torch.equal(first, second) and layer.eval()(ones) is ones
    assert ((first == 0).float().mean(), first.mean()) == pytest.approx((0.05, 1), abs=0.002)


@on_one_family
def test_a_resumed_run_equals_an_unbroken_one(vlm, examples, tmp_path):
    train(vlm, examples, 2, save=tmp_path)
    resumed, unbroken = train(vlm, examples, 2, restore=tmp_path / "checkpoint"), train(vlm, examples, 4)
    torch.testing.assert_close(resumed, unbroken, atol=1e-4 if vlm.model.device.type == "cuda" else 0, rtol=0)


@on_families("llava", "qwen3_vl_moe", "gemma3")
def test_a_reloaded_adapter_gives_the_trained_logits_and_leaves_no_trace(vlm, examples, tmp_path):
    unadapted = vlm.sweep(*REQUESTS[0], [Cut(2)])[0].first_logits
    _, trained = train(vlm, examples, 3, save=tmp_path)
    adapter = Adapter(tmp_path / "adapter", "digest")
    (adapted,) = replies_to(vlm, [Request(TURNS[0], Cut(2), Greedy(32), TURNS[0], adapter)], keep_logits=True)
    with pytest.raises(InputError, match=r"trained for Cut\(layer=2\)"):
        replies_to(vlm, [Request(TURNS[0], Cut(3), Greedy(1), adapter=adapter)])
    own, base = trained[0].log_softmax(-1), vlm.sweep(*REQUESTS[0], [Cut(LAYERS)], 1)[0].first_logits.log_softmax(-1)
    assert adapted.first_token_kl == pytest.approx(float(own.exp() @ (own - base)), rel=1e-2)
    torch.testing.assert_close(adapted.first_logits, trained[0], atol=2e-4, rtol=0)
    assert not torch.allclose(adapted.first_logits, unadapted, atol=1e-2)
    assert torch.equal(vlm.sweep(*REQUESTS[0], [Cut(2)])[0].first_logits, unadapted)


@on_one_family
def test_an_adapter_is_refused_by_another_model(vlm, family, tiny_folder, examples, tmp_path):
    train(vlm, examples, 1, save=tmp_path)
    with (
        pytest.raises(InputError, match="other weights"),
        stored_adapter(load_model(tiny_folder(family, 1)), tmp_path / "adapter", [Cut(2)]),
    ):
        pass


@on_one_family
def test_a_loss_that_is_not_finite_stops_training(vlm, examples):
    with pytest.raises(InputError, match="not finite at step"):
        train(vlm, examples, 5, learning_rate=1e30)


def test_the_end_token_that_is_taught_is_the_one_that_base_wrote(vlm, oracle):
    ends = []
    for n in range(6):
        inputs = oracle.inputs([picture(n)], "What?")
        *written, last = oracle.model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=40)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()
        if last in vlm.end_tokens:
            ends.append(last)
            assert end_token(vlm, Turn((picture(n),), "What?"), written) == last
    assert set(ends) - {vlm.processor.tokenizer.eos_token_id}
