"""Attacks: their strength, their budget, and the honesty of their scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import alma
from alma.api.jobs import job_for
from alma.paper.objectives.distances import DISTANCES
from alma.paper.objectives.layer_objectives import OBJECTIVES
from alma.paper.zoo.families import build
from alma.problem.threats.threat import Threat
from alma.search.steppers import OPTIMIZERS
from benchmarks.bottlenecks import FAMILIES, Bottlenecked
from tests.support import Wrapped, damage_of

EPS = 8 / 255


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("universal", [False, True])
def test_a_linear_model_is_attacked_along_its_top_singular_vector(optimizer, universal):
    encoder, decoder = nn.Linear(64, 16), nn.Linear(16, 64)
    best = 0.1 * torch.linalg.matrix_norm((decoder.weight @ encoder.weight).double(), 2)
    model = alma.Autoencoder(encoder, decoder, value_range=None)
    options = {"norm": "l2", "objective": "output", "optimizer": optimizer, "universal": universal}
    damage = alma.attack(model, 5 * torch.randn(4, 64), 0.1, **options).damage
    assert (damage >= 0.99 * best).all() and (damage <= 1.0001 * best).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 7, 12])
def test_lbfgs_stays_at_the_optimum_where_gradients_differ_only_by_rounding(seed):
    torch.manual_seed(seed)
    test_a_linear_model_is_attacked_along_its_top_singular_vector("lbfgs", universal=True)


def test_a_rank_one_model_is_attacked_at_the_best_corner():
    encoder, decoder = nn.Linear(30, 1), nn.Linear(1, 30)
    best = 0.05 * encoder.weight.abs().sum() * decoder.weight.norm()
    damage = alma.attack(
        nn.Sequential(encoder, decoder), torch.full((2, 30), 0.5), 0.05, steps=20
    ).damage
    torch.testing.assert_close(damage, best.expand(2))


def test_a_mirror_image_swaps_the_ends_of_each_pixels_range():
    region = Threat(0.1).around(torch.tensor([[0.0, 0.05, 0.5, 1.0]]), [0])
    lowest, highest = torch.tensor([[0, -0.05, -0.1, -0.1]]), torch.tensor([[0.1, 0.1, 0.1, 0]])
    torch.testing.assert_close(region.mirror(lowest), highest)
    torch.testing.assert_close(region.mirror(highest), lowest)


@pytest.mark.slow
def test_thirty_steps_match_a_hundred_of_plain_pgd(vae, crops):
    images = crops[::4]
    clean, delta = vae(images).detach(), EPS * torch.empty_like(images).uniform_(-1, 1)
    for _ in range(100):
        attacked = (images + delta).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad((vae(attacked) - clean).square().sum(), attacked)
        delta = (attacked.detach() - images + EPS / 4 * gradient.sign()).clamp(-EPS, EPS)
    plain = damage_of(vae, images, (images + delta).clamp(0, 1)).mean()
    assert alma.attack(vae, images, EPS, steps=30).mean_damage >= plain


@pytest.mark.slow
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_configuration_beats_noise(vae, images, objective, distance):
    result = alma.attack(vae, images, EPS, objective=objective, distance=distance, steps=15)
    noisy = (images + EPS * torch.randn_like(images).sign()).clamp(0, 1)
    assert result.mean_damage > 2 * damage_of(vae, images, noisy).mean()
    torch.testing.assert_close(result.damage, damage_of(vae, images, result.adversarial))


@pytest.mark.parametrize("objective", ["auto", "latent", "alma"])
def test_an_encoder_only_search_never_differentiates_the_decoder(vae, images, objective):
    with_gradient = []
    vae.decoder.register_forward_hook(lambda _, __, out: with_gradient.append(out.requires_grad))
    result = alma.attack(vae, images, EPS, objective=objective, encoder_only=True, steps=40)
    assert with_gradient and not any(with_gradient)
    assert result.mean_damage > 3 * result.noise_damage.mean()


@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_an_encoder_only_search_is_not_misled_by_one_distance(effort):
    # Squared distances lead along the stretched axis, which the decoder drops. The angle of the
    # code leads along the other, where the most damage possible is eps.
    encoder, decoder = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    encoder.weight.data = torch.diag(torch.tensor([9.0, 1]))
    decoder.weight.data = torch.diag(torch.tensor([0.0, 1]))
    model = alma.Autoencoder(encoder, decoder, value_range=None)
    inputs = torch.tensor([[1.0, 0], [-2, 0]])
    result = alma.attack(model, inputs, 0.1, norm="l2", encoder_only=True, effort=effort)
    assert result.damage.min() > 0.095


@pytest.mark.parametrize(("family", "sorts"), [("beta-vae", False), ("nvae", True)])
def test_an_encoder_only_search_races_wasserstein_only_on_a_hierarchy(family, sorts):
    model = build(family, "small", (3, 8, 8)).eval()
    job = job_for(model, torch.rand(2, 3, 8, 8), EPS, {"encoder_only": True, "steps": 10})
    with job.traced() as tracer:
        raced = {method.loss.name for method in job.attack(tracer).search.methods}
    assert raced >= {"alma", "alma (cosine)", "latent", "latent (cosine)"}
    assert ("alma (wasserstein)" in raced) == sorts


@pytest.mark.parametrize(
    ("universal", "effort", "races"),
    [(True, "standard", True), (True, "quick", False), (False, "standard", False)],
)
def test_through_the_whole_model_only_a_long_universal_search_races_alma(
    vae, images, universal, effort, races
):
    job = job_for(vae, images, EPS, {"universal": universal, "effort": effort})
    with job.traced() as tracer:
        raced = [method.loss.name for method in job.attack(tracer).search.methods]
    assert raced == ["output", "alma (cosine)"][: 1 + races]


@pytest.mark.slow
@pytest.mark.parametrize("count", [16, 80])
def test_a_universal_perturbation_beats_noise_on_images_it_never_saw(vae, crops, count):
    fitted = torch.cat([crops[:48], crops[:48].flip(3)])[:count]
    result = alma.attack(vae, fitted, EPS, universal=True, steps=40)
    assert result.perturbation.shape == (1, 3, 32, 32)
    assert result.perturbation.double().abs().max() <= EPS
    assert result.held_out.sum() == count // 2
    assert result.mean_damage == result.damage[result.held_out].mean()
    unseen = crops[48:]
    damage = damage_of(vae, unseen, (unseen + result.perturbation).clamp(0, 1))
    assert damage.mean() > 3 * result.noise_damage.mean()


def test_held_out_images_play_no_part_in_a_universal_fit(vae, crops):
    first = alma.attack(vae, crops[:8], EPS, universal=True, steps=5, batch_size=3)
    changed = torch.where(first.held_out[:, None, None, None], crops[20:28], crops[:8])
    second = alma.attack(vae, changed, EPS, universal=True, steps=5, batch_size=3)
    assert torch.equal(first.perturbation, second.perturbation)


@pytest.mark.slow
@given(
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.sampled_from([0, 1e-9, 1 / 255, 0.3, 1]),
    steps=st.sampled_from([1, 3, 40]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    objective=st.sampled_from(["auto", *OBJECTIVES]),
    distance=st.sampled_from(list(DISTANCES)),
    universal=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_no_result_leaves_its_budget_or_the_range(norm, eps, seed, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(2, 3, 3, 1, 1), nn.ReLU(), nn.Conv1d(3, 2, 3, 1, 1))
    signals = torch.cat([torch.zeros(1, 2, 9), (2 * torch.rand(3, 2, 9) - 0.5).clamp(0, 1)])
    result = alma.attack(model, signals, eps, norm=norm, seed=seed, **options)
    change = (result.adversarial.double() - signals.double()).flatten(1)
    assert (change.norm(2 if norm == "l2" else torch.inf, dim=1) <= eps).all()
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert result.damage.isfinite().all() and (eps > 0 or not result.damage.any())


def test_large_raw_values_do_not_round_out_of_the_budget():
    model, rows = (
        alma.Autoencoder(nn.Linear(8, 3), nn.Linear(3, 8), value_range=None),
        1e5 * torch.randn(9, 8),
    )
    adversarial = alma.attack(model, rows, 0.02, steps=3).adversarial
    assert 0 < (adversarial.double() - rows.double()).abs().max() <= 0.02


@pytest.mark.slow
@pytest.mark.parametrize("sample", [False, True])
def test_the_batch_size_does_not_change_the_damage(vae, images, sample):
    vae.sample = sample

    def gaps(model, batch):
        one, four = (alma.attack(model, batch, EPS, steps=60, batch_size=n).damage for n in (1, 4))
        return (one / four - 1).abs()

    # In float32, rounding now and then flips a ReLU and sends one image to a nearby optimum.
    assert gaps(vae, images).median() < 1e-5
    assert gaps(vae.double(), images.double()).max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 10, 50, 200])
def test_steps_is_the_whole_budget(vae, images, steps):
    rows = []
    vae.fc3.register_full_backward_hook(lambda _, __, gradient: rows.append(len(gradient[0])))
    alma.attack(vae, images.repeat(4, 1, 1, 1), EPS, steps=steps)
    examining = 12  # rows, spent once however many images there are
    assert 16 * steps / 2 <= sum(rows) <= 16 * steps + examining


@pytest.mark.slow
def test_memory_that_runs_out_halves_the_batch(vae, crops):
    def small_device(inner, x):
        if len(x) > 4:
            raise torch.OutOfMemoryError("out of memory")
        return inner(x)

    for universal in (False, True):
        options = {"eps": EPS, "steps": 5, "universal": universal}
        found = alma.attack(Wrapped(vae, small_device), crops[:11], batch_size=16, **options)
        expected = alma.attack(vae, crops[:11], batch_size=4, **options)
        torch.testing.assert_close(found.damage, expected.damage, rtol=1e-3, atol=0)


OWN_GENERATOR = torch.Generator()
SAMPLERS = {
    "randn_like": lambda z: z + 0.5 * torch.randn_like(z),
    "randn": lambda z: z + 0.5 * torch.randn(z.shape),
    "distribution": lambda z: torch.distributions.Normal(z, 0.5).rsample(),
    "own generator": lambda z: z + 0.5 * torch.randn(z.shape, generator=OWN_GENERATOR),
    "numpy": lambda z: z + 0.5 * torch.from_numpy(np.random.randn(*z.shape)).float(),
    "dropout": lambda z: nn.functional.dropout(z, 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampling_models_damage_is_zero_at_zero_and_holds_on_fresh_draws(crops, name):
    model, images = Bottlenecked(SAMPLERS[name]), crops[::8]
    assert not alma.attack(model, images, 0).damage.any()
    result, fresh = alma.attack(model, images, EPS, steps=20), []
    for draw in range(24):
        outputs = []
        for batch in (images, result.adversarial):
            torch.manual_seed(draw), OWN_GENERATOR.manual_seed(draw), np.random.seed(draw)
            outputs.append(model(batch).detach())
        fresh.append((outputs[1] - outputs[0]).flatten(1).norm(dim=1).mean())
    assert result.mean_damage == pytest.approx(torch.stack(fresh).mean().item(), rel=0.04)
    assert result.mean_damage > 5 * result.noise_damage.mean()
    assert [blocker.kind for blocker in result.blockers] == ["random"]


class HostReads(TorchDispatchMode):
    """Counts the operations that would make a GPU wait for the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(name in str(func) for name in ("_local_scalar", "nonzero", "equal"))
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_reads_nothing_back_from_the_device(images, family):
    model = alma.Autoencoder(Bottlenecked(next(iter(FAMILIES[family].spellings.values()))))
    job = job_for(model, images, EPS, {"steps": 6})
    with job.traced() as tracer:
        search = job.attack(tracer).search
        with HostReads() as reads:
            search.carried_on(search.batch(images, range(4)), torch.zeros_like(images), 6)
            assert reads.count == 0
            images.sum().item()
    assert reads.count == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": -1}, "0 or more"),
        ({"eps": "a lot"}, "8/255"),
        ({"objective": "best"}, "auto, latent"),
        ({"steps": 0}, "1 or more"),
        ({"objective": "output", "encoder_only": True}, "encoder-only"),
    ],
)
def test_a_bad_setting_names_its_remedy(vae, images, options, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(vae, images, **options)


@pytest.mark.parametrize(
    ("low", "high", "remedy"), [(-1.7, 2.5, "value_range"), (0, 255, "by 255")]
)
def test_values_out_of_range_are_an_error_and_never_clamped(vae, low, high, remedy):
    with pytest.raises(alma.AlmaError, match=rf"\[{low}, {high}\].*{remedy}"):
        alma.attack(vae, torch.linspace(low, high, 6144).reshape(2, 3, 32, 32), EPS)
