"""Data sets on the Hub, through its real client and a stand-in for its server."""

import hashlib
import json
import re
import time
from urllib.parse import unquote

import huggingface_hub
import pytest
import small
from huggingface_hub.utils import _http

import trainlib
from trainlib.core.errors import UserError

CARD = """---
configs:
- config_name: de
  data_files:
  - {split: train, path: de/learn-*}
  - {split: validation, path: de/tune-*}
  - {split: test, path: de/final-*}
- config_name: fr
  data_files: fr/**/*.jsonl
---
"""
NAMES = ["de/learn-0", "de/learn-1", "de/tune-0", "de/final-0", "fr/a", "fr/x/b"]


def shard(name):
    return "\n".join(json.dumps({"text": f"Tale {n} of {name}. " * 9}) for n in range(8))


httpx = _http.httpx2  # the client's own


class Server:
    """Holds the commits of owner/tales, and notes which files are fetched."""

    def __init__(self):
        self.commits = {}
        self.fetched = set()
        self.is_down = False

    def commit(self, files):
        self.commits[hashlib.sha1(repr(files).encode()).hexdigest()] = files

    def __call__(self, request):
        if self.is_down:
            raise httpx.ConnectError("no network", request=request)
        form = r"(?:/api)?/datasets/owner/tales(?:/(revision|tree|resolve)/([^/]+))?(?:/(.+))?"
        if not (asked := re.fullmatch(form, unquote(request.url.path))):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, revision, name = asked.groups()
        commit = revision if revision in self.commits else list(self.commits)[-1]
        files = {name: text.encode() for name, text in self.commits[commit].items()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files
            ]
            return httpx.Response(200, json=tree)
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return httpx.Response(
                200, json={"id": "owner/tales", "sha": commit, "siblings": siblings}
            )
        self.fetched.add(name)
        headers = {
            "ETag": tags[name],
            "X-Repo-Commit": commit,
            "Content-Length": str(len(files[name])),
        }
        return httpx.Response(200, headers=headers, content=files[name])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    server = Server()
    server.commit({f"{name}.jsonl": shard(name) for name in NAMES} | {"README.md": CARD})
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(server)))
    yield server
    huggingface_hub.set_client_factory(_http.default_client_factory)


def roles(**fields):
    files = trainlib.preview("gpt", "smoke", **{"data_path": "owner/tales"} | fields)["files"]
    return {name: role for name, role in files.items() if name != "README.md"}


def test_only_the_splits_that_are_read_are_downloaded(server, tmp_path):
    assert roles(data_config="de") == {"de/learn-0.jsonl": "train", "de/tune-0.jsonl": "held out"}
    assert server.fetched == {"README.md", "de/learn-0.jsonl", "de/tune-0.jsonl"}
    small.train("gpt", "run", data_path="owner/tales", data_config="de")
    assert server.fetched == {
        "README.md",
        "de/learn-0.jsonl",
        "de/learn-1.jsonl",
        "de/tune-0.jsonl",
    }
    [copy] = tmp_path.glob("hub/*/snapshots/*")
    assert roles(data_path=copy, data_config="de")["de/learn-1.jsonl"] == "train"
    assert roles(data_config="de", data_split="test")["de/final-0.jsonl"] == "train"


def test_two_stars_match_any_depth(server):
    small.train("gpt", "run", data_path="owner/tales", data_config="fr")
    assert server.fetched == {"README.md", "fr/a.jsonl", "fr/x/b.jsonl"}
    assert roles(data_config="fr") == {"fr/a.jsonl": "train", "fr/x/b.jsonl": "train"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Set data_config to one of: de, fr"),
        ({"data_config": "es"}, "no configuration called 'es'.*de, fr"),
        (
            {"data_config": "de", "data_split": "trian"},
            "no split called 'trian'.*train, validation",
        ),
        ({"data_path": "owner/other"}, "does not exist here, and cannot be downloaded"),
    ],
)
def test_a_mistake_shows_before_any_data_is_downloaded(server, fields, message):
    with pytest.raises(UserError, match=message):
        roles(**fields)
    assert server.fetched <= {"README.md"}


def test_with_no_card_the_names_of_the_files_decide(server):
    names = ["en/train-0.jsonl", "en/train-1.jsonl", "en/test-0.jsonl", "de/train-0.jsonl", "a.zip"]
    server.commit({name: shard(name) for name in names})
    assert roles(data_config="en") == {"en/train-0.jsonl": "train"}
    assert server.fetched == {"en/train-0.jsonl"}


def test_a_run_keeps_to_its_commit_and_a_commit_can_be_named(server):
    summary = small.train("gpt", "run", data_path="owner/tales", data_config="fr")
    [(first, files)] = server.commits.items()
    server.commit(files | {"fr/0.jsonl": shard("new")})
    assert "fr/0.jsonl" in roles(data_config="fr")
    assert trainlib.evaluate("run")["val_loss"] == summary["val_loss"]
    longer = small.train("gpt", "longer", resume="run", total_steps=5)
    assert longer["examples_used"] == summary["examples_used"]
    assert "fr/0.jsonl" not in roles(data_path=f"owner/tales@{first}", data_config="fr")


def test_with_no_network_the_cache_is_read_at_once(server):
    online = roles(data_config="de")
    server.is_down = True
    began = time.monotonic()
    assert roles(data_config="de") == online
    assert time.monotonic() - began < 10


def test_with_no_network_a_part_of_a_split_does_not_pass_for_all_of_it(server, monkeypatch):
    roles(data_config="de")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    server.is_down = True
    with pytest.raises(UserError, match="cannot be downloaded"):
        small.train("gpt", "run", data_path="owner/tales", data_config="de")
