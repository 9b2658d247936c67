"""push_to_hub through huggingface_hub's real client, to a mock Hub on 127.0.0.1, and back again."""

import base64
import hashlib
import json
import re
import shutil
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import load, load_file

from nanovwm import ImageModel, TextModel, WorldModel
from nanovwm.formats.weights import read_weights
from nanovwm.messages import InputError
from recorded import CASES
from tiny_families import families, noise, write_family

REPO = "owner/name"
TOKEN = "hf_mock"


class MockHub(BaseHTTPRequestHandler):
    """One repository. Weights come by Git LFS, as on the Hub, and other files inside the commit."""

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        commit = f"{hub.commits:040x}"
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in hub.files.items()}
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            self.reply(hub.files[name], **{"ETag": oids[name], "X-Repo-Commit": commit})
        elif "/tree/" in path:
            self.reply([{"type": "file", "path": n, "size": len(hub.files[n]), "oid": oids[n]} for n in oids])
        elif hub.private is None:
            self.reply({"error": "Repository not found"}, 404)
        else:
            siblings = [{"rfilename": name} for name in oids]
            self.reply({"id": REPO, "sha": commit, "private": hub.private, "siblings": siblings})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.hub.blobs[self.path[1:]] = self.body()
        self.reply({})

    def do_POST(self):
        hub = self.server.hub
        body = self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create" and hub.private is not None:
            self.reply({"error": "You already created this model repo", "url": f"{hub.url}/{REPO}"}, 409)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.private = asked.get("private") or asked.get("visibility") == "private"
            self.reply({"url": f"{hub.url}/{REPO}"})
        elif "/preupload/" in self.path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            self.reply({"files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]})
        elif self.path.endswith("/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            self.reply({"objects": [x | {"actions": {"upload": {"href": f"{hub.url}/{x['oid']}"}}} for x in objects]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()[1:]):
                value = line["value"]
                is_lfs = line["key"] == "lfsFile"
                hub.files[value["path"]] = hub.blobs[value["oid"]] if is_lfs else base64.b64decode(value["content"])
            hub.commits += 1
            self.reply({"commitUrl": f"{hub.url}/{REPO}/commit/{hub.commits}", "commitOid": f"{hub.commits:040x}"})
        else:
            assert self.path == "/api/validate-yaml"
            self.reply({})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), MockHub)
    url = f"http://127.0.0.1:{server.server_port}"
    server.hub = SimpleNamespace(url=url, files={}, blobs={}, commits=0, private=None)
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *rest, **options):  # in case a later client reads its address from somewhere else
        assert (host, port) == server.server_address
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


def run_card(hub, **names):
    """Run the card's example, which downloads the model, and return its variables."""
    card = hub.files["README.md"].decode()
    assert huggingface_hub.ModelCard(card).data.library_name == "nanovwm"
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names


def assert_no_paths(hub):
    assert [name for name, content in hub.files.items() if str(Path.cwd()).encode() in content] == []


def test_a_world_model_comes_back_the_same_without_its_data_sets_paths(hub):
    model = WorldModel.from_pretrained(CASES / "v1/dynamics")
    record = model.metadata.datasets["pushing"]
    model.metadata = replace(model.metadata, datasets={f"{Path.cwd()}/arm": record, "arm": replace(record, stride=2)})
    assert model.push_to_hub(REPO, token=TOKEN) == f"{hub.url}/{REPO}/commit/1"
    assert hub.private and hub.commits == 1
    assert_no_paths(hub)
    count = sum(tensor.numel() for tensor in load(hub.files["transformer/model.safetensors"]).values())
    assert f"| Transformer parameters | {count:,} |" in hub.files["README.md"].decode()

    context = torch.rand(1, 1, 3, 16, 16)
    actions = torch.rand(1, 2, 2)
    made = run_card(hub, name="arm_", context=context, actions=actions)
    assert made["frames"].equal(model.rollout(context, actions).frames) and made["model"].dataset == record


