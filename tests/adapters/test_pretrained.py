import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import alma
from alma.loading.adapters import adapt
from tests.adapters.models import diffusers_model, mae_model, pictures


@pytest.fixture(params=["diffusers", "transformers"])
def library(request):
    return request.param


@pytest.fixture
def folder(library, tmp_path):
    model = diffusers_model("AutoencoderKL") if library == "diffusers" else mae_model()
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def weights(folder):
    return next(folder.glob("*.safetensors"))


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Stand in for the Hub. `hub[name]` is the error with which it answers for that name."""
    answers = {}

    def download(name, *args, **options):
        if name not in answers:
            pytest.fail(f"{name} was looked up on the Hub")
        raise answers[name]

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    return answers


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_pickle(weights, library, **extra):
    name = "diffusion_pytorch_model.bin" if library == "diffusers" else "pytorch_model.bin"
    torch.save(load_file(weights) | extra, weights.with_name(name))
    weights.unlink()


def test_loading_is_silent_and_leaves_global_state_alone(folder, library, capfd):
    log = sys.modules[library].logging
    before = torch.get_rng_state(), log.get_verbosity(), log.is_progress_bar_enabled()
    capfd.readouterr()
    alma.load(folder)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (log.get_verbosity(), log.is_progress_bar_enabled()) == before[1:]


def test_half_precision_weights_load_as_float32(folder, weights, library):
    save_file({key: value.half() for key, value in load_file(weights).items()}, weights)
    if library == "transformers":  # it follows the config's dtype unless told otherwise
        edit_config(folder, dtype="float16")
    assert {parameter.dtype for parameter in alma.load(folder).parameters()} == {torch.float32}


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_gives_its_autoencoder(variant, tmp_path):
    vae = diffusers_model("AutoencoderKL")
    vae.save_pretrained(tmp_path / "vae", variant=variant)
    (tmp_path / "model_index.json").write_text('{"_class_name": "StableDiffusionPipeline"}')
    torch.testing.assert_close(alma.load(tmp_path)(pictures()), adapt(vae)(pictures()))


def test_truncated_weights_are_refused(folder, weights):
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(alma.AlmaError, match="truncated"):
        alma.load(folder)


def test_a_folder_without_weights_is_refused(folder, weights):
    weights.unlink()
    with pytest.raises(alma.AlmaError, match="missing"):
        alma.load(folder)


@pytest.mark.parametrize("fault", ["are missing", "have the wrong shape"])
def test_no_weight_is_left_random(folder, weights, fault):
    state = load_file(weights)
    key = min(key for key in state if key.startswith("decoder.") and key.endswith(".bias"))
    del state[key]
    save_file(state | ({} if "missing" in fault else {key: torch.zeros(99)}), weights)
    with pytest.raises(alma.AlmaError, match=f"1 of the model's weights {fault}, such as {key}"):
        alma.load(folder)


def test_weights_that_the_model_ignores_are_noted(folder, weights):
    save_file(load_file(weights) | {"critic.weight": torch.zeros(1)}, weights)
    assert "critic.weight" in alma.load(folder).about.notes[-1]


def test_a_plain_pickle_loads(folder, weights, library):
    expected = alma.load(folder).state_dict()
    as_pickle(weights, library)
    torch.testing.assert_close(alma.load(folder).state_dict(), expected)


def test_a_pickle_that_would_run_code_is_refused(folder, weights, library, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    as_pickle(weights, library, payload=Payload())
    with pytest.raises(alma.AlmaError, match="not safe"):
        alma.load(folder)
    assert not (tmp_path / "ran").exists()


def test_code_that_comes_with_a_checkpoint_is_not_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map=dict.fromkeys(["AutoConfig", "AutoModel"], "custom.Custom"))
    alma.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_choose_the_attention_kernel(key, tmp_path):
    mae_model().save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: "eager"})
    assert alma.load(tmp_path).module.mae.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"_class_name": "UNet2DModel"}', "UNet2DModel, and alma reads AutoencoderKL"),
        ('{"architectures": ["ViTMAEModel"]}', "ViTMAEModel, and .*ViTMAEForPreTraining"),
        ('{"_class_name": "VQModel", "quantization_config": {"bits": 4}}', "quantised"),
        ('{"_class_name": "Autoenc', r"config\.json.* damaged"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(config, message, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(alma.AlmaError, match=message):
        alma.load(tmp_path)


@pytest.mark.parametrize("name", ["vae", "./vae", "~/no/vae", "a/b/c", "old/vae.pt", "runs/vea"])
def test_a_mistyped_path_is_not_looked_up(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(alma.AlmaError, match="does not exist"):
        alma.load(name)


def test_a_name_that_the_hub_does_not_serve_says_why(hub):
    from huggingface_hub.errors import LocalEntryNotFoundError

    hub |= {"owner/offline": LocalEntryNotFoundError("no route"), "owner/gone": OSError("404")}
    with pytest.raises(alma.AlmaError, match="cannot be reached"):
        alma.load("owner/offline")
    with pytest.raises(alma.AlmaError, match=r"404.*Check the name"):
        alma.load("owner/gone")


def test_a_missing_library_names_its_extra(folder, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(alma.AlmaError, match=rf'pip install "\.\[{library}\]"'):
        alma.load(folder)


@pytest.mark.slow
def test_adapting_imports_no_library():
    script = (
        "import sys, torch; from alma.loading.adapters import adapt; adapt(torch.nn.Identity());"
        "sys.exit(bool({'diffusers', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
