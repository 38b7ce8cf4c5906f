"""Reweighting, margin, conformal and feature losses against reference formulas and identities."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import ive
from scipy.stats import kstest, vonmises_fisher
from sklearn.svm import SVC
from torch.testing import assert_close

from svckit_train.losses import conformal, contrastive, make_loss

COUNTS = [40, 7, 300, 2, 12]
K = len(COUNTS)
N = torch.tensor(COUNTS, dtype=torch.float64)
PRIOR = N / N.sum()
Y = torch.tensor([2, 0, 2, 3, 1, 2, 0, 2, 1, 2])
ONE_HOT = F.one_hot(Y, K).double()
ROWS = range(len(Y))


@pytest.fixture
def z():
    torch.manual_seed(0)
    return (2 * torch.randn(len(Y), K, dtype=torch.float64)).requires_grad_()


def assert_same(value, expected, inputs):
    assert_close(value, expected, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(v, inputs, retain_graph=True) for v in (value, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-5)


def compute_ce(z, **options):
    return F.cross_entropy(z, Y, **options)


def compute_bce(z):
    return F.binary_cross_entropy_with_logits(z, ONE_HOT, reduction="none")


def compute_effective_weights(beta):
    weights = (1 - beta) / (1 - beta**N)
    return weights / weights.mean()


def compute_focal(z, gamma):
    p = z.softmax(1)[ROWS, Y]
    return -((1 - p) ** gamma) * p.log()


def compute_sigmoid_focal(z, gamma):
    u = z * (2 * ONE_HOT - 1)
    return -((-u).sigmoid() ** gamma * u.sigmoid().log()).sum(1)


def compute_ghm(losses, sizes, bins=30):
    masks = [(sizes >= m / bins) & (sizes < (m + 1) / bins) for m in range(bins)]
    return torch.stack([losses[mask].mean() for mask in masks if mask.any()]).mean()


def compute_seesaw(z):
    seen, p = ONE_HOT.sum(0).clamp(min=1), z.detach().softmax(1)
    factors = torch.ones_like(p)
    for i, y in enumerate(Y.tolist()):
        for j in set(range(K)) - {y}:
            mitigation = min(1, (seen[j] / seen[y]) ** 0.8)
            factors[i, j] = mitigation * max(1, (p[i, j] / max(p[i, y], 0.01)) ** 2)
    return compute_ce(z + factors.log())


def compute_lade(z):
    total = compute_ce(z + PRIOR.log())
    for k in range(K):
        own = z[k == Y, k].mean() if k in Y else 0
        gap = z[:, k].exp().mean().log() - (K * PRIOR[k]).log()
        total = total + 0.1 * PRIOR[k] * (-own + gap + 0.01 * gap**2)
    return total


def compute_gml(z):
    q = (z + N.log()).softmax(1)
    return -torch.stack([q[k == Y, k].mean().log() for k in Y.unique()]).mean()


def compute_hinge(z):
    negatives = [max(z[i, j] for j in range(K) if j != Y[i]) for i in ROWS]
    return sum(F.relu(1 + negatives[i] - z[i, Y[i]]) / N[Y[i]] for i in ROWS) / (1 / N[Y]).sum()


def compute_scpo(z):
    members = (z / 0.2).sigmoid()
    return (members.sum(1).mean() + 500 * (members[ROWS, Y].mean() - 0.9) ** 2).log()


def compute_cd(z):
    s = -z.log_softmax(1)
    pairs = [s[i - 1, Y[i - 1]] - s[i, j] for i in ROWS for j in range(K) if j != Y[i]]
    return torch.stack(pairs).sigmoid().mean()


def compute_conftr(z):
    s = -z.log_softmax(1)
    members = (conformal.compute_soft_quantile(s[ROWS, Y][:5], 0.1) - s[5:]).sigmoid()
    return (F.relu(members.sum(1) - 1) + 1 - members[range(5), Y[5:]]).mean().log1p()


SHIFT = math.log(K - 1)
IS_DROPPED = (PRIOR < 0.05) & (ONE_HOT == 0)
PENALTY = {"fit_weight": 0, "strength": 1}
CASES = [
    ("cross_entropy", {}, compute_ce),
    ("cross_entropy", {"weights": N, "offsets": PRIOR}, lambda z: compute_ce(z + PRIOR, weight=N)),
    ("cross_entropy", {"margin": PRIOR}, lambda z: compute_ce(z - PRIOR * ONE_HOT)),
    ("label_smoothing", {}, lambda z: compute_ce(z, label_smoothing=0.1)),
    ("inverse_frequency", {}, lambda z: compute_ce(z, weight=1 / N)),
    ("inverse_sqrt_frequency", {}, lambda z: compute_ce(z, weight=N**-0.5)),
    (
        "effective_number",
        {"beta": 0.9},
        lambda z: compute_ce(z, weight=compute_effective_weights(0.9)),
    ),
    ("effective_number", {"beta": 0}, compute_ce),
    ("effective_number", {"beta": 1 - 1e-12}, lambda z: compute_ce(z, weight=1 / N)),
    ("focal", {}, lambda z: compute_focal(z, 2).mean()),
    ("focal", {"gamma": 0}, compute_ce),
    ("focal", {"form": "sigmoid"}, lambda z: compute_sigmoid_focal(z - SHIFT, 2).mean()),
    ("focal", {"form": "sigmoid", "gamma": 0, "bias": 0}, lambda z: compute_bce(z).sum(1).mean()),
    (
        "class_balanced_focal",
        {"gamma": 0.5, "reduction": "mean"},
        lambda z: (compute_effective_weights(0.9999)[Y] * compute_focal(z, 0.5)).mean(),
    ),
    ("ghm", {"bias": 0}, lambda z: compute_ghm(compute_bce(z), (z.sigmoid() - ONE_HOT).abs())),
    ("ghm", {"bias": 0, "bins": 1}, lambda z: compute_bce(z).mean()),
    (
        "ghm",
        {"form": "softmax"},
        lambda z: compute_ghm(compute_focal(z, 0), 1 - z.softmax(1)[ROWS, Y]),
    ),
    ("seesaw", {}, compute_seesaw),
    ("seesaw", {"p": 0, "q": 0}, compute_ce),
    ("cost_sensitive_hinge", {}, compute_hinge),
    ("ldam", {}, lambda z: compute_ce(30 * (z / 30 - 0.5 * (2 / N) ** 0.25 * ONE_HOT))),
    ("ldam", {"margin": 0}, compute_ce),
    ("am_softmax", {"scale": 64}, lambda z: compute_ce(z - 64 * 0.35 * ONE_HOT)),
    (
        "softmax_equalization",
        {"gamma": 1},
        lambda z: compute_ce(z.masked_fill(IS_DROPPED, -math.inf)),
    ),
    ("softmax_equalization", {"gamma": 0}, compute_ce),
    ("softmax_equalization", {"threshold": 0}, compute_ce),
    ("equalization", {"gamma": 1}, lambda z: (compute_bce(z - SHIFT) * ~IS_DROPPED).sum(1).mean()),
    ("equalization", {"threshold": 0, "bias": 0}, lambda z: compute_bce(z).sum(1).mean()),
    ("balanced_softmax", {}, lambda z: compute_ce(z + (7 * N).log())),
    ("logit_adjusted", {"tau": 1.5}, lambda z: compute_ce(z + 1.5 * PRIOR.log())),
    ("logit_adjusted", {"tau": 0}, compute_ce),
    ("online_prior", {}, lambda z: compute_ce(z + (ONE_HOT.sum(0) + 0.5).log())),
    ("lade", {}, compute_lade),
    ("lade", {"strength": 0}, lambda z: compute_ce(z + N.log())),
    ("cdt", {"gamma": 0.3}, lambda z: compute_ce(z / (300 / N) ** 0.3)),
    ("cdt", {"gamma": 0}, compute_ce),
    ("vs", {}, lambda z: compute_ce(z / (300 / N) ** 0.3 + PRIOR.log())),
    ("vs", {"gamma": 0}, lambda z: compute_ce(z + PRIOR.log())),
    ("vs", {"tau": 0}, lambda z: compute_ce(z / (300 / N) ** 0.3)),
    ("gml", {}, compute_gml),
    ("conftr", PENALTY, compute_conftr),
    ("scpo", PENALTY, compute_scpo),
    ("cd", PENALTY, compute_cd),
]


@pytest.mark.parametrize(("name", "options", "reference"), CASES, ids=[case[0] for case in CASES])
def test_value_and_gradient_match_the_reference(name, options, reference, z):
    assert_same(make_loss(name, COUNTS, **options)(z, Y), reference(z), z)


@pytest.mark.parametrize("name", ["inverse_frequency", "effective_number", "balanced_softmax"])
def test_equal_counts_give_cross_entropy(name, z):
    assert_same(make_loss(name, [9] * K)(z, Y), compute_ce(z), z)


def test_ldam_with_equal_counts_is_am_softmax(z):
    expected = make_loss("am_softmax", COUNTS)(z, Y)
    assert_same(make_loss("ldam", [9] * K, margin=0.35)(z, Y), expected, z)


def test_empty_class_does_not_shrink_the_margins_of_the_others():
    assert make_loss("ldam", [16, 0, 1]).margins.tolist() == [0.25, 0.5, 0.5]


def test_deferred_weights_apply_from_their_progress(z):
    loss = make_loss("cross_entropy", COUNTS, weights="inverse_frequency", weights_from=0.8)
    loss.progress = 0.79
    assert_same(loss(z, Y), compute_ce(z), z)
    loss.progress = 0.8
    assert_same(loss(z, Y), compute_ce(z, weight=1 / N), z)


def test_per_row_values_include_the_class_weights(z):
    rows = make_loss("class_balanced_focal", COUNTS).per_row(z, Y)
    assert_close(
        rows, compute_effective_weights(0.9999)[Y] * compute_focal(z, 2), atol=1e-5, rtol=1e-5
    )


def test_seesaw_is_cross_entropy_for_the_rarest_class(z):
    rows = make_loss("seesaw", COUNTS, q=0).per_row(z, Y)
    assert_close(rows[3], compute_ce(z, reduction="none")[3])


def test_equalization_drops_rare_negatives_at_the_given_rate():
    torch.manual_seed(0)
    z = torch.zeros(2000, K, requires_grad=True)
    make_loss("softmax_equalization", COUNTS)(z, torch.full((2000,), 1)).backward()
    assert (z.grad == 0).float().mean(0).tolist() == pytest.approx([0, 0, 0, 0.9, 0.9], abs=0.03)


def test_ghm_momentum_averages_the_bin_counts(z):
    loss = make_loss("ghm", COUNTS, bins=1, momentum=0.75, bias=0)
    loss(z, Y)
    assert_close(loss(z[:2], Y[:2]), compute_bce(z)[:2].sum() / (0.75 * 50 + 0.25 * 10))


def test_online_prior_decays_its_counts(z):
    loss = make_loss("online_prior", COUNTS, count_decay=0.5)
    loss(z, Y)
    seen = 0.5 * ONE_HOT.sum(0) + ONE_HOT[:3].sum(0) + 0.5
    assert_same(loss(z[:3], Y[:3]), F.cross_entropy(z[:3] + seen.log(), Y[:3]), z)


def test_gml_is_bounded_by_balanced_softmax(z):
    loss, balanced = make_loss("gml", COUNTS), make_loss("balanced_softmax", COUNTS)
    assert_same(loss(z[:K], torch.arange(K)), balanced(z[:K], torch.arange(K)), z)
    assert loss(z, Y) <= torch.stack([balanced(z[k == Y], Y[k == Y]) for k in Y.unique()]).mean()


def test_hinge_finds_the_class_weighted_support_vector_machine():
    torch.manual_seed(0)
    y = (torch.arange(50) < 10).long()
    x = torch.randn(50, dtype=torch.float64) + y
    loss = make_loss("cost_sensitive_hinge", [40, 10], weights=[1, 4])

    def objective(line):
        logits = F.pad((line[0] * x + line[1])[:, None], (1, 0))
        return line[0] ** 2 / 2 + loss.per_row(logits, y).sum().item()

    svm = SVC(kernel="linear", class_weight={0: 1, 1: 4}, tol=1e-6).fit(x[:, None], y)
    result = minimize(objective, [1.0, 0.0], method="Nelder-Mead")
    assert result.x == pytest.approx([svm.coef_.item(), svm.intercept_.item()], abs=0.01)


def test_soft_sets_converge_to_hard_sets(z):
    assert_close(conformal.compute_soft_membership(z, 0.3, 1e-6).sum(1), (z <= 0.3).sum(1).double())
    assert conformal.compute_soft_quantile(torch.linspace(0, 1, 999), 0.1) == pytest.approx(
        0.9, abs=0.002
    )


def test_scpo_at_exact_coverage_is_the_log_size():
    z = 100 * (2 * ONE_HOT - 1)
    z[0] *= -1
    assert make_loss("scpo", COUNTS, **PENALTY)(z, Y).item() == pytest.approx(math.log(1.3))


@pytest.mark.slow
def test_scpo_matches_torchcp(z):
    torchcp_losses = pytest.importorskip("torchcp.classification.loss")
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import LAC

    # Their sets are the scores 1 - z below 1, which are the positive logits.
    reference = torchcp_losses.SCPOLoss(SplitPredictor(LAC("identity")), alpha=0.1)
    assert_same(make_loss("scpo", COUNTS, **PENALTY)(z, Y), reference(z, Y), z)


def test_cd_is_lower_for_correct_predictions():
    loss = make_loss("cd", COUNTS, **PENALTY)
    assert loss(5 * ONE_HOT, Y) < 0.1 < loss(5 * ONE_HOT.roll(1, 1), Y)


def test_cact_raises_only_the_multipliers_of_classes_with_large_sets():
    y = torch.tensor([0, 1] * 10)
    logits = 20.0 * F.one_hot(y, K) * (y == 0)[:, None]
    loss = make_loss("cact", COUNTS, softness=0.5)
    values = [loss(logits, y) for _ in range(3)]
    assert (loss.multipliers > 0).tolist() == [False, True, False, False, False]
    assert values[0] < values[1] < values[2]


def test_uncertainty_penalty_is_the_kolmogorov_smirnov_distance(z):
    loss = make_loss("uncertainty_aware", COUNTS, every=2, softness=1e-9, **PENALTY)
    p, y = z.detach().softmax(1)[1::2], Y[1::2]
    torch.manual_seed(1)
    true = p[range(5), y]
    aps = (p * (p > true[:, None])).sum(1) + torch.rand_like(true) * true
    torch.manual_seed(1)
    assert loss(z, Y).item() == pytest.approx(kstest(aps, "uniform").statistic, abs=1e-6)


def test_uncertainty_penalty_vanishes_for_true_probabilities():
    torch.manual_seed(0)
    z = 2 * torch.randn(20000, K)
    y = torch.multinomial(z.softmax(1), 1)[:, 0]
    loss = make_loss("uncertainty_aware", COUNTS, **PENALTY)
    assert loss(z, y) < 0.03 < 0.1 < loss(4 * z, y)


def test_held_out_rows_get_no_cross_entropy(z):
    make_loss("uncertainty_aware", COUNTS, strength=0)(z, Y).backward()
    assert (~z.grad.any(1)).nonzero().flatten().tolist() == [4, 9]


@pytest.mark.parametrize("strength", [0, 0.5])
def test_elm_matches_its_formula(z, strength):
    f, penalties = z.sin(), []
    for i in ROWS:
        positives = [j for j in ROWS if j != i and Y[j] == Y[i]]
        excess = (f[positives] - f[i]).square().sum(1) - PRIOR[Y[i]]
        penalties.append(excess.exp().sum().log1p())
    expected = compute_ce(z + PRIOR.log()) + strength * sum(penalties) / len(Y)
    assert_same(make_loss("elm", COUNTS, strength=strength)(z, Y, features=f), expected, z)


def test_curriculum_starts_as_cross_entropy_on_a_batch_at_its_target(z):
    y = torch.arange(10) % K
    loss = make_loss("dynamic_curriculum", [9] * K, strength=0)
    assert_same(loss(z, y, features=z), F.cross_entropy(z, y), z)


def test_curriculum_does_not_undersample_the_tail_when_classes_outnumber_rows():
    torch.manual_seed(0)
    z, y = torch.zeros(20, 1000, requires_grad=True), torch.arange(20)
    make_loss("dynamic_curriculum", [1] * 10 + [20] * 990, strength=0)(z, y, features=z).backward()
    assert z.grad[:10].any(1).sum() >= 9


def test_curriculum_ends_with_equal_weight_on_each_class():
    y = torch.tensor([0] * 8 + [1] * 3 + [2])
    z = torch.zeros(12, K, requires_grad=True)
    loss = make_loss("dynamic_curriculum", [9] * K, strength=0)
    loss.progress = 1.0
    loss(z, y, features=z).backward()
    weights = -z.grad[range(12), y] * 12 / (1 - 1 / K)
    assert weights.tolist() == pytest.approx([1] * 4 + [0] * 4 + [4 / 3] * 3 + [4])


def test_curriculum_triplets_are_mined_by_probability(z):
    logits, f, hinges = z + 4 * ONE_HOT, z.sin(), []
    p = logits.softmax(1)
    for k in (0, 1, 3):
        own, rest = (
            sorted(rows.nonzero()[:, 0], key=p[:, k].__getitem__) for rows in (k == Y, k != Y)
        )
        for a in [i for i in own if p[i].argmax() == k][-2:]:
            for positive in [i for i in own if i != a][:2]:
                near = (f[a] - f[positive]).norm()
                hinges += [F.relu(0.2 + near - (f[a] - f[j]).norm()) for j in rest[-2:]]
    loss = make_loss("dynamic_curriculum", COUNTS, n_mined=2, **PENALTY)
    assert_same(loss(logits, Y, features=f), 1.01 * sum(hinges) / len(hinges), z)


def test_supcon_matches_its_formula_and_skips_anchors_without_positives(z):
    u, values = F.normalize(z), []
    for i in ROWS:
        e = (u @ u[i] / 0.5).exp()
        if positives := [j for j in ROWS if j != i and Y[j] == Y[i]]:
            values.append(-(e[positives] / (e.sum() - e[i])).log().mean())
    assert_same(contrastive.compute_supcon_loss(u, Y, 0.5), sum(values) / len(values), z)


def test_supcon_with_a_label_per_image_is_simclr(z):
    u = F.normalize(z)
    simclr = F.cross_entropy(u @ u.T / 0.5 - 1e9 * torch.eye(10), torch.arange(10).roll(5))
    assert_same(contrastive.compute_supcon_loss(u, torch.arange(5).repeat(2), 0.5), simclr, z)


def test_balanced_contrastive_matches_its_formula(z):
    u, prototypes, values = F.normalize(z), F.normalize(z[:K].cos()), []
    for i in ROWS:
        others = [[j for j in ROWS if j != i and Y[j] == k] for k in range(K)]
        e = [(torch.cat([u[others[k]], prototypes[[k]]]) @ u[i] / 0.5).exp() for k in range(K)]
        values.append(-(e[Y[i]] / sum(each.mean() for each in e)).log().mean())
    assert_same(contrastive.compute_bcl_loss(u, Y, prototypes, 0.5), sum(values) / len(Y), z)


@pytest.mark.parametrize(("name", "candidate_count"), [("supcon", 19), ("balanced_contrastive", K)])
def test_identical_embeddings_give_the_log_candidate_count(name, candidate_count, z):
    loss = make_loss(name, COUNTS, n_features=3, batch_norm=False, **PENALTY)
    loss.prototype_head = loss.projection
    value = loss(z, Y, views=torch.ones(2, 10, 3), classifier_weight=torch.ones(K, 3))
    assert value.item() == pytest.approx(math.log(candidate_count), abs=1e-4)


@pytest.mark.parametrize("length", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("dimension", [8, 128])
def test_vmf_logits_match_the_bessel_ratio(length, dimension):
    torch.manual_seed(0)
    embeddings, direction = F.normalize(torch.randn(7, dimension)).split([6, 1])
    concentration, order = length * (dimension - length**2) / (1 - length**2), dimension / 2 - 1

    def compute_log_partition(kappa):
        return torch.tensor(ive(order, kappa.numpy())).log() + kappa - order * kappa.log()

    natural = max(concentration, 1e-2) * direction.double()
    expected = compute_log_partition((natural + embeddings / 0.1).norm(dim=1))
    expected -= compute_log_partition(natural.norm(dim=1))
    actual = contrastive.compute_vmf_logits(embeddings, length * direction, 0.1)[:, 0]
    assert_close(actual, expected.float(), atol=1 / (6 * order) + 0.01 * (length == 0), rtol=0)


def test_vmf_logits_are_the_limit_of_sampled_contrastive_pairs():
    samples = torch.tensor(vonmises_fisher([1] + [0] * 15, 40, seed=0).rvs(20000))
    embeddings = F.normalize(samples[:3] + 0.3)
    expected = (embeddings @ samples.T / 0.5).exp().mean(1).log()
    actual = contrastive.compute_vmf_logits(embeddings, samples.mean(0, keepdim=True), 0.5)
    assert_close(actual[:, 0], expected, atol=0.02, rtol=0)


def test_proco_classifies_embeddings_by_their_running_class_means(z):
    loss = make_loss("proco", COUNTS, n_features=K, batch_norm=False).double()
    views = torch.stack([z, z.sin(), z.cos()])
    value = loss(z, Y, views=views)
    embeddings, one_hot = (
        F.normalize(loss.projection(views[1:].flatten(0, 1))),
        ONE_HOT.repeat(2, 1),
    )
    means = one_hot.T @ embeddings.detach() / one_hot.sum(0).clamp(min=1)[:, None]
    logits = contrastive.compute_vmf_logits(embeddings, means, 0.1) + N.log()
    expected = compute_ce(z + N.log()) + F.cross_entropy(logits, Y.repeat(2))
    assert_close(value, expected, atol=1e-3, rtol=0)
    for _ in range(20):
        loss(z, Y, views=torch.ones_like(views))
    assert loss.means[3].norm() > 0.999
