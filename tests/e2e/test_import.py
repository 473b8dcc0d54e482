"""`lorafleet adapters import`: many adapters, some bad, interrupted, and run again."""

import json
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.client import admin, command, new_tenant, traffic
from support.cluster import COMMAND
from support.tenants import ADMIN_KEY, CONFIG, WEIGHTS


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(dict(edit(*item) for item in load_file(folder / WEIGHTS).items()), folder / WEIGHTS)


FAULTS = [
    ("invalid_adapter", lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:999])),
    ("non_finite", lambda f: edit_tensors(f, lambda key, t: (key, t * torch.nan))),
    ("invalid_adapter", lambda f: (f / CONFIG).unlink()),
    ("invalid_adapter", lambda f: (f / WEIGHTS).unlink()),
    ("invalid_adapter", lambda f: (f / CONFIG).write_text("{")),
    ("invalid_adapter", lambda f: [path.unlink() for path in f.iterdir()]),
    ("unsupported", lambda f: edit_config(f, peft_type="IA3")),
    ("shape_mismatch", lambda f: edit_config(f, r=5)),
    ("unknown_module", lambda f: edit_tensors(f, lambda k, t: (k.replace(".3.", ".30."), t))),
    ("applies_nowhere", lambda f: save_file({}, f / WEIGHTS)),
]


def fill(top, original, count, bad):
    """Returns each name's code, or None for a good one. No two have the same content."""
    codes = {}
    for i in range(count):
        folder = shutil.copytree(original, top / f"team-{i % 3}" / f"a{i:03}")
        edit_tensors(folder, lambda key, tensor, i=i: (key, tensor * (1 + i / 1000)))
        code, spoil = FAULTS[i // (count // bad)] if i % (count // bad) == 1 else (None, None)
        if spoil:
            spoil(folder)
        codes[str(folder.relative_to(top))] = code
    return codes


@pytest.mark.parametrize(("count", "bad"), [(24, 3), pytest.param(300, 10, marks=pytest.mark.long)])
def test_import_goes_past_refusals_and_finishes_after_an_interruption(
    guarded, base, adapter, tmp_path, capsys, monkeypatch, count, bad
):
    tenant, codes = new_tenant(guarded), fill(tmp_path, adapter(base), count, bad)
    good = sorted(name for name, code in codes.items() if code is None)
    assert len(good) == count - bad
    monkeypatch.setenv("LORAFLEET_API_KEY", tenant.key)
    arguments = ["adapters", "import", tmp_path, "--url", tenant.url]

    def listed():
        return tenant.call("GET", "/v1/adapters", params={"limit": 1000}).json()["data"]

    with subprocess.Popen(
        [*COMMAND, *arguments, "--jobs", "1"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored under `&`
    ) as first:
        said = [first.stdout.readline() for _ in range(count // 3)]
        first.send_signal(signal.SIGINT)
        said += first.stdout.readlines()
    assert (first.returncode, said[-1].endswith("run it again to finish.\n")) == (130, True)
    early = {line.split()[1].removesuffix("@1") for line in said if line.startswith("registered")}
    assert early and early <= {entry["name"] for entry in listed()} < set(good)

    began = time.monotonic()
    second = command(capsys, *arguments, "--json")
    print(f"{len(early)} before, then {second.json['counts']} in {time.monotonic() - began:.1f} s")
    results = {result["name"]: result for result in second.json["data"]}
    assert (second.status, second.json["finished"]) == (1, True)
    assert {name: r.get("error", {}).get("code") for name, r in results.items()} == codes
    assert {results[name]["result"] for name in early} == {"unchanged"}
    assert [(e["name"], len(e["versions"]), e["traffic"]) for e in listed()] == [
        (name, 1, {"1": 100}) for name in good
    ]
    assert tenant.call("POST", f"/v1/adapters/{good[-1]}:verify").json()["applied"]
    assert admin(guarded, "DELETE", f"/{tenant.name}").status_code == 204


def test_a_dry_run_stores_nothing_and_a_second_run_undoes_no_rollback(
    guarded, base, adapter, tmp_path, capsys, monkeypatch
):
    tenant = new_tenant(guarded)
    monkeypatch.setenv("LORAFLEET_API_KEY", ADMIN_KEY)
    arguments = ["adapters", "import", tmp_path, "--url", tenant.url, "--tenant", tenant.name]
    shutil.make_archive(tmp_path / "a", "gztar", adapter(base, seed=2))
    assert command(capsys, *arguments, "--dry-run").lines[0].startswith("accepted a full coverage")
    assert tenant.add("a", adapter(base, seed=1))["version"] == 1
    assert command(capsys, *arguments).lines[0].startswith("registered a@2")
    assert tenant.call("PATCH", "/v1/adapters/a", json={"traffic": {"1": 100}}).ok
    again = command(capsys, *arguments)
    assert (again.status, again.lines[-1]) == (0, "1 found: 1 unchanged.")
    assert traffic(tenant, "a") == {"1": 100}


def test_an_s3_prefix_is_listed_here_and_fetched_by_the_server(
    guarded, s3, base, adapter, capsys, monkeypatch
):
    monkeypatch.setenv("LORAFLEET_API_KEY", new_tenant(guarded).key)
    for prefix, status in (("bucket/open/many", 0), ("bucket/closed", 2)):
        s3.put(str(adapter(base)), f"{prefix}/team/a", recursive=True)
        done = command(capsys, "adapters", "import", f"s3://{prefix}/", "--url", guarded.url)
        assert done.status == status
        assert "--adapter-root" in done.err if status else "registered team/a@1" in done.lines[0]
