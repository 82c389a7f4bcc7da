"""However a model was wrapped, captured or built, it gives the plain model's result."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import alma
from alma.model import traced
from tests.support import Wrapped, damage_of

pytestmark = pytest.mark.filterwarnings("ignore")
EPS = 0.03


def dense():
    """Linear, so that the worst change of a given L2 size does damage eps · σ_max."""
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 3), nn.Linear(3, 16), nn.Unflatten(1, (1, 4, 4))
    )


@pytest.fixture
def inputs():
    return 0.25 + torch.rand(5, 1, 4, 4) / 2


def attack(model, inputs, **options):
    return alma.attack(model, inputs, EPS, norm="l2", steps=24, **options)


class Halves(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder, self.decoder = model[:2], model[2:]


class WithMethods(Halves):
    def encode(self, x):
        return self.encoder(x), torch.ones(1)

    def decode(self, z):
        return self.decoder(z)

    def reconstruct(self, x):
        return self.decoder(self.encoder(x))


def compiled_in_place(model, x):
    model[1].compile()
    return model


def made_under_inference_mode(model, x):
    with torch.inference_mode():
        return copy.deepcopy(model)


def normed(apply):
    return lambda model, x: nn.Sequential(model[0], apply(model[1]), *model[2:])


_WAYS = {
    "compiled": lambda m, x: torch.compile(m),
    "compiled inside": lambda m, x: nn.Sequential(torch.compile(m[:2]), m[2:]),
    "compiled in place": compiled_in_place,
    "data parallel": lambda m, x: nn.DataParallel(m),
    "traced": lambda m, x: torch.jit.trace(m, x[:1]),
    "frozen": lambda m, x: torch.jit.freeze(torch.jit.script(m.eval())),
    "fx": lambda m, x: torch.fx.symbolic_trace(m),
    "exported for one": lambda m, x: torch.export.export(m, (x[:1],)),
    "exported for four": lambda m, x: torch.export.export(m, (x[:4],)).module(),
    "checkpointed": lambda m, x: Wrapped(m, lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "checkpointed, reentrant": lambda m, x: Wrapped(
        m, lambda f, x: checkpoint_sequential(f, 2, x, use_reentrant=True)
    ),
    "without gradients": lambda m, x: Wrapped(m, torch.no_grad()(lambda f, x: f(x))),
    "in inference mode": lambda m, x: Wrapped(m, torch.inference_mode()(lambda f, x: f(x))),
    "made in inference mode": made_under_inference_mode,
    "double": lambda m, x: m.double(),
    "weight norm": normed(nn.utils.weight_norm),
    "parametrised": normed(nn.utils.parametrizations.weight_norm),
    "flat": lambda m, x: m[1:3],
    "no forward": lambda m, x: Halves(m),
    "encode and decode": lambda m, x: WithMethods(m),
    "a method": lambda m, x: WithMethods(m).reconstruct,
    "a dictionary": lambda m, x: nn.ModuleDict({"encoder": m[:2], "decoder": m[2:]}),
    "squeezes": lambda m, x: Wrapped(m, lambda f, x: f[2:](f[:2](x).squeeze())),
    "squeezes its output": lambda m, x: Wrapped(m, lambda f, x: f(x).squeeze()),
    "takes one at a time": lambda m, x: Wrapped(m, lambda f, x: f(x.view(1, 16))),
    "takes eight at a time": lambda m, x: Wrapped(m, lambda f, x: f(x.view(8, 16))),
    "channels last": lambda m, x: Wrapped(m, lambda f, x: f(x.squeeze(3)).view(-1, 4, 4, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", _WAYS)
def test_the_known_optimum_is_found(way, inputs):
    plain = dense()
    optimum = EPS * torch.linalg.matrix_norm(plain[2].weight @ plain[1].weight, 2).item()
    result = attack(_WAYS[way](dense(), inputs), inputs, batch_size=4)  # the last batch is of one
    assert result.damage.tolist() == pytest.approx([optimum] * 5, rel=0.03)
    expected = damage_of(plain, inputs, result.adversarial)
    torch.testing.assert_close(result.damage.float(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("way", "said"), [("flat", "flattened"), ("no forward", "decoder(encoder(x))")]
)
def test_the_report_shows_pictures_and_says_what_was_guessed(way, said, inputs):
    summary = alma.audit(_WAYS[way](dense(), inputs), inputs, steps=2).summary
    assert summary.pictures and summary.input_shape == (1, 4, 4)
    assert any(said in guess for guess in summary.origin.guesses)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["squeezes", "takes one at a time", "exported for four"])
def test_a_whole_audit_runs_on_a_model_that_is_careless_about_batches(way, inputs):
    audit = alma.audit(_WAYS[way](dense(), inputs), inputs[:1], steps=4)
    assert audit.results[0].mean_damage > audit.results[0].mean_noise_damage


def test_a_model_that_runs_on_no_batch_shows_its_own_error(inputs):
    with pytest.raises(alma.AlmaError, match="KeyError: 'gain'") as raised:
        attack(Wrapped(dense(), lambda f, x: {}["gain"]), inputs)
    assert "--" not in str(raised.value)


def test_unbuilt_lazy_layers_are_warned_of_and_left_unbuilt(inputs):
    model = nn.Sequential(nn.LazyConv2d(2, 1), nn.LazyConv2d(1, 1))
    assert "lazy layers" in alma.audit(model, inputs, steps=2).summary.warnings[0]
    assert model[0].has_uninitialized_params()


def in_int8(how, vae, crops):
    plain = nn.Sequential(*vae.encoder, vae.fc1, vae.fc3, *vae.decoder).eval()
    if how == "dynamic":
        return plain, quantization.quantize_dynamic(plain, {nn.Linear})
    from torch.ao.quantization import quantize_fx

    mapping = quantization.QConfigMapping().set_global(quantization.default_qconfig)
    if how == "fx":
        prepared = quantize_fx.prepare_fx(copy.deepcopy(plain), mapping, (crops,))
        prepared(crops)
        return plain, quantize_fx.convert_fx(prepared)
    stubs = nn.Sequential(quantization.QuantStub(), plain, quantization.DeQuantStub())
    stubs.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(stubs)
    prepared(crops)
    return plain, quantization.convert(prepared)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "fx", "dynamic"])
def test_an_int8_model_is_scored_as_it_runs_and_attacked_through_floats(how, vae, crops, images):
    plain, model = in_int8(how, vae, crops)
    images = images[:2]
    result, transferred = (alma.attack(m, images, EPS, effort="quick") for m in (model, plain))
    torch.testing.assert_close(
        result.damage.float(), damage_of(model, images, result.adversarial), rtol=0.02, atol=0
    )
    assert result.mean_damage > 0.97 * damage_of(model, images, transferred.adversarial).mean()
    # The reference is PyTorch's own gradient, for the float model with the rounded weights.
    for name, layer in (model[1] if how == "eager" else model).named_children():
        if callable(getattr(layer, "weight", None)):
            plain.get_submodule(name).weight.data = layer.weight().dequantize()
    direction, inputs = torch.randn_like(images), images.clone().requires_grad_()
    ours, floats = (
        torch.autograd.grad(alma.Autoencoder(m)(inputs), inputs, direction)[0].flatten()
        for m in (model, plain)
    )
    # FX returns to floats midway, and from there the copy goes on from the rounded values.
    assert torch.cosine_similarity(ours, floats, 0) > (0.9 if how == "fx" else 0.99)
    with traced(alma.Autoencoder(model), images) as tracer:
        assert any("gradient is that of a float copy" in guess for guess in tracer.guesses())


def test_a_scripted_int8_model_is_said_to_give_no_gradient(vae, crops, images):
    model = torch.jit.script(in_int8("eager", vae, crops)[1])
    audit = alma.audit(model, images[:1], EPS, steps=2)
    assert any("give no gradient" in guess for guess in audit.summary.origin.guesses)
    assert not audit.summary.trusted


class Recurrent(nn.Module):
    def __init__(self, kind, batch_first=True):
        super().__init__()
        self.encoder = kind(3, 4, 2, batch_first=batch_first, dropout=0.5)
        self.decoder, self.out = kind(4, 4, batch_first=batch_first), nn.Linear(4, 3)

    def forward(self, x):
        axis = int(self.encoder.batch_first)
        code = self.encoder(x.movedim(1, axis))[0].narrow(axis, -1, 1)
        output, state = self.decoder(code.repeat_interleave(x.shape[1], axis))
        return self.out(output).movedim(axis, 1), state


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoder(layer, 1), nn.Linear(4, 3))


_SEQUENCES = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru, time first": lambda: Recurrent(nn.GRU, batch_first=False),
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 2, 2, 2), nn.ConvTranspose1d(2, 3, 2, 2)),
    "transformer": transformer,
    "encoder and decoder": lambda: Wrapped(
        nn.Transformer(3, 1, 1, 1, 8, batch_first=True), lambda f, x: f(x, x)
    ),
}


@pytest.mark.parametrize("objective", ["auto", "alma"])
@pytest.mark.parametrize("kind", _SEQUENCES)
def test_a_sequence_model_gets_its_first_order_optimum(kind, objective):
    model, windows, eps = _SEQUENCES[kind]().double(), torch.randn(2, 6, 3), 0.01

    def plain(x):
        x = x.double()
        y = model.eval()(x.mT).mT if kind == "convolution" else model.eval()(x)
        return y[0] if isinstance(y, tuple) else y

    wrapped = alma.Autoencoder(model, value_range=None)
    steps = 25 if objective == "auto" else 3
    result = alma.attack(wrapped, windows, eps, norm="l2", steps=steps, objective=objective)
    assert not result.blockers
    expected = damage_of(plain, windows, result.adversarial)
    torch.testing.assert_close(result.damage.double(), expected, rtol=0.01, atol=0)
    if objective == "auto":
        slopes = [
            torch.autograd.functional.jacobian(plain, x[None]).reshape(18, 18) for x in windows
        ]
        assert (expected > 0.9 * eps * torch.linalg.matrix_norm(torch.stack(slopes), 2)).all()


@pytest.mark.parametrize("scripted", [False, True])
def test_cudnn_is_off_for_recurrent_layers_alone_and_comes_back(scripted):
    """Its recurrent kernels refuse a backward pass in evaluation mode."""
    seen = []

    def watched(inner):
        def run(f, x):
            seen.append(torch.backends.cudnn.enabled)
            return f(x)[0] if isinstance(f(x), tuple) else f(x)

        with warnings.catch_warnings(action="ignore"):
            inner = torch.jit.trace(inner, torch.rand(2, 6, 3)) if scripted else inner
        return alma.Autoencoder(Wrapped(inner, run), value_range=None)

    alma.attack(watched(nn.GRU(3, 3, batch_first=True)), torch.rand(2, 6, 3), steps=1)
    assert set(seen) == {False} and torch.backends.cudnn.enabled
    seen.clear()
    alma.attack(watched(nn.Linear(3, 3)), torch.rand(2, 6, 3), steps=1)
    assert set(seen) == {True}
