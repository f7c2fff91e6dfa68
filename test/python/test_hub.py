"""Downloads, from a stand-in for the hub that each test serves on the loopback address."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import BYTE_MODEL, ROOT

TEMPLATES = "additional_chat_templates"


class Repository(BaseHTTPRequestHandler):
    """Serves the server's folder as org/tiny. A file's fault is a status, or "cut"."""

    def do_HEAD(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        file = self.server.folder / rest.partition("/")[2]
        found = name == "org/tiny" and file.is_file()
        content = file.read_bytes() if found else b""
        self.server.requests.append((self.command, file.name))
        if isinstance(status := self.server.faults.get(file.name), int):
            self.send_error(status)
            return b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if name == "org/tiny" else "RepoNotFound"
            )
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content[:10] if self.server.faults.get(file.name) == "cut" else content

    def list_templates(self):
        self.server.requests.append(("LIST", TEMPLATES))
        files = [f"{TEMPLATES}/{file.name}" for file in self.server.folder.glob(f"{TEMPLATES}/*")]
        if status := self.server.faults.get(TEMPLATES, 0 if files else 404):
            self.send_error(status)
            return
        self.send_response(200)
        self.end_headers()
        entries = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        self.wfile.write(json.dumps(entries).encode())

    def do_GET(self):
        if self.path.startswith("/api/models/org/tiny/tree/"):
            self.list_templates()
            return
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.folder, server.requests, server.faults = llama / "model", [], {}
        shutil.copy(BYTE_MODEL / "tokenizer.json", server.folder)
        (server.folder / "pytorch_model.bin").write_text("never wanted")
        llama.configure(model="org/tiny")
        llama.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home := tmp_path_factory.mktemp("hub")),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def take_downloads(hub):
    names = {name for command, name in hub.requests if command == "GET"}
    hub.requests.clear()
    return names


def test_each_job_downloads_only_what_it_needs(llama, hub):
    llama.lfc("compile", "-o", "x.lfc")
    assert take_downloads(hub) == {"config.json"}
    llama.refuses(["lfc-run", "x.lfc"], "org/tiny", "model=FOLDER")
    llama.train("init=random", "output=fresh")
    assert take_downloads(hub) == {"tokenizer.json", "generation_config.json"}
    llama.train(f"data.path={ROOT / 'LICENSE'}")
    assert take_downloads(hub) == {"model.safetensors"}
    assert (llama / "out/final/tokenizer.json").exists()

    llama.train(f"data.path={ROOT / 'LICENSE'}", "steps=4")
    assert hub.requests == []


@pytest.mark.long
def test_a_repositorys_python_is_fetched_only_if_trusted(llama, hub):
    shutil.copytree(ROOT / "examples/own-model", hub.folder, dirs_exist_ok=True)
    (hub.folder / "gated.py").rename(hub.folder / "layers.py")
    (hub.folder / "gated.py").write_text("from .layers import GatedConfig, GatedForCausalLM\n")
    llama.environment["LFC_PYTHON"] = sys.executable
    llama.refuses_to_train(["init=random"], "trust_remote_code=true")
    assert take_downloads(hub) == {"config.json"}
    llama.train("init=random", "trust_remote_code=true")
    assert (llama / "out/final/layers.py").exists()


def test_downloads_shards_and_stages_them_as_files(llama, hub):
    (llama / "model/model.safetensors").unlink()
    llama.add_model("llama", name="whole").save_pretrained(llama / "model", max_shard_size="100KB")
    llama.train("model=./whole", "output=local")
    llama.train("--stage", "job")
    shutil.rmtree(llama.environment["HF_HUB_CACHE"])
    llama.run("lfc-run", "job")
    assert llama.tensor_files("job/out/final") == llama.tensor_files("local/final")


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(llama, hub):
    llama.refuses_to_train(["model_overrides.model_type=bert", "frontend=native"], "bert")
    assert take_downloads(hub) == {"config.json"}


def test_what_the_hub_lacks_is_named(llama, hub):
    llama.refuses_to_train(["model=org/other"], "no model org/other")
    (llama / "model/model.safetensors").unlink()
    llama.refuses_to_train([], "model.safetensors", "init=random")


def fetch(llama, status, **variables):
    """Runs the commands that lfc would, without the pauses between their retries."""
    script = (
        "import sys, time; time.sleep = lambda _: None; from lfc.commands import main; "
        "main(['fetch-config', 'org/tiny']); print(flush=True); "
        "sys.exit(main(['fetch-all', 'org/tiny', 'c' * 40]))"
    )
    environment = llama.environment | {"PYTHONPATH": str(ROOT / "tools/python")} | variables
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    folder, _, message = done.stdout.partition("\n")
    return Path(folder), message


@pytest.mark.parametrize(
    ("file", "fault"),
    [("tokenizer_config.json", 429), ("chat_template.jinja", 503), ("model.safetensors", "cut")],
)
def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(llama, hub, file, fault):
    for name in ["tokenizer_config.json", "chat_template.jinja"]:
        (hub.folder / name).write_text("{}")
    hub.faults[file] = fault
    assert f"{file} of org/tiny" in fetch(llama, 2)[1]
    hub.faults.clear()
    assert (fetch(llama, 0)[0] / file).read_bytes() == (hub.folder / file).read_bytes()


def test_offline_the_cache_stands_for_the_repository(llama, hub):
    hub.faults["vocab.json"] = 404  # as a mirror may answer, which the cache does not note
    folder, _ = fetch(llama, 0)
    fetch(llama, 0, HF_HUB_OFFLINE="1")
    (folder / "tokenizer.json").unlink()
    assert "unset HF_HUB_OFFLINE" in fetch(llama, 2, HF_HUB_OFFLINE="1")[1]


def test_named_templates_come_as_one_set(llama, hub):
    names = ["default.jinja", "rag.jinja", "tool_use.jinja"]
    (hub.folder / TEMPLATES).mkdir()
    for name in names:
        (hub.folder / TEMPLATES / name).write_text(name)
    for failing in TEMPLATES, "rag.jinja":
        hub.faults = {failing: 503}
        assert f"{failing} of org/tiny" in fetch(llama, 2)[1]
    hub.faults.clear()
    assert sorted(file.read_text() for file in (fetch(llama, 0)[0] / TEMPLATES).iterdir()) == names
    hub.requests.clear()
    fetch(llama, 0)
    assert hub.requests == []
