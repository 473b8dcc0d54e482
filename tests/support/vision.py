"""Tiny vision-language models, pictures, and transformers' own inputs for them."""

import asyncio
import base64
import copy
import io
import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional

from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.text.images import Images
from support import oracle
from support.models import (
    GEMMA3,
    GEMMA4_EXPERTS,
    GEMMA4_LARGE,
    GEMMA4_SMALL,
    MINISTRAL3,
    QWEN3_5,
    QWEN3_5_EXPERTS,
    SIZES,
    VOCAB,
    randomise,
    tokenizer,
)

IMAGE = VOCAB  # the token
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 40}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_QWEN_TEXT = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
}
VISION_MODELS = {
    "idefics3": (
        {"model_type": "llama", "pad_token_id": 0},
        _TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 4},
    ),
    "qwen2_5_vl": (_QWEN_TEXT, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (
        _QWEN_TEXT | {"head_dim": 16},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    ),
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_TOWER = _TOWER | _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 256}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_GEMMA_VOCAB = VOCAB + 8
# Families whose slower tests are left to the long tests.
MORE_VISION_MODELS = {
    "qwen3_vl_moe": (
        VISION_MODELS["qwen3_vl"][0] | _EXPERTS | {"mlp_only_layers": [1]},
        VISION_MODELS["qwen3_vl"][1],
    ),
    "mistral3": (
        MINISTRAL3 | {"model_type": "ministral3"},
        _TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 4},
    ),
    "qwen3_5": (QWEN3_5, _QWEN_TOWER | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (QWEN3_5_EXPERTS, _QWEN_TOWER | {"num_position_embeddings": 16}),
}
# An image has 16 tokens in Gemma 3, and up to 70 in Gemma 4. The windows have 12.
GEMMA_VISION_MODELS = {
    "gemma3": (
        GEMMA3 | {"final_logit_softcapping": 4.0},
        _TOWER | _LAYERS | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
    ),
    # As the E2B, whose tower is clamped and whose images are causal.
    "gemma4": (
        GEMMA4_SMALL | {"vocab_size_per_layer_input": _GEMMA_VOCAB},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-moe": (GEMMA4_EXPERTS | _BOTH_WAYS, _GEMMA4_TOWER | {"standardize": True}),
    "gemma4_unified": (
        GEMMA4_LARGE | _BOTH_WAYS | {"sliding_window": 70},
        {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
    ),
}
_GEMMA_MARKS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA_MARKS |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}


def _save_gemma(name, folder, text, tower):
    family, more = name.partition("-")[0], {"mm_tokens_per_image": 16, "image_token_index": IMAGE}
    if family != "gemma3":
        more = {"image_token_id": IMAGE, "audio_token_id": IMAGE + 3, "video_token_id": IMAGE + 7}
    config = transformers.AutoConfig.for_model(
        family, text_config=SIZES | text | {"vocab_size": _GEMMA_VOCAB}, vision_config=tower, **more
    )
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    for key, buffer in model.named_buffers():  # with bounds that are often reached
        if key.endswith(("_min", "_max", "std_bias", "std_scale")):
            size = torch.empty_like(buffer).uniform_(0.8, 1.6).bfloat16()
            buffer.copy_(-size if key.endswith("_min") else size)
    model.save_pretrained(folder)
    own = tokenizer()
    own.add_tokens([*_GEMMA_MARKS.values()], special_tokens=True)
    own.add_tokens(["\n\n", "\n\n\n"])  # as Gemma's has
    own.chat_template = TEMPLATE.replace("<image>\n", "<boi>" if family == "gemma3" else "<image>")
    own.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"
    named = _GEMMA_MARKS | {"extra_special_tokens": _GEMMA_MARKS}  # as in the published files
    settings.write_text(json.dumps(json.loads(settings.read_text()) | named))
    if family == "gemma3":
        pictures = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}).to_dict()
        pictures["do_convert_rgb"] = None  # as in the published file
        (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    else:
        pictures = {"image_processor": {"patch_size": 2, "max_soft_tokens": 70}}
        (folder / "processor_config.json").write_text(json.dumps(pictures))
    return folder


def save_vision_model(name, folder, **changes):
    text, tower = copy.deepcopy((VISION_MODELS | MORE_VISION_MODELS | GEMMA_VISION_MODELS)[name])
    if name.startswith("gemma"):
        return _save_gemma(name, folder, text | changes, tower)
    config = transformers.AutoConfig.for_model(
        name,
        text_config=SIZES | text | {"vocab_size": VOCAB + 4} | changes,
        vision_config=tower,
        image_token_id=IMAGE,
    )
    torch.manual_seed(0)
    randomise(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    own = tokenizer()
    marks = ["<fake_token_around_image>", "<end_of_utterance>"]
    marks = ["[IMG_BREAK]", "[IMG_END]"] if name == "mistral3" else marks
    own.add_tokens(["<image>", *marks], special_tokens=True)
    own.chat_template = TEMPLATE
    own.save_pretrained(folder)
    if name == "idefics3":
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        pictures = transformers.Idefics3ImageProcessorPil(**sizes)
        transformers.Idefics3Processor(
            pictures, own, image_seq_len=16, chat_template=TEMPLATE
        ).save_pretrained(folder)
    elif name == "mistral3":
        size = {"longest_edge": 64}
        transformers.PixtralImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    else:
        size = {"shortest_edge": 64, "longest_edge": 4096}
        transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    return folder


def picture(seed=0, width=56, height=24):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(image, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def small_step(deployment, tokens):
    """So many tokens for a step, or a few more than an image has if none may be cut."""
    vision = deployment.spec.vision
    return max(tokens, 75) if vision and vision.both_ways and vision.kind != "gemma3" else tokens


def place(deployment, tokens, pictures):
    """The prompt as a router hands it to the engine."""
    images = Images(deployment, Settings(model="m"))
    return asyncio.run(images.place(tokens, [data_url(each) for each in pictures], 512))


def picture_inputs(base, pictures):
    """What the oracle is given beside the tokens."""
    family = transformers.AutoConfig.from_pretrained(base).model_type
    if family == "mistral3":
        processor = transformers.PixtralImageProcessorPil.from_pretrained(base)
        return dict(processor(images=pictures, patch_size=8, return_tensors="pt"))
    if family == "idefics3":
        processor = transformers.AutoProcessor.from_pretrained(base)
        inputs = processor(text="<image>" * len(pictures), images=[pictures], return_tensors="pt")
        return {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
    if family.startswith("gemma"):
        text = ("<boi>" if family == "gemma3" else "<image>") * len(pictures)
        inputs = own_processor(base)(text=text, images=[pictures], return_tensors="pt")
        return {k: v for k, v in inputs.items() if k in ("pixel_values", "image_position_ids")}
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(base)
    return dict(processor(images=pictures, return_tensors="pt"))


class _UnifiedWithoutTorchvision(transformers.Gemma4ImageProcessorPil):
    """Stands in for the unified form's image processor. A test compares the two where it can."""

    def aspect_ratio_preserving_resize(self, image, **options):
        size = super().aspect_ratio_preserving_resize(image, **options).shape[1:]
        whole = torch.tensor(image)[None]
        return functional.interpolate(whole, size, mode="bicubic", antialias=True)[0].numpy()


def own_processor(base):
    """transformers' whole processor, less its parts for video and audio."""
    family = transformers.AutoConfig.from_pretrained(base).model_type
    if family == "idefics3":
        return transformers.AutoProcessor.from_pretrained(base)
    own = transformers.AutoTokenizer.from_pretrained(base)
    parts = {"tokenizer": own, "chat_template": own.chat_template}
    if family == "mistral3":
        pytest.importorskip("torchvision", reason="Pixtral's processor needs torchvision")
        kind, pictures = transformers.PixtralProcessor, transformers.PixtralImageProcessorPil
        parts |= {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"}
    elif family == "gemma3":
        kind, pictures = transformers.Gemma3Processor, transformers.Gemma3ImageProcessorPil
        parts |= {"image_seq_length": 16}
    elif family.startswith("gemma4"):
        kind, pictures = transformers.Gemma4Processor, transformers.Gemma4ImageProcessorPil
        parts |= {"feature_extractor": None, "video_processor": None}
    else:
        kind, pictures = transformers.Qwen3VLProcessor, transformers.Qwen2VLImageProcessorPil
        own.image_token = "<image>"
    pictures = pictures.from_pretrained(base)
    if family == "gemma4_unified":
        pictures = _UnifiedWithoutTorchvision(
            patch_size=6, pooling_kernel_size=1, max_soft_tokens=70
        )
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(image_processor=pictures, **parts)


def ask(cluster, name, *urls, text="the user asks"):
    parts = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": text},
    ]
    return cluster.openai.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": parts}],
        temperature=0,
        max_tokens=8,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )


def assert_sees_as_peft(reply, base, folder, pictures, text="the user asks"):
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    processor = own_processor(base)
    rendered = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = dict(processor(text=rendered, images=[pictures], return_tensors="pt"))
    prompt, generated = inputs.pop("input_ids")[0].tolist(), reply.choices[0].token_ids
    inputs = {k: v for k, v in inputs.items() if not k.endswith(("type_ids", "_per_image"))}
    del inputs["attention_mask"]
    expected = oracle.logprobs(oracle.load_oracle(base, folder), prompt + generated, **inputs)
    best = expected[len(prompt) - 1 : -1].max(1)
    found = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert (reply.usage.prompt_tokens, generated) == (len(prompt), best.indices.tolist())
    assert found == pytest.approx(best.values.tolist(), abs=oracle.TOLERANCE)
    return max(abs(a - b) for a, b in zip(found, best.values.tolist(), strict=True))