def test_a_published_checkpoint_gets_its_settings_by_its_hub_id(hub, case_folder):
    folder = case_folder("ivideogpt-tiny-action-free")
    hub.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.glob("*/*")}
    hub.private = False
    model = WorldModel.from_pretrained("thuml/ivideogpt-robonet-64-act-cond")
    assert model.horizon == 10 and model.dataset.center_crop
    assert WorldModel.from_pretrained("other/ivideogpt-robonet-64-act-cond").horizon == 14


def test_an_image_model_comes_back_the_same(hub):
    model = ImageModel.from_pretrained(CASES / "v1/amused")
    model.push_to_hub(REPO, private=False, token=TOKEN)
    assert hub.private is False
    assert run_card(hub, prompt="red")["images"].equal(model.generate("red"))


@pytest.mark.parametrize("kind", families("llama", "otter"))
def test_a_packed_text_model_comes_back_the_same_without_its_paths(kind, hub, monkeypatch):
    monkeypatch.setattr("nanovwm.fast.language.PACKED_FROM_WIDTH", 0)
    write_family(kind, Path("m"))
    for file in Path("m").glob("*config.json"):
        paths = {"_name_or_path": str(file.parent.resolve()), "vocab_file": str(file.resolve())}
        file.write_text(json.dumps(json.loads(file.read_text()) | paths))
    model = TextModel.from_pretrained("m", format="simple" if kind == "otter" else None)
    shutil.rmtree("m")
    model.push_to_hub(REPO, token=TOKEN)
    assert_no_paths(hub)

    image = None if kind == "llama" else noise(0)
    monkeypatch.setattr(TextModel, "generate", lambda *given, call=TextModel.generate: call(*given, max_tokens=6))
    made = run_card(hub, prompt="hello", image=image)
    assert made["answers"] == model.generate("hello", image)

    def inputs(model):
        rows = model._parts.chat.encode(model._asked("hello", image, None))
        return rows[0].ids, model._parts.chat.media(rows)

    torch.testing.assert_close(inputs(made["model"]), inputs(model), atol=0, rtol=0)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_packing_leaves_no_trace_in_the_uploaded_weights(precision, hub, monkeypatch):
    monkeypatch.setattr("nanovwm.fast.language.PACKED_FROM_WIDTH", 0)
    theirs = write_family("llama", Path("m"), tie_word_embeddings=True)
    theirs.lm_head.weight.data[0, 0] = 1e-9  # float16 flushes it to zero
    theirs.to(precision).save_pretrained("m")
    TextModel.from_pretrained("m").push_to_hub(REPO, token=TOKEN)
    want = {name: tensor.float() for name, tensor in read_weights(Path("m"), "model")[0].items()}
    torch.testing.assert_close(load(hub.files["model.safetensors"]), want, atol=1e-7, rtol=0)


def test_an_adapter_is_uploaded_merged_and_keeps_its_prompt_settings(hub):
    for name in ("labels", "adapter"):
        shutil.copytree(CASES / "v1" / name, name)
    model = TextModel.from_pretrained("adapter")
    model.push_to_hub(REPO, token=TOKEN)
    again = TextModel.from_pretrained(REPO)
    assert again._parts.metadata == model._parts.metadata and not any("adapter" in name for name in hub.files)
    torch.testing.assert_close(*(x._parts.family.model.state_dict() for x in (again, model)), atol=0, rtol=0)


def test_a_second_push_keeps_the_owners_files_and_no_other_model_is_mixed_in(hub, capsys):
    model = WorldModel.from_pretrained(CASES / "v1/dynamics")
    hub.files |= {"README.md": b"Mine", "scores.json": b"{}", "transformer/model.safetensors": b"old"}
    model.push_to_hub(REPO, token=TOKEN)
    assert (hub.files["README.md"], hub.files["scores.json"]) == (b"Mine", b"{}")
    assert "keeps its README.md" in capsys.readouterr().err
    want = load_file(CASES / "v1/dynamics/model/transformer/model.safetensors")
    torch.testing.assert_close(load(hub.files["transformer/model.safetensors"]), want, atol=0, rtol=0)

    hub.files["adapter_config.json"] = b"{}"
    with pytest.raises(InputError, match=r"has adapter_config\.json"):
        model.push_to_hub(REPO, token=TOKEN)
    assert hub.commits == 1


