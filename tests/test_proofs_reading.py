"""The graph that a proof reads is the function that the model computes, or it is refused."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import alma
from alma.goals import Damage, FalseAlarm, Hide
from alma.proofs.reader import read
from tests.support import Wrapped


def raw(function, inner=None):
    return alma.Autoencoder(Wrapped(inner or nn.Linear(4, 4), function), value_range=None)


def assert_read_as_it_runs(model, inputs):
    network = read(model, inputs[:1]).network
    with torch.no_grad():
        expected = model(inputs).flatten(1).double()
    torch.testing.assert_close(network(inputs.flatten(1).double()), expected, rtol=1e-4, atol=1e-4)


def edits_in_place(linear, x):
    z = linear(x)
    view, same = z[:, :2], z.to(torch.float32).contiguous()
    view.relu_()
    same.detach().mul_(2)
    x -= 1
    z[:, 3] = x[:, 0]
    return z.tanh_() + x


SPELLINGS = [
    F.relu, F.relu6, F.hardtanh, torch.abs, torch.tanh, torch.sigmoid, torch.special.expit,
    lambda z: F.leaky_relu(z, 0.3),
    lambda z: F.prelu(z, torch.tensor([0.1, -0.5, 2.0, 0.0])),
    lambda z: z.clamp(min=0),
    lambda z: z.clip(-0.2, 0.4),
    lambda z: torch.max(z, torch.zeros_like(z)),
    lambda z: torch.maximum(z, 0.1 * z),
    lambda z: torch.where(z > 0, z, 0.2 * z),
    lambda z: torch.where(z <= 0, 0, z),
    lambda z: z * (z > 0).float(),
    lambda z: 1 / (1 + torch.exp(-z)),
    lambda z: F.dropout(z, 0.5, training=False),
    lambda z: z @ torch.eye(4).flip(0) / 3 - z.mean(1, keepdim=True),
    lambda z: torch.einsum("bi,ij->bj", z, torch.ones(4, 4).tril()),
    lambda z: torch.cat(z.chunk(2, 1)[::-1], 1).view(len(z), -1),
]  # fmt: skip


@pytest.mark.slow
def test_every_spelling_is_read_as_it_runs():
    def forward(linear, x):
        z = edits_in_place(linear, x)
        return sum(step(z) * number for number, step in enumerate(SPELLINGS, 1))

    assert_read_as_it_runs(raw(forward), 2 * torch.randn(200, 4))


def writing_through(share):
    def forward(linear, x):
        z = linear(x)
        share(z).relu_()
        return z + x

    return forward


RETURN_THEIR_INPUT = {
    "dropout": lambda z: F.dropout(z, 0.5, training=False),
    "dropout of none": lambda z: F.dropout(z, 0.0, training=True),
    "dropout in place": lambda z: F.dropout(z, 0.5, training=False, inplace=True),
    "channel dropout": lambda z: F.dropout1d(z[..., None], 0.5, training=False),
    "alpha dropout": lambda z: F.alpha_dropout(z, 0.5, training=False),
    "type_as": lambda z: z.type_as(z),
    "atleast_2d": torch.atleast_2d,
    "chunk": lambda z: z.chunk(2, 1)[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RETURN_THEIR_INPUT)
def test_a_write_reaches_every_tensor_that_shares_its_memory(name):
    assert_read_as_it_runs(raw(writing_through(RETURN_THEIR_INPUT[name])), torch.randn(50, 4))


def test_a_write_in_inference_mode_is_followed():
    forward = torch.inference_mode()(writing_through(RETURN_THEIR_INPUT["dropout"]))
    assert_read_as_it_runs(raw(forward), torch.randn(50, 4))


SHARE_UNDECLARED = {
    "unsafe_chunk": lambda z: z.unsafe_chunk(2, 1)[0],
    "unsafe_split": lambda z: z.unsafe_split(2, 1)[0],
    "broadcast_tensors": lambda z: torch.broadcast_tensors(z, z[:1])[0],
    "einsum": lambda z: torch.einsum("ij->ji", z),
}


@pytest.mark.parametrize("name", SHARE_UNDECLARED)
def test_a_write_that_a_graph_would_lose_is_refused(name):
    with pytest.raises(alma.AlmaError, match=f"writes in place to memory that {name} shares"):
        read(raw(writing_through(SHARE_UNDECLARED[name])), torch.randn(1, 4))


@pytest.mark.slow
def test_a_residual_block_with_dropout_and_a_write_in_place_gets_a_true_bound():
    # The write changes nothing where z is positive, as it is at every point near the input.
    def forward(layer, x):
        z = layer(x)
        kept = z.clone()
        F.relu(F.dropout(z, 0.1, training=False), inplace=True)
        return x + z - kept

    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([1e3, 1])
    rows = torch.zeros(1, 2)
    proof = alma.prove(raw(forward, layer), rows, 1002.0, goal=FalseAlarm(3.0), tighten=True)
    # At x₀ = −1002, z₀ = −2, and the output is off by 2 in one of two values.
    assert proof.proved.all() and proof.bound.item() == pytest.approx(2, rel=0.01)


@pytest.mark.slow
def test_convolutions_batch_norm_and_the_wrappers_units_are_read():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
        nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.Dropout(), nn.ConvTranspose2d(4, 2, 2, 2),
    )  # fmt: skip
    module(torch.randn(8, 2, 4, 4) * 3 + 1)  # leaves running statistics, and training mode
    model = alma.Autoencoder(module, value_range=(-1, 1), mean=[0.1, 0.3], std=[0.5, 2.0])
    assert_read_as_it_runs(model, torch.rand(20, 2, 4, 4))
    assert module.training


def test_hooks_are_part_of_the_function():
    module = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    module[0].register_forward_hook(lambda _, args, output: output.relu() * 3)
    module.register_forward_pre_hook(lambda _, args: args[0].flip(1))
    prune.l1_unstructured(module[1], "weight", 0.5)
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(module[0])
    assert_read_as_it_runs(alma.Autoencoder(module, value_range=None), torch.randn(50, 4))
    assert type(module[1].weight) is torch.Tensor


@torch.library.custom_op("alma_tests::relu", mutates_args=())
def not_relu(z: torch.Tensor) -> torch.Tensor:
    return z.relu() + (z > 50)


not_relu.register_fake(torch.empty_like)


def caught_branch(linear, x):
    try:
        return linear(x) if x.max() < 1e6 else x
    except Exception:
        return linear(x)


def edits_data(linear, x):
    z = linear(x)
    z.data.clamp_(max=1e6)
    return z


def counts(linear, x):
    linear.calls = getattr(linear, "calls", 0) + 1
    return linear(x) if linear.calls < 10**6 else x


def remembers(linear, x):
    last, linear.last = getattr(linear, "last", torch.zeros(())), x.max()
    return linear(x) + (last - 1e6).relu()


def drifts(linear, x):
    linear.bias.add_(1e-9)
    return linear(x)


def in_bfloat16(linear, x):
    with torch.autocast("cpu"):
        return linear(x).float()


# Most of these stray only on rare inputs, so that comparing outputs would not expose them.
REFUSED = {
    "mish": lambda linear, x: F.mish(linear(x)),
    "div with a factor": lambda linear, x: linear(x) / (x + 1e3),
    "div in a form": lambda linear, x: torch.div(linear(x), 1e-6, rounding_mode="floor"),
    "uses gt": lambda linear, x: torch.where(x > 1e6, x, linear(x)),
    "alma_tests::relu": lambda linear, x: not_relu(linear(x)),
    "branch on the data": lambda linear, x: linear(x) if x.max() < 1e6 else x,
    "calls bool": caught_branch,
    "calls numpy": lambda linear, x: linear(torch.from_numpy(x.detach().numpy())),
    r"\.data": edits_data,
    "changes inner.calls": counts,
    "changes inner.last": remembers,
    "changes inner.bias": drifts,
    "a real pass calls clamp": lambda linear, x: (
        linear(x) if torch.compiler.is_compiling() else linear(x).clamp(max=1e6)
    ),
    "Python's random": lambda linear, x: linear(x) if random.random() > 1e-9 else x,
    "randn_like": lambda linear, x: linear(x + 1e-9 * torch.randn_like(x)),
    "rest of its batch": lambda linear, x: linear(x) + (x.mean(0) - 1e3).relu(),
    "differs from its graph": lambda linear, x: linear(x) * (1 if len(x) < 10 else 1.01),
    "bfloat16": in_bfloat16,
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_graph_cannot_hold_is_refused_by_name(cause):
    with pytest.raises(alma.AlmaError, match=f"Nothing can be proved.*{cause}"):
        alma.prove(raw(REFUSED[cause]), torch.randn(3, 4), 0.1, goal=Hide(0.01))


def test_a_refusal_names_the_users_module():
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    with pytest.raises(alma.AlmaError, match=r"layer_norm in 1 \(LayerNorm\)"):
        alma.prove(module, torch.rand(3, 4), 0.1, goal=Hide(0.01))


def test_a_hook_on_the_wrapper_is_refused():
    model = raw(lambda linear, x: linear(x))
    model.register_forward_hook(lambda _, args, output: output * 2)
    with pytest.raises(alma.AlmaError, match="wrapper has a hook"):
        alma.prove(model, torch.rand(3, 4), 0.1, goal=Hide(0.01))


def test_a_label_for_each_input_is_refused():
    class Conditional(nn.Linear):
        def forward(self, x, label):
            return super().forward(x) + label

    model = alma.Autoencoder(Conditional(4, 4), arguments={"label": torch.rand(3, 1)})
    with pytest.raises(alma.AlmaError, match="'label' differs from input to input"):
        alma.prove(model, torch.rand(3, 4), 0.1, goal=Hide(0.01))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(alma.AlmaError, match="TorchScript"):
        alma.prove(torch.jit.script(nn.Linear(4, 4)), torch.rand(3, 4), 0.1, goal=Hide(0.01))


def test_a_large_model_is_refused():
    with pytest.raises(alma.AlmaError, match="too large"):
        alma.prove(nn.Conv2d(3, 3, 1), torch.rand(1, 3, 64, 64), 0.01, goal=Damage(1))


class OwnGoal(Hide):
    pass


class OwnThreat(alma.threats.Threat):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goal": OwnGoal(0.1)}, "OwnGoal"),
        ({"goal": Damage()}, "no threshold"),
        ({"goal": FalseAlarm(0.1, error=lambda x, y: (x - y).sin().amax(1))}, "uses sin"),
        ({"threat": OwnThreat}, "OwnThreat"),
        ({"max_changed": 1}, "max_changed"),
        ({"through": torch.round}, "through"),
        ({"splits": -1}, "whole number"),
    ],
)
def test_other_questions_are_refused(options, cause):
    with pytest.raises(alma.AlmaError, match=cause):
        alma.prove(nn.Linear(4, 4), torch.rand(3, 4), 0.1, **{"goal": Hide(0.01)} | options)
