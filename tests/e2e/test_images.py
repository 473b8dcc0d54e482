"""Images through the `openai` client, against a real cluster."""

import http.server
import threading

import openai
import pytest

from support import vision
from support.cluster import BASE, Cluster
from support.vision import ask, assert_sees_as_peft


@pytest.fixture(scope="module")
def host():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(
                bytes(11 << 20) if self.path == "/large" else vision.encoded(vision.picture())
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def seeing(model, host, tmp_path_factory):
    flags = ["--pipeline-parallel-size", 2, "--device", "cpu", "--allowed-media-domains", host]
    flags += ["--max-images", 2, "--max-image-pixels", 10_000]
    with Cluster(model("idefics3"), tmp_path_factory.mktemp("state"), *flags) as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj", "proj"]},  # a suffix list reaches all three parts
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["fc1", "patch_embedding"], "use_dora": True, "bias": "all"},
    ],
)
def test_adapter_sees_two_pictures_as_peft_does(seeing, model, adapter, name, options):
    base, pictures = model("idefics3"), [vision.picture(1), vision.picture(2, 30, 70)]
    folder = adapter(base, **options)
    assert seeing.add(name, folder)["renamed"] == []
    replies = [ask(seeing, each, *map(vision.data_url, pictures)) for each in (name, BASE)]
    for reply, source in zip(replies, (folder, None), strict=True):
        assert_sees_as_peft(reply, base, source, pictures)
    assert len({round(reply.choices[0].logprobs.content[0].logprob, 2) for reply in replies}) == 2


def test_images_are_part_of_the_prefix_caches_key(seeing, model):
    replies = [ask(seeing, BASE, vision.data_url(vision.picture(seed))) for seed in (7, 8, 7)]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached[1] <= 16 < 48 <= cached[2]  # the first page ends before the image begins
    for reply, seed in zip(replies[1:], (8, 7), strict=True):
        assert_sees_as_peft(reply, model("idefics3"), None, [vision.picture(seed)])


def test_listed_host_is_fetched(seeing, model, host):
    assert_sees_as_peft(
        ask(seeing, BASE, f"http://{host}/picture"), model("idefics3"), None, [vision.picture()]
    )


def test_images_past_a_limit_or_from_elsewhere_are_400(seeing, host):
    good = vision.data_url(vision.picture())
    cases = {
        "may have 2 images": [good] * 3,
        "10000 pixels": [vision.data_url(vision.picture(0, 101, 100))],
        "bytes": [f"http://{host}/large"],
        "answered 302": [f"http://{host}/moved"],
        "--allowed-media-domains": [f"{seeing.url}/health"],
        "damaged": [good[:202]],
        "base64": ["data:image/png,abc"],
    }
    for words, urls in cases.items():
        with pytest.raises(openai.BadRequestError, match=words):
            ask(seeing, BASE, *urls)
    with pytest.raises(openai.BadRequestError, match="made room for 2"):
        ask(seeing, BASE, good, text="<image>")


def test_model_without_a_tower_refuses_an_image(cluster):
    with pytest.raises(openai.BadRequestError, match="takes no images"):
        ask(cluster, BASE, vision.data_url(vision.picture()))
