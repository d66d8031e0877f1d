import pytest
import torch
from torch import distributions as d

import batchmove as bm

# Every axis has the size 4, so that only a parameter's meaning says which axis has the samples.
SHARED = torch.eye(4) + 0.5
KINDS = {
    "Normal": lambda x: d.Normal(x, 1.0),
    "Bernoulli": lambda x: d.Bernoulli(logits=x),
    "Categorical": lambda x: d.Categorical(logits=x),
    "OneHotCategorical": lambda x: d.OneHotCategorical(logits=x),
    "Beta": lambda x: d.Beta(x, x + 1),
    "Dirichlet": d.Dirichlet,
    "Gamma": lambda x: d.Gamma(x, SHARED[0]),
    "StudentT": lambda x: d.StudentT(x + 2),
    "Multinomial": lambda x: d.Multinomial(5, logits=x),
    "a shared covariance": lambda x: d.MultivariateNormal(x, SHARED),
    "a covariance each": lambda x: d.MultivariateNormal(SHARED[0], scale_tril=torch.diag_embed(x)),
    "low rank": lambda x: d.LowRankMultivariateNormal(x, SHARED, SHARED[0]),
    "Independent": lambda x: d.Independent(d.Normal(x, x), 1),
    "LogNormal": lambda x: d.LogNormal(x, 1.0),
    "Gumbel": lambda x: d.Gumbel(x, x),
    "transformed": lambda x: d.TransformedDistribution(
        d.Independent(d.Normal(x, 1.0), 1),
        [d.AffineTransform(SHARED[0], x, event_dim=1, cache_size=1), d.AffineTransform(x, 2.0).inv],
    ),
    "a mixture": lambda x: d.MixtureSameFamily(d.Categorical(logits=x), d.Normal(x, 1.0)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_and_a_join_score_as_the_distribution_of_their_samples(kind):
    make, x = KINDS[kind], torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    whole = make(x)
    whole.log_prob(whole.sample())  # fills its caches
    halves = [make(x[:3]), make(x[3:])]
    results = [*bm.split(whole, [3, 1]), bm.concat(bm.split(whole, 2)), bm.gather(halves, "cpu")]
    assert bm.batch_size(whole) == 4
    for found, wanted in zip(results, [*halves, whole, whole], strict=True):
        draw = wanted.sample()
        assert type(found) is type(wanted) and found.sample().shape == draw.shape
        torch.testing.assert_close(found.log_prob(draw), wanted.log_prob(draw))


def test_shards_with_a_covariance_of_their_own_keep_it():
    shards = [d.MultivariateNormal(torch.zeros(2, 4), SHARED * scale) for scale in (1, 2)]
    wanted = torch.cat([shard.log_prob(torch.ones(4)) for shard in shards])
    torch.testing.assert_close(bm.concat(shards).log_prob(torch.ones(4)), wanted)


def test_a_mixture_may_share_its_weights():
    def mixture(means):
        return d.MixtureSameFamily(d.Categorical(logits=SHARED[0]), d.Normal(means, 1.0))

    torch.testing.assert_close(bm.split(mixture(SHARED), 2)[1].mean, mixture(SHARED[2:]).mean)


def test_one_with_no_batch_shape_is_shared():
    prior = d.MultivariateNormal(torch.zeros(4), SHARED)
    assert bm.split({"x": torch.ones(4), "prior": prior}, 2)[1]["prior"] is prior


def test_shards_with_other_settings_are_refused():
    with pytest.raises(bm.BatchMoveError, match="differ in a setting"):
        bm.concat([d.Multinomial(count, logits=SHARED) for count in (5, 6)])


@pytest.mark.parametrize("size", [2, 3])
def test_a_transform_before_a_reshape_is_cut_by_sample(size):
    def make(shift):
        steps = [torch.distributions.AffineTransform(shift, 2.0), torch.distributions.ReshapeTransform((4,), (2, 2))]
        return torch.distributions.TransformedDistribution(torch.distributions.Normal(shift * 0, 1.0), steps)

    shift, draw = torch.rand(size, 4), torch.ones(2, 2)
    shards = bm.split(make(shift), [1, size - 1])
    assert torch.equal(shards[1].log_prob(draw), make(shift[1:]).log_prob(draw))
    assert torch.equal(bm.concat([make(shift[:1]), make(shift[1:])]).log_prob(draw), make(shift).log_prob(draw))
