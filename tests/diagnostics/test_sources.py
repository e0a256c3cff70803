import torch
from torch.distributions import MultivariateNormal, kl_divergence

from gpcalib.diagnostics.linear import Linear
from gpcalib.diagnostics.sources import _unmasking


def test_the_weights_for_an_exact_emulator_are_differences_of_cross_entropies():
    generator = torch.Generator().manual_seed(0)
    roots = torch.randn(3, 5, 4, 4, generator=generator, dtype=torch.float64)
    noise, emulator, shape = roots @ roots.mT
    slopes = torch.randn(5, 4, 2, generator=generator, dtype=torch.float64)
    prior, zero = slopes.new_tensor([[1.0, 0.3], [0.3, 1.0]]), slopes.new_zeros(5, 4)
    shape = shape / shape.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]
    discrepancy = slopes.new_tensor([0.1, 1, 3, 10, 50])[:, None, None] * shape

    def expected_log_density(rest):
        rest = rest + slopes @ prior @ slopes.mT
        real, believed = (MultivariateNormal(zero, rest + d) for d in (3 * shape, discrepancy))
        return -kl_divergence(real, believed) - real.entropy()

    found = _unmasking(Linear(zero, slopes, noise, emulator, discrepancy), prior)
    expected = expected_log_density(noise) - expected_log_density(noise + emulator)
    torch.testing.assert_close(found, expected)
