"""What users stored with a release opens, whole, in today's code.

Each folder here is one release's fixture, from make_fixture.py. When a test fails after a change of
format, the code needs a migration: the fixture stays as it is.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from compat.make_fixture import with_embedded_redis

from support.cluster import COMMAND, Client, Cluster

RELEASES = ["d7a0810"]
LOGPROB_TOLERANCE = 1e-4  # float32 sums differ between processors


def lorafleet(*arguments, env=None):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def assert_holds(found, recorded, where):
    """An object may have gained fields since the release. A list has the same items, in order."""
    if isinstance(recorded, dict):
        assert isinstance(found, dict), where
        if where.endswith(".traffic"):  # its keys are versions, not fields
            assert found == recorded, where
        for field, value in recorded.items():
            assert field in found, f"{where} has lost {field}: {found}"
            assert_holds(found[field], value, f"{where}.{field}")
    elif isinstance(recorded, list):
        assert isinstance(found, list) and len(found) == len(recorded), f"{where}: {found}"
        for index, value in enumerate(recorded):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif isinstance(recorded, float) and ".logprobs." in where:
        assert found == pytest.approx(recorded, abs=LOGPROB_TOLERANCE), where
    else:
        assert found == recorded, where


def ask_again(cluster, release, part):
    """Today's answer to each call in that part of the recording."""
    answers = []
    for call in release.recorded[part]:
        client = Client(cluster.url, release.recorded["keys"][call["key"]])
        response = client.call(call["method"], call["path"], json=call["body"])
        answers.append({"status": response.status_code, "reply": response.json()})
    return answers


def assert_as_recorded(answers, release, part):
    for answer, call in zip(answers, release.recorded[part], strict=True):
        where = f"{call['key']}: {call['path']} {(call['body'] or {}).get('model', '')}"
        assert_holds(answer, call["answer"], where)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A copy of the release's fixture, so that no test can change the committed one."""
    folder = tmp_path_factory.mktemp("release") / request.param
    shutil.copytree(Path(__file__).parent / request.param, folder)
    recorded = json.loads((folder / "recorded.json").read_text())
    return SimpleNamespace(folder=folder, recorded=recorded)


@pytest.fixture(scope="module", params=["state", pytest.param("backup", marks=pytest.mark.long)])
def cluster(request, release, tmp_path_factory):
    """Today's server on the release's state folder, or on a restore of its backup."""
    state = tmp_path_factory.mktemp("opened") / "state"
    if request.param == "state":
        shutil.copytree(release.folder / "state", state)
    else:
        lorafleet("restore", release.folder / "backup", "--state-dir", state)
    with Cluster(release.folder / "base", state, *release.recorded["flags"]) as running:
        # It is read before any test adds usage or audit rows, which would bear today's date.
        running.history = ask_again(running, release, "history")
        yield running


def test_tenants_keys_versions_digests_usage_and_audit_are_as_they_were(cluster, release):
    assert_as_recorded(cluster.history, release, "history")


def test_old_keys_get_the_same_tokens_and_logprobs_from_every_version(cluster, release):
    assert_as_recorded(ask_again(cluster, release, "completions"), release, "completions")


def test_revoked_keys_lesser_scopes_and_deleted_or_foreign_versions_stay_refused(cluster, release):
    assert_as_recorded(ask_again(cluster, release, "refusals"), release, "refusals")


def test_a_push_gets_the_number_after_the_deleted_version(cluster, release):
    acme = Client(cluster.url, release.recorded["keys"]["acme"])
    assert acme.add("support", release.folder / "deleted", activate="false")["version"] == 4


def test_the_embedded_and_the_system_redis_read_the_same_catalogue_and_base(release, tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server on PATH")
    released = json.loads((release.folder / "backup" / "backup.json").read_text())
    catalogues = []
    for name, env in {"embedded": with_embedded_redis(), "system": os.environ}.items():
        state, backup = tmp_path / name / "state", tmp_path / name / "backup"
        shutil.copytree(release.folder / "state", state)
        lorafleet("backup", backup, "--state-dir", state, env=env)
        index = json.loads((backup / "backup.json").read_text())
        assert (index["id"], index["base"]) == (released["id"], released["base"])
        lines = (backup / "catalogue.jsonl").read_text().splitlines()
        catalogues.append(sorted(json.dumps(json.loads(line), sort_keys=True) for line in lines))
    assert catalogues[0] == catalogues[1]
