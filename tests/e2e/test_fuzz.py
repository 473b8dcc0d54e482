"""Seeded damage to configs, safetensors headers, pickles, archives and multipart bodies."""

import collections
import io
import json
import random
import struct
import tarfile
import zipfile

import pytest
import torch
import urllib3
from peft import LoraConfig
from safetensors.torch import load_file

from support.cluster import eventually
from support.models import tokenizer

SEEDS = [range(80), pytest.param(range(80, 250), marks=pytest.mark.long)]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ODD = [
    *(None, True, False, 0, -1, 3, 1.5, 1e308, float("nan"), 2**31, 2**70, 10**400),
    *("", "x", "all", "(", ".*", "\ud800", "\0", "F16", "I8", "BOOL", "F8_E4M3"),
    *([], [[]], [0], [-1], [2**63], [0, 0], [4, 64], [None], ["q_proj"], ["(", "lm_head"]),
    *({}, {"": 0}, {"q_proj": 2}, {"(": 1}, {"lm_head": [1]}, {"a": {"b": []}}),
]


def spoil_json(draw, node, extra_keys=()):
    """Changes one value, somewhere in the document."""
    keys = [*node, *extra_keys] if isinstance(node, dict) else range(len(node))
    key = draw.choice(keys)
    inner = node.get(key) if isinstance(node, dict) else node[key]
    if inner and isinstance(inner, dict | list) and draw.random() < 0.7:
        spoil_json(draw, inner)
    elif inner and isinstance(node, dict) and draw.random() < 0.3:
        parts = key.split(".")
        parts[draw.randrange(len(parts))] = draw.choice(
            ["", "weight", "default", "_orig_mod", "lora_B", "9", "é\n"]
        )
        node[".".join(parts[: draw.choice([1, 99, 99])])] = node.pop(key)
    else:
        node[key] = json.loads(json.dumps(draw.choice(ODD)))
    return node


def spoil_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 3, 10])):
        near_an_end = draw.randrange(-min(400, len(data)), min(400, len(data)))
        data[draw.choice([near_an_end, draw.randrange(len(data))])] = draw.choice(
            [0, 255, draw.randrange(256)]
        )
    return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.2 else data)


def config(draw, files, folder):
    document = spoil_json(draw, json.loads(files[CONFIG]), LoraConfig.__dataclass_fields__)
    encoded = json.dumps(document).encode()
    return files | {CONFIG: spoil_bytes(draw, encoded) if draw.random() < 0.2 else encoded}


def header(draw, files, folder):
    (size,), data = struct.unpack_from("<Q", files[WEIGHTS]), files[WEIGHTS][8:]
    encoded = json.dumps(spoil_json(draw, json.loads(data[:size]))).encode()
    whole = struct.pack("<Q", len(encoded)) + encoded + data[size:]
    return files | {WEIGHTS: spoil_bytes(draw, files[WEIGHTS]) if draw.random() < 0.3 else whole}


def pickled(draw, files, folder):
    buffer = io.BytesIO()
    torch.save(
        load_file(folder / WEIGHTS), buffer, _use_new_zipfile_serialization=draw.random() < 0.5
    )
    return {CONFIG: files[CONFIG], "adapter_model.bin": spoil_bytes(draw, buffer.getvalue())}


def text(draw, files, folder):
    name = draw.choice(["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
    extra = ["chat_template", "added_tokens_decoder", "bos_token", "eos_token_id", "top_p"]
    return files | {
        name: json.dumps(spoil_json(draw, json.loads((folder / name).read_bytes()), extra)).encode()
    }


def archive(draw, files, folder):
    buffer, top = io.BytesIO(), draw.choice(["", "", "top/", "../", "/", "a/../../"])
    if draw.random() < 0.5:
        with zipfile.ZipFile(buffer, "w") as packer:
            for name, data in files.items():
                packer.writestr(zipfile.ZipInfo(top + name), data, draw.choice([0, 8, 12, 14]))
    else:
        with tarfile.open(
            fileobj=buffer, mode=draw.choice(["w", "w:gz", "w:bz2", "w:xz"])
        ) as packer:
            for name, data in files.items():
                member = tarfile.TarInfo(top + name)
                member.size = len(data)
                packer.addfile(member, io.BytesIO(data))
    return {"archive": spoil_bytes(draw, buffer.getvalue())}


def multipart(draw, files, folder):
    return files


@pytest.mark.parametrize("seeds", SEEDS, ids=["first", "rest"])
@pytest.mark.parametrize("spoil", [config, header, pickled, text, archive, multipart])
def test_damaged_upload_gives_no_500_no_hang_and_no_stray_file(
    cluster, base, adapter, name, spoil, seeds
):
    folder = adapter(base)
    tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2]}')
    files = {file: (folder / file).read_bytes() for file in (CONFIG, WEIGHTS)}

    def outside_the_store():
        found = (path.relative_to(cluster.state) for path in cluster.state.rglob("*"))
        return {path for path in found if path.parts[0] not in ("store", "redis", "home")}

    cluster.put(name, folder, dry_run="true")
    before, stored, accepted, statuses = (
        outside_the_store(),
        set(cluster.stored()),
        set(),
        collections.Counter(),
    )
    for seed in seeds:
        draw = random.Random(seed)
        parts = [("files", item) for item in spoil(draw, files, folder).items()]
        body, kind = urllib3.encode_multipart_formdata(parts, "boundary-of-this-test")
        body = spoil_bytes(draw, body) if spoil is multipart else body
        response = cluster.call(
            "PUT", f"/v1/adapters/{name}", data=body, headers={"Content-Type": kind}, timeout=20
        )
        assert response.status_code in (200, 201, 400, 413, 422), (
            seed,
            cluster.log.read_text()[-3000:],
        )
        statuses[response.status_code] += 1
        if response.status_code == 201:  # then it must load, too
            accepted.add(response.json()["digest"].removeprefix("sha256:"))
            tokens = [5, *(response.json().get("trigger") or ())]
            reply = cluster.complete(f"{name}@{response.json()['version']}", tokens, max_tokens=1)
            assert reply.ok or reply.json()["error"]["code"] == "non_finite_logits", (
                seed,
                reply.text,
            )
    print(spoil.__name__, dict(statuses))
    assert statuses[422] > len(seeds) // 10
    eventually(lambda: outside_the_store() == before)
    assert {path.parts[-3] for path in set(cluster.stored()) - stored} <= accepted
