"""Images leave the router small, and reach the tower as the model's processor would give them."""

import asyncio
import shutil

import pytest
import torch
import transformers
from PIL import Image

from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.text.images import Images
from lorafleet.replicas.model.vision import pixel_values
from support import vision
from support.models import deploy


@pytest.mark.parametrize("name", vision.VISION_MODELS)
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
