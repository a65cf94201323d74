"""A tiny random model of each family, built with its real transformers classes and saved to a folder."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LAYERS = 4
# Shorter than a prompt, so that the last token sees only part of the image.
WINDOW = 26
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEMPLATE = (
    "{% for message in messages %}USER: {% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}\nBOT:"
)


def picture(seed, width=40, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chart(seed, width=72, height=48):
    """Noise in a corner, on a ground that is white above and slightly grainy below."""
    rng, pixels = np.random.default_rng(seed), np.full((height, width, 3), 255, np.uint8)
    pixels[2 * height // 3 :] -= rng.integers(0, 6, (height - 2 * height // 3, width, 3), dtype=np.uint8)
    pixels[: height // 4, : width // 4] = picture(seed, width // 4, height // 4)
    return Image.fromarray(pixels)


def _tokenizer(**named_tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", extra_special_tokens=named_tokens
    )


def _decoder(tokenizer, model_type, **more):
    ids = {
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    return {"model_type": model_type, "vocab_size": len(tokenizer), **ids, **DECODER, **more}


def _llava(processor_class, config_class, image_processor, decoder, **more):
    tokenizer = _tokenizer(image_token="<image>")
    processor = processor_class(
        image_processor,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>\n"),
    )
    return processor, config_class(
        text_config=_decoder(tokenizer, **decoder, num_key_value_heads=4),
        vision_config={"model_type": "clip_vision_model", "image_size": 24, "patch_size": 8, **TOWER},
        image_token_index=tokenizer.image_token_id,
        **more,
    )


CLIP_SIZE = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}


def llava():
    return _llava(hf.LlavaProcessor, hf.LlavaConfig, hf.CLIPImageProcessor(**CLIP_SIZE), {"model_type": "llama"})


def llava_next():
    grids = {"image_grid_pinpoints": [[24, 48], [48, 24]]}
    images = hf.LlavaNextImageProcessor(**CLIP_SIZE, **grids)
    decoder = {"model_type": "mistral", "sliding_window": WINDOW}
    return _llava(hf.LlavaNextProcessor, hf.LlavaNextConfig, images, decoder, **grids)


def smolvlm():
    tokenizer = _tokenizer(image_token="<image>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE.replace("IMAGE", "<image>"))
    return processor, hf.Idefics3Config(
        text_config=_decoder(tokenizer, "llama"),
        vision_config={"image_size": 32, "patch_size": 8, **TOWER},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _qwen(processor_class, config_class, model_type, tower, videos=hf.Qwen2VLVideoProcessor, **more):
    markers = {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_start": "<|in|>",
        "vision_end": "<|out|>",
    }
    tokenizer = _tokenizer(**{f"{name}_token": token for name, token in markers.items()})
    images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 40 * 40})
    template = TEMPLATE.replace("IMAGE", "<|in|><|image_pad|><|out|>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return processor_class(images, tokenizer, videos(), chat_template=template), config_class(
        text_config=_decoder(tokenizer, model_type, **{"rope_parameters": rope, **more}),
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4, **tower},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()},
    )


def qwen2_5_vl():
    tower = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "window_size": 16}
    tower["fullatt_block_indexes"] = [1]
    return _qwen(hf.Qwen2_5_VLProcessor, hf.Qwen2_5_VLConfig, "qwen2_5_vl_text", tower)


def qwen2_vl():
    tower = {"embed_dim": 32, "hidden_size": 64}
    late_windows = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
    return _qwen(hf.Qwen2VLProcessor, hf.Qwen2VLConfig, "qwen2_vl_text", tower, **late_windows)


def _qwen3(config_class, model_type, **more):
    tower = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 16}
    tower |= {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    # As in the real ones, the heads together are wider than the model.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    more |= {"head_dim": 32, "rope_parameters": rope}
    return _qwen(hf.Qwen3VLProcessor, config_class, model_type, tower, hf.Qwen3VLVideoProcessor, **more)


def qwen3_vl():
    return _qwen3(hf.Qwen3VLConfig, "qwen3_vl_text")


def qwen3_vl_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]}
    return _qwen3(hf.Qwen3VLMoeConfig, "qwen3_vl_moe_text", **experts)


def gemma3():
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = hf.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = hf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("IMAGE", "<boi>"), image_seq_length=9)
    decoder = {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        # The stock model ignores both. If a release applies them, the tests against it fail.
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 2.0,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 8.0},
        },
    }
    return processor, hf.Gemma3Config(
        text_config=_decoder(tokenizer, "gemma3_text", **decoder),
        vision_config={"image_size": 48, "patch_size": 8, "vision_use_head": False, **TOWER},
        mm_tokens_per_image=9,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )


def llava_onevision():
    tokenizer = _tokenizer(image_token="<image>", video_token="<video>")
    grids = {"image_grid_pinpoints": [[24, 48], [48, 24], [48, 48], [48, 72]]}
    tiling = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4"}
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size={"height": 24, "width": 24}, **grids),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=9,
        chat_template=TEMPLATE.replace("IMAGE", "<image>\n"),
        **tiling,
    )
    tower = {"model_type": "siglip_vision_model", "image_size": 24, "patch_size": 8, "vision_use_head": False}
    return processor, hf.LlavaOnevisionConfig(
        text_config=_decoder(tokenizer, "qwen2"),
        vision_config={**tower, **TOWER},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        **grids,
        **tiling,
    )


def internvl():
    tokenizer = _tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG>",
        video_token="<video>",
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=3)
    template = TEMPLATE.replace("IMAGE", "<IMG>\n")
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, chat_template=template)
    return processor, hf.InternVLConfig(
        text_config=_decoder(tokenizer, "qwen2"),
        vision_config={"image_size": [32, 32], "patch_size": [8, 8], **TOWER},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )


def _qwen3_5(config_class, model_type, **more):
    tower = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    more |= {"head_dim": 32, "rope_parameters": rope, "layer_types": ["linear_attention", "full_attention"] * 2}
    more |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    processor, config = _qwen(hf.Qwen3VLProcessor, config_class, model_type, tower, hf.Qwen3VLVideoProcessor, **more)
    processor.chat_template += "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"
    return processor, config


def qwen3_5():
    return _qwen3_5(hf.Qwen3_5Config, "qwen3_5_text")


def qwen3_5_moe():
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 16,
    }
    return _qwen3_5(hf.Qwen3_5MoeConfig, "qwen3_5_moe_text", **experts)


def gemma4(**more):
    sound = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>", **sound)
    images, template = hf.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=140), TEMPLATE.replace("IMAGE", "<soft>")
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor(), template
    )
    decoder = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 30.0}
    decoder |= {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": len(tokenizer),
    }
    decoder |= more or {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    return processor, hf.Gemma4Config(
        text_config=_decoder(tokenizer, "gemma4_text", **decoder),
        vision_config={
            "patch_size": 2,
            "head_dim": 16,
            "num_key_value_heads": 2,
            "position_embedding_size": 256,
            **TOWER,
        },
        tie_word_embeddings=False,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )


def gemma4_moe():
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    return gemma4(**experts, hidden_size_per_layer_input=0, attention_k_eq_v=True, use_bidirectional_attention="vision")


def pixtral():
    """A LLaVA in all but its tower, under a `model_type` that the project never names."""
    tokenizer = _tokenizer(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
    template = TEMPLATE.replace("IMAGE", "[IMG]")
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2, chat_template=template)
    return processor, hf.Mistral3Config(
        text_config=_decoder(tokenizer, "mistral", sliding_window=None),
        vision_config={"model_type": "pixtral", "image_size": 64, "patch_size": 4, **TOWER},
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )


# Stock `generate` runs these.
OUTSIDE_THE_ENGINE = {build.__name__: build for build in (qwen3_5, qwen3_5_moe, gemma4, gemma4_moe, pixtral)}
BUILDERS = {
    build.__name__: build
    for build in (
        smolvlm,
        llava,
        llava_next,
        llava_onevision,
        qwen2_5_vl,
        qwen2_vl,
        qwen3_vl,
        qwen3_vl_moe,
        gemma3,
        internvl,
    )
}


def save_tiny_model(family, folder, seed=0):
    processor, config = (BUILDERS | OUTSIDE_THE_ENGINE)[family]()
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        # The stock initialisation is so small that neither the image nor attention would sway a token.
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.3 * (weight.shape[-1] if ".experts." in name else weight[0].numel()) ** -0.5)
        # As in a trained model, the image placeholder is never the likeliest token.
        model.get_output_embeddings().weight[config.image_token_id] = 0
    # Defaults that must not leak into a study, and enough end tokens that replies differ in length.
    model.generation_config = hf.GenerationConfig(
        eos_token_id=[processor.tokenizer.eos_token_id, *range(100, 112)],
        pad_token_id=processor.tokenizer.pad_token_id,
        do_sample=True,
        top_k=1,
        repetition_penalty=1.5,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