def test_a_private_push_to_a_public_repository_uploads_nothing(hub):
    model = WorldModel.from_pretrained(CASES / "v1/dynamics")
    hub.private = False
    with pytest.raises(InputError, match=r"is public, so nothing was uploaded.*private=False"):
        model.push_to_hub(REPO, token=TOKEN)
    assert (hub.files, hub.blobs) == ({}, {})
    model.push_to_hub(REPO, private=False, token=TOKEN)
    hub.private = True
    model.push_to_hub(REPO, private=False, token=TOKEN)
    assert hub.private and hub.commits == 2


def test_relative_paths_are_not_uploaded(hub):
    write_family("llama", Path("m"))
    config = json.loads(Path("m/config.json").read_text())
    paths = {"_name_or_path": "secret-client/llama", "text_config": {"tokenizer_name": "secret-client/words"}}
    Path("m/config.json").write_text(json.dumps(config | paths))
    TextModel.from_pretrained("m").push_to_hub(REPO, token=TOKEN)
    assert [name for name, content in hub.files.items() if b"secret-client" in content] == []

    hub.files.clear()
    model = WorldModel.from_pretrained(CASES / "v1/dynamics")
    record = model.metadata.datasets["pushing"]
    names = ["secret-client/arm", "a\\secret-client\\leg", "v1.2"]
    model.metadata = replace(model.metadata, datasets=dict.fromkeys(names, record))
    model.push_to_hub(REPO, token=TOKEN)
    assert list(json.loads(hub.files["nanovwm.json"])["datasets"]) == ["arm", "leg", "v1.2"]
    assert [name for name, content in hub.files.items() if b"secret-client" in content] == []


def test_a_wrong_argument_or_token_is_named(hub):
    model = WorldModel.from_pretrained(CASES / "v1/dynamics")
    for repo_id in ("name", "/a/b", "owner/name@main", "a/b`", None):
        with pytest.raises(InputError, match="repo_id must be"):
            model.push_to_hub(repo_id, token=TOKEN)
    with pytest.raises(InputError, match="private must be"):
        model.push_to_hub(REPO, private="no", token=TOKEN)
    with pytest.raises(InputError, match=r"(?s)401.*hf auth login") as refusal:
        model.push_to_hub(REPO, token="hf_wrong")
    assert "hf_wrong" not in str(refusal.value) and hub.private is None


def uploaded(hub):
    files = [name for name in hub.files if name.endswith(".safetensors")]
    return {name: {key: value.float() for key, value in load(hub.files[name]).items()} for name in files}


@pytest.mark.parametrize(("kind", "name"), [(WorldModel, "dynamics"), (ImageModel, "amused"), (TextModel, "labels")])
def test_the_default_dtype_of_a_gpu_does_not_round_an_upload(kind, name, hub, monkeypatch, capsys):
    shutil.copytree(CASES / "v1" / name, "m")
    kind.from_pretrained("m").push_to_hub(REPO, token=TOKEN)
    want = uploaded(hub)
    monkeypatch.setattr("nanovwm.devices.fastest_dtype", lambda _: torch.bfloat16)
    model = kind.from_pretrained("m")
    hub.files.clear()
    model.push_to_hub(REPO, token=TOKEN)
    torch.testing.assert_close(uploaded(hub), want, atol=0, rtol=0)

    shutil.rmtree("m")
    model.push_to_hub(REPO, token=TOKEN)
    assert ("as they are in memory" in capsys.readouterr().err) == (kind is not WorldModel)
    torch.testing.assert_close(uploaded(hub), want, atol=0, rtol=0 if kind is WorldModel else 2**-8)
