"""Images leave the router small, and reach the tower as the model's processor would give them."""

import asyncio
import contextlib
import json
import math
import shutil
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers
from PIL import Image
from pydantic import ValidationError

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.serving.chat import render
from lorafleet.cluster.serving.context import Target
from lorafleet.cluster.text.images import Images
from lorafleet.cluster.text.tokenization import Dialects
from lorafleet.registry.errors import SetupError
from lorafleet.replicas.model.image_encoders import patches
from lorafleet.replicas.model.vision import pixel_values
from support import vision
from support.local_router import local_router
from support.models import deploy
from support.plans import plan_of, warnings_of
from support.site_kinds import peft_sites

EVERY_MODEL = [*vision.VISION_MODELS | vision.MORE_VISION_MODELS | vision.GEMMA_VISION_MODELS]
PICTURES = [vision.picture(1, 50, 21), vision.picture(2, 70, 130)]


@pytest.mark.parametrize("name", [*vision.VISION_MODELS, "mistral3", "gemma3"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_stage_restores_the_processors_values(model, name, mode):
    picture = vision.picture(3, 70, 30).convert(mode)
    (image,) = vision.place(deploy(model(name)), [vision.IMAGE], [picture]).images
    expected = vision.picture_inputs(model(name), [picture])["pixel_values"].reshape(image.shape)
    torch.testing.assert_close(
        pixel_values(image, torch.device("cpu")), expected, atol=1e-6, rtol=0
    )


def test_thirteen_megapixels_take_three_bytes_each(model, tmp_path):
    shutil.copytree(model("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    size = {"shortest_edge": 3136, "longest_edge": 12845056}  # as Qwen2.5-VL's
    transformers.Qwen2VLImageProcessorPil(patch_size=14, size=size).save_pretrained(tmp_path)
    url = vision.data_url(Image.new("RGB", (4160, 3120), "teal"))
    images = Images(deploy(tmp_path), Settings(model="m"))
    (image,) = asyncio.run(images.place([vision.IMAGE], [url], 32768)).images
    assert 4 * image.shape[0] * image.shape[1] > 300e6
    assert len(image.pixels) < 39e6


def rendered(base, content):
    """Takes a chat body as far as its prompt, as a router does."""
    deployment, settings = deploy(base), Settings(model="m")
    body = ChatBody.model_validate(
        {"model": "m", "messages": [{"role": "user", "content": content}]}
    )
    with contextlib.closing(Dialects(deployment, None)) as dialects:
        fleet = SimpleNamespace(
            dialects=dialects,
            settings=settings,
            images=Images(deployment, settings),
            pipeline_for=lambda target: SimpleNamespace(max_len=512),
        )
        return asyncio.run(render(fleet, Target("t", None, dialects.base, {}), body)).prompt


def part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    return {"type": "image_url", "image_url": {"url": vision.data_url(given)}}


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_conversation_gets_the_tokens_of_the_models_own_processor(model, name):
    """Gemma 3's blank lines merge with the line ends that stand beside an image here."""
    content = [part(each) for each in (PICTURES[0], "\nthe user asks", *PICTURES[::-1])]
    processor = vision.own_processor(model(name))
    theirs = [each if "text" in each else {"type": "image"} for each in content]
    text = processor.apply_chat_template([{"role": "user", "content": theirs}])
    expected = processor(text=text, images=[[PICTURES[0], *PICTURES[::-1]]], return_tensors="pt")
    assert rendered(model(name), content).tokens == expected["input_ids"][0].tolist()


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize(
    ("mode", "size"), [("RGB", (70, 30)), ("RGBA", (333, 517)), ("L", (1, 1)), ("P", (900, 2))]
)
def test_stage_cuts_the_patches_that_gemma_4s_processor_does(model, name, mode, size):
    picture = vision.picture(3, *size).convert(mode)
    assert_same_patches(model(name), picture, vision.picture_inputs(model(name), [picture]))


@pytest.mark.parametrize("size", [(70, 30), (333, 517), (1, 1), (900, 2), (42, 60)])
def test_unified_patches_are_those_of_its_processor_in_torchvision(model, size):
    pytest.importorskip("torchvision", reason="its own image processor needs torchvision")
    base, picture = model("gemma4_unified"), vision.picture(3, *size)
    processor = transformers.Gemma4UnifiedImageProcessor.from_pretrained(base)
    assert_same_patches(base, picture, processor(images=[picture], return_tensors="pt"))


def assert_same_patches(base, picture, expected):
    (image,) = vision.place(deploy(base), [vision.IMAGE], [picture]).images
    shown = expected["image_position_ids"][0, :, 0] >= 0
    side = math.isqrt(expected["pixel_values"].shape[2] // 3)
    values, positions = patches(pixel_values(image, torch.device("cpu")), side)
    torch.testing.assert_close(values, expected["pixel_values"][:, shown], atol=1e-6, rtol=0)
    assert torch.equal(positions, expected["image_position_ids"][:, shown])


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen3_5"])
def test_a_thin_image_is_served_or_is_a_400(model, name):
    deployment = deploy(model(name))
    for size in ((1, 3000), (3000, 1)):
        try:
            (image,) = vision.place(deployment, [vision.IMAGE], [vision.picture(0, *size)]).images
            assert image.positions
        except ApiError as error:
            assert (error.status, name[:5] == "gemma") == (400, False)
    with pytest.raises(ApiError, match="at most 65535 pixels"):
        vision.place(deployment, [vision.IMAGE], [Image.new("L", (1, 65_536))])


def test_a_unified_model_whose_images_outgrow_its_window_is_refused(tmp_path):
    base = vision.save_vision_model("gemma4_unified", tmp_path, sliding_window=69)
    with pytest.raises(SetupError, match=r"70 tokens.*sliding_window of 69"):
        Images(deploy(base), Settings(model="m"))


@pytest.mark.parametrize("kind", ["input_audio", "audio_url"])
def test_audio_is_refused_as_audio(model, kind):
    with pytest.raises(ValidationError, match=r"audio .* is not supported; send its transcript"):
        rendered(model("gemma4"), [{"type": kind, kind: {}}])


def test_only_the_settings_for_images_are_compared_with_an_adapters(model, adapter, tmp_path):
    base = shutil.copytree(model("gemma4"), tmp_path / "base")
    folder = adapter(base, target_modules=["embedding_projection"])
    for place, number in ((base, 70), (folder, 140)):
        parts = ("image_processor", "video_processor", "feature_extractor")
        settings = {each: {"max_soft_tokens": number} for each in parts}
        (place / "processor_config.json").write_text(json.dumps(settings))
    message = warnings_of(plan_of(folder, deploy(base)))["settings_not_applied"]
    assert message.endswith("applied: the image processor's max_soft_tokens.")


@pytest.mark.long
@pytest.mark.parametrize("name", [*vision.MORE_VISION_MODELS | vision.GEMMA_VISION_MODELS])
def test_an_adapter_sees_two_pictures_through_a_router(model, adapter, tmp_path, name):
    base = model(name)
    sites = [site for site in peft_sites(deploy(base)) if site.kind == "linear"]
    folder = adapter(base, target_modules=[s.path for s in sites if s.tower or s.name == "o_proj"])
    with local_router(base, tmp_path, max_num_batched_tokens=80) as local:
        _, key = local.line.new_tenant()
        files = {file.name: file.read_bytes() for file in folder.glob("adapter_*")}
        assert local.line.put(key, "own", files).json()["coverage"] == "full"
        with openai.OpenAI(base_url=f"{local.url}/v1", api_key=key) as client:
            served = SimpleNamespace(openai=client)
            reply = vision.ask(served, "own", *map(vision.data_url, PICTURES))
            audio = [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]
            with pytest.raises(openai.BadRequestError, match=r"audio .* is not supported"):
                client.chat.completions.create(
                    model="own", messages=[{"role": "user", "content": audio}]
                )
    vision.assert_sees_as_peft(reply, base, folder, PICTURES)
