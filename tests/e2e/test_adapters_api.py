"""Registering, listing, showing, verifying and deleting, against a real cluster."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import oracle
from support.cluster import BASE, COMMAND, eventually
from support.models import prompt
from support.tenants import Line, code

PROMPT = prompt(40)


def served_by(cluster, model):
    return cluster.complete(model, PROMPT, max_tokens=1).headers.get("X-Lorafleet-Adapter")


def test_curl_uploads_and_check_prints_the_same_report(cluster, base, adapter, name):
    folder = adapter(base)
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    report = cluster.curl(name, folder)
    assert (report["name"], report["version"], report["active"], report["coverage"]) == (
        name,
        1,
        True,
        "full",
    )
    assert report["stages"] == [{"stage": i, "wrapped_modules": 4} for i in (0, 1)]
    check = [
        *COMMAND,
        "check",
        folder,
        "--model",
        base,
        "--pipeline-parallel-size",
        "2",
        "--json",
        "--device",
        "cpu",
    ]
    assert json.loads(subprocess.check_output(check)) == report | {
        "name": None,
        "version": None,
        "active": False,
    }


def test_same_content_by_upload_archive_and_source_is_one_version(
    cluster, base, adapter, name, tmp_path
):
    folder = adapter(base)
    first = cluster.add(name, folder)
    again = [
        cluster.put(name, shutil.make_archive(tmp_path / "a", "zip", folder)),
        cluster.call("PUT", f"/v1/adapters/{name}", json={"source": str(folder)}),
    ]
    assert [(response.status_code, response.json()) for response in again] == [(200, first)] * 2


def test_new_weights_under_a_name_are_served_at_once_without_the_old_prefix(
    cluster, base, adapter, name
):
    folders = [adapter(base, seed=seed) for seed in (1, 2)]
    for version, folder in enumerate(folders, 1):
        assert cluster.add(name, folder)["version"] == version
        replies = [cluster.complete(name, PROMPT, max_tokens=1) for _ in range(2)]
        assert [r.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [
            0,
            32,
        ]
        assert replies[0].headers["X-Lorafleet-Adapter"] == f"{name}@{version}"
    for model, folder in ((f"{name}@1", folders[0]), (f"{BASE}:{name}", folders[1])):
        oracle.assert_equals_oracle(
            oracle.load_oracle(base, folder), PROMPT, *cluster.score(model, PROMPT)
        )


def test_activation_rules(cluster, base, adapter, name):
    trained, untrained = adapter(base), adapter(base, strength=0)
    assert not cluster.add(name, trained, activate="false")["active"]
    assert code(cluster.complete(name, PROMPT)) == (404, "model_not_found")
    assert cluster.put(name, trained).json()["active"]
    assert code(cluster.put(name, untrained, strict="true")) == (422, "no_effect")
    assert not cluster.add(name, untrained)["active"]
    assert served_by(cluster, name) == f"{name}@1"
    assert cluster.put(name, untrained, activate="true").json()["active"]
    assert served_by(cluster, name) == f"{name}@2"


def test_dry_run_and_refusal_store_nothing(cluster, base, adapter, name):
    before = set(cluster.stored())
    refused = sum(cluster.metric("lorafleet_adapter_rejections_total", code="rank_too_high"))
    dry = cluster.put(name, adapter(base, seed=77), dry_run="true")
    assert (dry.status_code, dry.json()["wrapped_modules"], dry.json()["active"]) == (200, 8, False)
    response = cluster.put(name, adapter(base, r=65))
    assert code(response) == (422, "rank_too_high")
    assert response.json()["error"].keys() == {"message", "type", "param", "code", "report"}
    assert set(cluster.stored()) <= before
    assert code(cluster.call("GET", f"/v1/adapters/{name}")) == (404, "adapter_not_found")
    assert cluster.metric("lorafleet_adapter_rejections_total", code="rank_too_high") == [
        refused + 1
    ]


def test_writers_at_once_get_distinct_versions(cluster, base, adapter, name):
    folders = [adapter(base, seed=seed) for seed in range(4)] * 2
    with ThreadPoolExecutor(8) as threads:
        responses = list(threads.map(lambda folder: cluster.put(name, folder), folders))
    assert sorted(r.status_code for r in responses) == [200] * 4 + [201] * 4
    assert sorted(r.json()["version"] for r in responses) == [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "bad", ["-a", "a//b", "a/", "a%20b", "a@1", "a:b", "a/.b", "x" * 129, "a%09", BASE]
)
def test_bad_name_is_refused(cluster, bad):
    assert code(cluster.call("PUT", f"/v1/adapters/{bad}", json={"source": "/"})) == (
        400,
        "invalid_name",
    )


def test_mistyped_query_is_refused_and_not_ignored(cluster, base, adapter, name):
    assert code(cluster.put(name, adapter(base), dryrun="true")) == (400, "unsupported_parameter")
    cluster.add(name, adapter(base))
    assert cluster.call("DELETE", f"/v1/adapters/{name}?version=2").status_code == 400


def test_mistyped_name_is_404_and_never_the_base(cluster, base, adapter, name):
    cluster.add(name, adapter(base))
    for model in (
        name[:-1],
        name.upper(),
        f"{name}@2",
        f"{name}@",
        f"{BASE}:",
        f"{BASE}:x",
        "",
        f"other:{name}",
    ):
        assert code(cluster.complete(model, PROMPT)) == (404, "model_not_found")


def test_list_is_paged_and_models_has_the_adapters(cluster, base, adapter, name):
    folder, names = adapter(base), [f"{name}/{i}" for i in range(3)]
    for each in names:
        cluster.add(each, folder)
    page = cluster.call("GET", "/v1/adapters", params={"limit": 2, "after": name}).json()
    assert ([entry["name"] for entry in page["data"]], page["has_more"]) == (names[:2], True)
    assert {BASE, *names} <= {card.id for card in cluster.openai.models.list()}
    assert cluster.openai.models.retrieve(names[0]).parent == BASE


def test_verify_tells_a_trained_adapter_from_an_untrained_one(cluster, base, adapter, name):
    cluster.add(name, adapter(base))
    cluster.add(name, adapter(base, strength=0))
    trained = cluster.call(
        "POST", f"/v1/adapters/{name}:verify", json={"prompt": "the user"}
    ).json()
    assert trained["applied"] and trained["max_logit_difference"] > 0.01
    untrained = cluster.call("POST", f"/v1/adapters/{name}@2:verify").json()
    assert untrained == {"applied": False, "max_logit_difference": 0}


def test_loaded_modules_are_counted_by_each_stage_and_go_on_eviction(cluster, base, adapter, name):
    cluster.add(name, adapter(base, layers_to_transform=3, seed=11))
    assert cluster.metric("lorafleet_adapter_wrapped_modules", adapter=name) == [0, 2]
    assert cluster.metric("lorafleet_adapter_loaded_modules", adapter=name) == []
    served_by(cluster, name)
    assert cluster.metric("lorafleet_adapter_loaded_modules", adapter=name) == [0, 2]
    for i in range(4):
        cluster.add(f"{name}-{i}", adapter(base, seed=20 + i))
        served_by(cluster, f"{name}-{i}")
    assert cluster.metric("lorafleet_adapter_loaded_modules", adapter=name) == []
    assert [r["where"] for r in cluster.call("GET", f"/v1/adapters/{name}").json()["resident"]] == [
        "host"
    ]


def test_pinned_adapter_keeps_its_slot_until_it_is_unpinned(cluster, files, name):
    line = Line(cluster.url)
    for number in range(5):
        line.put(None, f"{name}/{number}", files(number))

    def stays_while_the_others_are_served():
        for number in range(1, 5):
            line.served(None, f"{name}/{number}")
        return bool(cluster.metric("lorafleet_adapter_loaded_modules", adapter=f"{name}/0"))

    assert line.patch(None, f"{name}/0", pinned=True).json()["pinned"]
    line.served(None, f"{name}/0")
    assert stays_while_the_others_are_served()
    line.patch(None, f"{name}/0", pinned=False)
    eventually(lambda: not stays_while_the_others_are_served())


def test_version_numbers_are_never_used_again(cluster, base, adapter, name):
    for seed in (1, 2):
        cluster.add(name, adapter(base, seed=seed))
    assert code(cluster.call("DELETE", f"/v1/adapters/{name}@2")) == (409, "version_in_use")
    assert cluster.call("DELETE", f"/v1/adapters/{name}@1").status_code == 204
    assert cluster.call("DELETE", f"/v1/adapters/{name}").status_code == 204
    assert cluster.call("DELETE", f"/v1/adapters/{name}").status_code == 404
    assert cluster.add(name, adapter(base, seed=1))["version"] == 3


def test_delete_after_an_abort_and_n_2_frees_every_copy_while_a_running_request_finishes(
    cluster, base, adapter, name
):
    folder = adapter(base, seed=123)
    digest = cluster.add(name, folder)["digest"].removeprefix("sha256:")
    assert len(cluster.complete(name, PROMPT, n=2).json()["choices"]) == 2
    cluster.complete(name, PROMPT, max_tokens=450, ignore_eos=True, stream=True).close()
    running = cluster.complete(name, PROMPT, max_tokens=200, ignore_eos=True, stream=True)
    deleted = cluster.call("DELETE", f"/v1/adapters/{name}")
    assert (deleted.status_code, deleted.elapsed.total_seconds() < 1) == (204, True)
    assert code(cluster.complete(name, PROMPT)) == (404, "model_not_found")
    events = [json.loads(line[6:]) for line in running.iter_lines() if line.startswith(b"data: {")]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 200
    eventually(lambda: not any(digest in str(path) for path in cluster.stored()))
    cluster.add(name, folder)  # the same content, so any copy that was left would show
    assert cluster.call("GET", f"/v1/adapters/{name}").json()["resident"] == []


def test_damaged_stored_file_is_an_error_that_uploading_again_repairs(cluster, base, adapter, name):
    folder = adapter(base, seed=321)
    digest = cluster.add(name, folder)["digest"].removeprefix("sha256:")
    (weights,) = [
        path for path in cluster.stored() if digest in str(path) and path.name == "weights.bin"
    ]
    weights.write_bytes(bytes(weights.stat().st_size))
    assert code(cluster.complete(name, PROMPT, stream=True)) == (500, "adapter_damaged")
    assert cluster.put(name, folder).status_code == 200
    assert served_by(cluster, name) == f"{name}@1"


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://page.example"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.example"}],
)
def test_page_of_another_origin_is_refused(cluster, headers):
    assert code(cluster.call("GET", "/v1/adapters", headers=headers)) == (403, "cross_origin")
    assert cluster.call("GET", "/v1/adapters", headers={"Origin": cluster.url}).status_code == 200
