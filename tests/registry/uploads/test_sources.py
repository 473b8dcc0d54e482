"""Folders, archives, S3 and the hub; and that none of them leads out of its folder."""

import os
import shutil
import tarfile
import zipfile

import pytest

from lorafleet.cluster.client.upload import CONFIG, WEIGHTS, choose
from lorafleet.registry import limits
from lorafleet.registry.adapter.tokenizer_files import TEXT_FILES, read_text_files
from lorafleet.registry.errors import Refusal
from lorafleet.registry.uploads.scratch import scratch
from lorafleet.registry.uploads.sources import TRY_LATER, Forbidden, fetch, resolve
from support.hub import local_hub
from support.models import tokenizer
from support.plans import assert_refused, plan_of


@pytest.fixture
def digest(plain, deployment):
    return plan_of(plain, deployment).digest


@pytest.fixture
def run_folder(plain, tmp_path):
    """What a trainer leaves: the adapter, and much else around it."""
    top = shutil.copytree(plain, tmp_path / "run" / "out")
    (top / "optimizer.pt").write_bytes(b"state")
    for other in ("out/checkpoint-10", "out/ref", "out/merged", "__MACOSX"):
        (tmp_path / "run" / other).mkdir()
        (tmp_path / "run" / other / "adapter_config.json").write_text("not this one")
    return tmp_path / "run"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_shallowest_config_of_an_archive_wins(run_folder, deployment, digest, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "packed", kind, run_folder)
    assert plan_of(archive, deployment).digest == digest


def test_two_adapters_at_one_depth_are_listed(plain, deployment, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(plain, tmp_path / "both" / name)
    assert_refused(plan_of(tmp_path / "both", deployment), "invalid_adapter", "first/", "second/")


@pytest.mark.parametrize("name", ["../adapter_config.json", "/adapter_config.json", "a\\..\\..\\x"])
def test_archive_path_cannot_leave_its_folder(deployment, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "{}")
    assert_refused(plan_of(tmp_path / "a.zip", deployment), "invalid_adapter", "leaves its folder")


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_link_in_an_archive_is_not_followed(plain, deployment, tmp_path, kind):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(plain / "adapter_config.json", "adapter_config.json")
        link = tarfile.TarInfo("adapter_model.safetensors")
        link.type, link.linkname = kind, str(plain / "adapter_model.safetensors")
        archive.addfile(link)
    assert_refused(plan_of(tmp_path / "a.tar", deployment), "invalid_adapter", "link")


def test_limits_of_files_and_unpacked_bytes(run_folder, deployment, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "packed", "gztar", run_folder)
    for limit, value in (("UNPACKED_BYTES", 10_000), ("UPLOAD_BYTES", 10_000), ("FILES", 3)):
        with monkeypatch.context() as patch:
            patch.setattr(limits, limit, value)
            assert_refused(plan_of(archive, deployment), "too_large", str(value))


def test_source_must_lie_under_a_root(plain, deployment, digest, tmp_path):
    root = tmp_path / "root"
    shutil.copytree(plain, root / "inside")
    shutil.copytree(plain, tmp_path / "root-sibling")
    (root / "link").symlink_to(plain)
    roots = [str(root), "s3://bucket/team", "hf://org"]
    assert plan_of(root / "inside", deployment, roots).digest == digest
    assert resolve("org/repo@v1", roots).location == "hf://org/repo@v1"
    outside = [
        plain,
        root / "link",
        root / ".." / "plain",
        tmp_path / "root-sibling",
        tmp_path / "absent",
    ]
    for source in [*outside, "s3://bucket/teammate/a", "hf://organisation/repo", "other/repo"]:
        with pytest.raises(Forbidden):
            resolve(str(source), roots)
    for source in ("s3://bucket/team/../other", "hf://org/../other/repo", "file:///", "a\0b"):
        with pytest.raises(Refusal):
            resolve(source, roots)


def test_linked_file_cannot_leave_the_root_and_a_pipe_is_not_read(
    plain, deployment, digest, tmp_path
):
    linked = shutil.copytree(plain, tmp_path / "root" / "linked", copy_function=os.symlink)
    assert plan_of(linked, deployment).digest == digest  # as in the hub's cache
    assert_refused(plan_of(linked, deployment, [str(tmp_path / "root")]), "invalid_adapter", "link")
    (linked / "adapter_model.safetensors").unlink()
    os.mkfifo(linked / "adapter_model.safetensors")
    assert_refused(plan_of(linked, deployment), "invalid_adapter", "link or a device")


def test_s3_folder_and_archive(s3, run_folder, deployment, digest, tmp_path):
    s3.put(str(run_folder), "bucket/sources/run", recursive=True)
    s3.put(shutil.make_archive(tmp_path / "a", "zip", run_folder), "bucket/sources/a.zip")
    for source in (
        "s3://bucket/sources/run",
        "s3://bucket/sources/run/out/",
        "s3://bucket/sources/a.zip",
    ):
        assert plan_of(source, deployment).digest == digest
    assert_refused(plan_of("s3://bucket/absent", deployment), "invalid_adapter")


@pytest.fixture
def hub(plain, monkeypatch):
    """org/repo on a local stand-in: the adapter is at the top of main, and under sub/ in v2."""
    files = {path.name: path.read_bytes() for path in plain.iterdir()}
    below = {f"sub/{name}": data for name, data in files.items()}
    with local_hub(monkeypatch, {"main": files, "v2": below}) as running:
        yield running


def test_hub_id_revision_and_subfolder(hub, deployment, digest):
    for source in ("org/repo", "hf://org/repo", "hf://org/repo@v2/sub", "org/repo@v2"):
        assert plan_of(source, deployment).digest == digest
    assert_refused(
        plan_of("hf://org/repo/sub", deployment), "invalid_adapter", "no adapter_config.json"
    )
    assert_refused(plan_of("hf://org/absent", deployment), "invalid_adapter", "org/absent")


def test_only_a_hub_that_is_away_is_worth_trying_again(hub, deployment):
    assert not plan_of("hf://org/absent", deployment).refused.message.endswith(TRY_LATER)
    hub.failing = 503
    assert plan_of("hf://org/repo", deployment).refused.message.endswith(TRY_LATER)


def test_tool_template_is_found_where_transformers_saves_it(plain, deployment, tmp_path):
    saved = tokenizer()
    saved.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    saved.save_pretrained(plain)
    sent = choose(plain, (CONFIG, *WEIGHTS, *TEXT_FILES))
    with zipfile.ZipFile(tmp_path / "sent.zip", "w") as archive:
        for name, file in sent.items():
            archive.write(file, name)
    packed = shutil.make_archive(tmp_path / "all", "tar", plain.parent, plain.name)
    for source in (plain, packed, tmp_path / "sent.zip"):
        with scratch(tmp_path / "scratch", floor=0) as space:
            fetch(resolve(str(source)), space)
            text = read_text_files(space.folder("upload"), deployment)
        assert (text.template, text.tool_template) == ("{{ messages }}", "{{ tools }}")
