"""What the commands decide without a cluster."""

import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lorafleet.cluster.commands import upload
from lorafleet.cluster.commands.adapters import earlier_version
from lorafleet.cluster.commands.import_adapters import find_adapters
from lorafleet.registry.adapter.config import CONFIG
from lorafleet.registry.adapter.tensors import WEIGHTS
from lorafleet.registry.adapter.tokenizer_files import TEXT_FILES
from support.client import command

NEEDED = [CONFIG, *WEIGHTS, *TEXT_FILES]


@pytest.fixture(autouse=True)
def nobody_listens(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LORAFLEET_")]:
        monkeypatch.delenv(name)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LORAFLEET_URL", f"http://127.0.0.1:{held.getsockname()[1]}")
        yield


def write(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("x")


def test_help_imports_neither_torch_nor_ray():
    script = """
import contextlib, sys
from lorafleet.cluster.cli import main
for words in ("", "serve", "check", "adapters", "adapters push", "tenants", "replan"):
    with contextlib.suppress(SystemExit):
        main([*words.split(), "--help"])
sys.exit(" ".join({"torch", "ray", "transformers"} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: lorafleet") == 7


def test_a_training_run_is_sent_without_its_checkpoints_and_optimizer(tmp_path):
    assert (upload.CONFIG, upload.WEIGHTS) == (CONFIG, WEIGHTS)
    kept = [CONFIG, WEIGHTS[0], "chat_template.jinja"]
    write(tmp_path / "run", *kept, WEIGHTS[1], "optimizer.pt", f"checkpoint-5/{CONFIG}")
    assert upload.choose(tmp_path, NEEDED) == {name: tmp_path / "run" / name for name in kept}


def test_a_merged_model_is_sent_as_names_alone(tmp_path):
    write(tmp_path, "config.json", "model.safetensors")
    assert upload.choose(tmp_path, NEEDED) == {"config.json": None, "model.safetensors": None}


def test_import_names_adapters_by_path_and_leaves_no_folder_out():
    files = [
        *(f"a/{CONFIG}", f"a/checkpoint-1/{CONFIG}", "a/logs.zip"),
        *(f"team/b/{CONFIG}", "team/c.tar.gz", "team/README.md", "team/merged/model.safetensors"),
        *(f"no-config/{WEIGHTS[0]}", "notes/deep/down.txt", "README.md", ".git/HEAD"),
    ]
    assert find_adapters(files) == [
        ("a", "a"),
        ("no-config", "no-config"),
        ("notes", "notes"),
        ("team/b", "team/b"),
        ("team/c", "team/c.tar.gz"),
        ("team/merged", "team/merged"),
    ]


@pytest.mark.parametrize(
    ("traffic", "earlier"),
    [({"7": 1}, "5"), ({"5": 1}, "2"), ({"2": 90, "7": 10}, "2"), ({"2": 1}, None), ({}, None)],
)
def test_rollback_goes_to_the_version_before_or_ends_a_canary(traffic, earlier):
    versions = [{"version": number} for number in (2, 5, 7)]
    assert earlier_version({"versions": versions, "traffic": traffic}) == earlier


@pytest.mark.parametrize(
    "words", ["adapters list", "adapters show a --json", "tenants list", "check . --url", "check ."]
)
def test_a_server_out_of_reach_is_3(capsys, words):
    done = command(capsys, *words.split())
    assert (done.status, done.out) == (3, "")
    assert f"{os.environ['LORAFLEET_URL']} is out of reach" in done.err


def test_another_kind_of_server_is_3_and_its_text_cannot_steer_the_terminal(capsys):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 502 Bad Gateway\r\n\r\n<h1>\x1b[2Jdown</h1>")

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.handle_request).start()
        done = command(capsys, "adapters", "list", "--url", f"127.0.0.1:{server.server_port}")
    assert done.status == 3
    assert "502" in done.err and "\x1b" not in done.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("adapters delete a/../b", "no adapter name"),
        ("adapters delete a?version=2", "no adapter name"),
        ("adapters delete a@", "NAME@VERSION"),
        ("adapters push a@2 .", "no adapter name"),
        ("adapters push a /absent", "no folder"),
        ("adapters import /absent", "no folder"),
        (f"adapters import {Path(__file__).parents[3]}/examples/pirate", "one adapter"),
        ("adapters set a", "--traffic"),
        ("adapters set a --traffic 1=50 1=50", "once"),
        ("adapters rollback a@1 --to 2", "one version"),
        ("adapters list --url ftp://127.0.0.1", "no http"),
        ("tenants delete ..", "no tenant"),
        ("tenants revoke-key a ..", "no key"),
        ("tenants create a --bytes lots", "--bytes"),
        ("check . --url --max-lora-rank 8", "--max-lora-rank"),
        ("replan model", "--dry-run"),
    ],
)
def test_a_wrong_call_is_2_before_anything_is_sent(capsys, words, cause):
    done = command(capsys, *words.split(maxsplit=2 if " import " in words else -1))
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


def test_all_shards_are_sent_without_their_index(tmp_path):
    shards = [f"adapter_model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    write(tmp_path, CONFIG, *shards, "adapter_model.safetensors.index.json")
    assert upload.choose(tmp_path, NEEDED) == {name: tmp_path / name for name in (CONFIG, *shards)}
