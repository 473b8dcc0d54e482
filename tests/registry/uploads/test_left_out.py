"""Files beside an adapter that may affect its answers get a warning, whichever way it comes in."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from lorafleet.cluster.client.upload import choose
from lorafleet.registry.adapter.file_names import IN_SUBFOLDERS, REPORTED, SHARD
from lorafleet.registry.management.backup import back_up, restore
from lorafleet.registry.planning.planner import make_plan
from lorafleet.registry.storage.catalogue import Catalogue
from lorafleet.registry.storage.store import Store
from lorafleet.registry.uploads.adapter_files import NEEDED
from lorafleet.registry.uploads.scratch import scratch
from lorafleet.registry.uploads.sources import UploadedFiles, fetch, resolve
from support import shelf
from support.hub import local_hub
from support.models import deploy, tokenizer
from support.plans import plan_of, warnings_of
from support.tenants import OwnRedis

TRAINED = [
    "non_lora_trainables.bin",
    "trainable_params.bin",
    "mm_projector.bin",
    "value_head.safetensors",
    "resampler.PT",
    "vision_tower/model.safetensors",
    "modeling_llama.py",
    "template.jinja",
]
HARMLESS = """README.md optimizer.pt optimizer.bin scheduler.pt scaler.pt rng_state_0.pth
    random_states_0.pkl training_args.bin trainer_state.json pytorch_model_fsdp.bin sampler.bin
    adapter_model.bin zero_to_fp32.py ._mm_projector.bin all_results.json merges.txt
    global_step9/mp_rank_00_model_states.pt checkpoint-9/non_lora_trainables.bin
    merged/model.safetensors ref/adapter_model.safetensors best/adapter_model.safetensors
    optimizer_0/__0_0.distcp runs/today/events.bin""".split()  # noqa: SIM905


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text("not read")
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def as_multipart(files, deployment, tmp_path):
    with scratch(tmp_path / "scratch", floor=0) as space:
        for i, content in enumerate(files.values()):
            (space.folder("parts") / str(i)).write_bytes(content)
        fetch(UploadedFiles(list(files)), space)
        return make_plan(space.folder("upload"), deployment)


def as_pushed(folder):
    return {name: f.read_bytes() if f else b"" for name, f in choose(folder, NEEDED).items()}


def test_every_way_in_names_the_same_files_and_keeps_the_digest(
    deployment, plain, tmp_path, s3, monkeypatch
):
    original = plan_of(plain, deployment)
    assert warnings_of(plan_of(write(plain, HARMLESS), deployment)) == {}
    files = contents(write(plain, TRAINED))
    s3.pipe({f"bucket/left-out/{name}": content for name, content in files.items()})
    sent = as_pushed(plain)
    assert not any(sent[name] for name in TRAINED) and sent.keys().isdisjoint(HARMLESS)
    with local_hub(monkeypatch, {"main": files}):
        archive = shutil.make_archive(tmp_path / "a", "zip", plain.parent, plain.name)
        sources = (plain, archive, "org/repo", "s3://bucket/left-out")
        plans = [plan_of(source, deployment) for source in sources]
    for plan in [*plans, *(as_multipart(each, deployment, tmp_path) for each in (files, sent))]:
        assert (plan.digest, plan.upload_bytes) == (original.digest, original.upload_bytes)
        assert plan.verdict(strict=True) is None
        named = ", ".join(map(repr, sorted(TRAINED)))
        assert f"applied: {named}. " in warnings_of(plan)["files_not_applied"]


@pytest.mark.long
def test_console_sends_what_the_command_sends(base, plain, tmp_path):
    from support.browser import chromium

    tokenizer().save_pretrained(write(plain, [*TRAINED, *HARMLESS, "vocab.json", "config.json"]))
    sharded = shutil.copytree(plain, tmp_path / "sharded")
    for whole in [*sharded.glob("adapter_model.*")]:
        whole.unlink()
    tensors, pattern = (
        load_file(plain / "adapter_model.safetensors"),
        "adapter_model{suffix}.safetensors",
    )
    save_torch_state_dict(tensors, sharded, filename_pattern=pattern, max_shard_size=6000)
    source = (Path(__file__).parents[3] / "cluster/http/ui/files.js").read_text()
    patterns = {"shard": SHARD.pattern, "reported": REPORTED.pattern}
    deployment = {"adapter_files": NEEDED, "adapter_file_patterns": patterns}
    deployment["adapter_files_in_subfolders"] = [*IN_SUBFOLDERS]
    script = """async ([source, paths, deployment]) => {
        const { choose } = await import(`data:text/javascript,${encodeURIComponent(source)}`);
        const given = paths.map((path) => ({ path: `run/${path}`, file: new Blob(["x"]) }));
        return choose(given, deployment).map(({ path, file }) => [path.slice(4), file.size > 0]);
    }"""
    with chromium() as browser:
        page = browser.new_page()
        for folder in (plain, sharded):
            sent = page.evaluate(script, [source, list(contents(folder)), deployment])
            assert dict(sent) == {name: bool(data) for name, data in as_pushed(folder).items()}
    assert sum(bool(SHARD.fullmatch(name)) for name, _ in sent) == 3


def test_folder_has_the_digest_that_the_release_gave_it_whatever_lies_beside(tmp_path):
    release = Path(__file__).parents[2] / "compat" / "d7a0810"
    stored = min((release / "backup" / "adapters" / "acme").iterdir())
    folder = shutil.copytree(stored / "upload", tmp_path / "again")
    others = ["config.json", "vocab.json", "left_out.json", "adapter_model-1-of-1.safetensors"]
    plan = plan_of(write(folder, [*TRAINED, *HARMLESS, *others]), deploy(release / "base"))
    assert (plan.digest, plan.refused) == (f"sha256:{stored.name}", None)


def test_many_files_are_counted(deployment, plain):
    plan = plan_of(write(plain, [f"expert_{i}.pt" for i in range(100)]), deployment)
    assert "and 92 more" in warnings_of(plan)["files_not_applied"]


@pytest.mark.parametrize("name", ["llama", "qwen3_vl"])
def test_trainers_copy_of_the_models_config_is_no_warning(model, adapter, name):
    base, folder = model(name), adapter(model(name))
    config = json.loads((base / "config.json").read_text())
    if rope := config.pop("rope_parameters", None):  # as transformers 4 wrote it
        config |= {"rope_theta": rope["rope_theta"], "rope_scaling": None}
    config |= {
        "use_cache": False,
        "pad_token_id": 0,
        "torch_dtype": "float16",
        "unsloth_version": "1",
    }
    config |= {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (folder / "config.json").write_text(json.dumps(config))
    assert warnings_of(plan_of(folder, deploy(base))) == {}


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "rope_parameters"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"model_type": "llava"}, "model_type"),
        ({"hidden_size": "large"}, "refuses"),
    ],
)
def test_changed_model_config_is_a_warning(base, deployment, plain, tmp_path, change, word):
    digest, config = (
        plan_of(plain, deployment).digest,
        json.loads((base / "config.json").read_text()),
    )
    (plain / "config.json").write_text(json.dumps(config | change))
    plan = as_multipart(as_pushed(plain), deployment, tmp_path)
    assert plan.digest == digest and word in warnings_of(plan)["files_not_applied"]


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "tokenizer.model"])
@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("nowhere")])
def test_unreadable_file_that_is_only_compared_refuses_nothing(deployment, plain, name, make):
    make(plain / name)
    plan = plan_of(plain, deployment)
    assert plan.is_full and name in warnings_of(plan)["files_not_applied"]


async def push(registry, folder):
    async with registry.workspace() as space:
        fetch(resolve(str(folder)), space)
        plan = make_plan(space.folder("upload"), registry.deployment, space.folder("packed"))
        return await registry.register("default", "a", plan, space)


async def warnings_when_planned_again(deployment, url, store):
    async with shelf.opened(deployment, url, store) as registry:
        record = await registry.catalogue.record("default", "a")
        return set(warnings_of((await registry.plan_of("default", record.versions[1]))[0]))


@pytest.mark.anyio
async def test_warning_survives_a_replan_and_a_backup_and_ends_with_a_clean_push(
    registry, redis, base, plain, tmp_path
):
    await push(registry, write(plain, TRAINED[:1]))
    store, warned = registry.store.location, {"files_not_applied"}
    assert await warnings_when_planned_again(deploy(base, max_rank=8), redis.url, store) == warned

    await back_up(registry.catalogue, registry.store, backup := Store(str(tmp_path / "backup")))
    with OwnRedis() as other:
        catalogue, restored = Catalogue(other.url), tmp_path / "restored"
        assert (await restore(backup, catalogue, Store(str(restored)))).damaged == []
        await catalogue.close()
        assert await warnings_when_planned_again(deploy(base), other.url, restored) == warned

    (plain / TRAINED[0]).unlink()
    assert not (await push(registry, plain)).created
    assert await warnings_when_planned_again(deploy(base, max_rank=9), redis.url, store) == set()


def test_note_comes_back_from_an_s3_store_until_it_is_replaced(s3, plain, tmp_path):
    store = Store("s3://bucket/notes")
    for turn, names in enumerate([["non_lora_trainables.bin"], []]):
        with scratch(tmp_path / "scratch", floor=0) as space:
            fetch(resolve(str(write(shutil.copytree(plain, tmp_path / str(turn)), names))), space)
            sent = contents(space.folder("upload"))
            store.put_upload(space.folder("upload"), "tenant/digest")
            store.get_upload("tenant/digest", space.folder("again"))
            assert contents(space.folder("again")) == sent and len(sent) == 2 + len(names)
