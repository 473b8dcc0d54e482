"""Tiny vision-language models, pictures, and transformers' own inputs for them."""

import asyncio
import base64
import copy
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.text.images import Images
from support import oracle
from support.models import MINISTRAL3, QWEN3_5, QWEN3_5_EXPERTS, SIZES, VOCAB, randomise, tokenizer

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


def save_vision_model(name, folder, **changes):
    text, tower = copy.deepcopy((VISION_MODELS | MORE_VISION_MODELS)[name])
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
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(base)
    return dict(processor(images=pictures, return_tensors="pt"))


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
    processor = transformers.AutoProcessor.from_pretrained(base)
    rendered = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = dict(processor(text=rendered, images=[pictures], return_tensors="pt"))
    prompt, generated = inputs.pop("input_ids")[0].tolist(), reply.choices[0].token_ids
    del inputs["attention_mask"]
    expected = oracle.logprobs(oracle.load_oracle(base, folder), prompt + generated, **inputs)
    best = expected[len(prompt) - 1 : -1].max(1)
    found = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert (reply.usage.prompt_tokens, generated) == (len(prompt), best.indices.tolist())
    assert found == pytest.approx(best.values.tolist(), abs=oracle.TOLERANCE)
    return max(abs(a - b) for a, b in zip(found, best.values.tolist(), strict=True))
