"""Models as the Hub and its users keep them. The Hub is a server that the test starts."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from safetensors.torch import save_file

import alma
from alma.loading.adapters import adapt
from tests.adapters.models import diffusers_model, mae_model, pictures


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub / revision / file` as a file of owner/model, and refuses owner/secret."""
    constants = pytest.importorskip("huggingface_hub.constants")
    root, commits = tmp_path / "hub", {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, _, file = self.path.partition("/resolve/")
            revision, _, file = file.partition("/")
            revision = commits.get(revision, unquote(revision))
            path, commit = root / revision / file, hashlib.sha1(revision.encode()).hexdigest()
            commits[commit] = revision
            found = name == "/owner/model" and path.is_file()
            body = path.read_bytes() if found else b""
            self.send_response(403 if "/owner/secret" in name else 200 if found else 404)
            if file and (root / revision).is_dir():
                self.send_header("X-Repo-Commit", commit)
                self.send_header(
                    "X-Error-Code", "" if found or "secret" in name else "EntryNotFound"
                )
            elif "secret" not in name:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield root
        server.shutdown()


def assert_alike(model, vae, **tolerance):
    torch.testing.assert_close(model(pictures()), adapt(vae)(pictures()), **tolerance)


@pytest.mark.parametrize(
    ("name", "place", "variant"),
    [
        ("owner/model", "main", "fp16"),
        ("owner/model@v2", "v2/vae", None),
        ("owner/model/parts/second", "main/parts/second", None),
        ("owner/model/second@v2", "v2/second", None),
        ("owner/model@refs/pr/1/second", "refs/pr/1/second", "fp16"),
    ],
)
def test_a_name_may_have_a_revision_a_subfolder_and_only_half_weights(hub, name, place, variant):
    vae = diffusers_model("AutoencoderKL")
    vae.save_pretrained(hub / place, variant=variant)
    assert_alike(alma.load(name), vae)


def test_a_refusal_is_called_one(hub, cli, photos):
    code, _, errors = cli("audit", "owner/secret", photos)
    assert code == 2
    assert "refused owner/secret (HTTP 403)" in errors and "reached" not in errors


def test_a_revision_that_is_not_there_is_named(hub):
    with pytest.raises(alma.AlmaError, match="Check the name and the revision"):
        alma.load("owner/model@v9")


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_a_folder_may_be_sharded(library, variant, tmp_path):
    model = diffusers_model("AutoencoderKL") if library == "diffusers" else mae_model()
    model.save_pretrained(tmp_path / "part", variant=variant, max_shard_size="10KB")
    assert len(list(tmp_path.glob("part/*.safetensors"))) > 1
    loaded = alma.load(tmp_path, subfolder="part")
    torch.testing.assert_close(loaded.state_dict(), adapt(model).state_dict())


def test_a_pipelines_index_names_its_autoencoder(tmp_path):
    vae = diffusers_model("VQModel")
    vae.save_pretrained(tmp_path / "tokeniser")
    (tmp_path / "model_index.json").write_text('{"tokeniser": ["diffusers", "VQModel"]}')
    assert_alike(alma.load(tmp_path), vae)


def in_the_original_layout(state):
    """Rename weights as in the code of Stable Diffusion, for a model of two levels."""
    names = {
        "conv_norm_out": "norm_out", "conv_shortcut": "nin_shortcut",
        "mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2",
        "mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out",
        "to_q": "q", "to_k": "k", "to_v": "v", "down_blocks": "down", "resnets": "block",
        "up_blocks.0": "up.1", "up_blocks.1": "up.0",
        "downsamplers.0": "downsample", "upsamplers.0": "upsample",
    }  # fmt: skip
    renamed = {}
    for key, value in state.items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        renamed[key] = value[..., None, None] if value.ndim == 2 else value
    return renamed


@pytest.mark.parametrize("layout", ["diffusers", "original", "whole checkpoint"])
def test_a_vae_in_a_single_file_needs_no_config(layout, tmp_path):
    vae = diffusers_model("AutoencoderKL", block_out_channels=[32, 64], norm_num_groups=32)
    state = vae.state_dict() if layout == "diffusers" else in_the_original_layout(vae.state_dict())
    if layout == "whole checkpoint":
        state = {f"first_stage_model.{key}": value for key, value in state.items()}
        torch.save({"state_dict": state | {"model.unet": torch.ones(1)}}, tmp_path / "vae")
    else:
        save_file(
            state | {"model_ema.decay": torch.ones(())} if layout == "original" else state,
            tmp_path / "vae",
        )
    model = alma.load(tmp_path / "vae")
    assert_alike(model, vae)
    assert not model.about.warnings


def test_what_a_single_file_does_not_say_is_warned_of_until_its_config_is_there(tmp_path):
    vae = diffusers_model("AutoencoderKL")
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    assert "config.json beside" in alma.load(tmp_path / "vae.safetensors").about.warnings[0]
    vae.save_config(tmp_path)
    assert_alike(alma.load(tmp_path / "vae.safetensors"), vae)
