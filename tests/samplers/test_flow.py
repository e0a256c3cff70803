import torch
from torch.autograd.functional import jacobian

from gpcalib.numerics.random import Stream
from gpcalib.samplers.flow import Flow
from tests.reference import close


def funnel(points):
    width, rest = points[:, 0], points[:, 1:]
    return -width.square() / 2 - (rest * (-width).exp()[:, None]).square().sum(-1) / 2 - 3 * width


def test_a_fitted_flow_inverts_has_the_right_density_and_finds_a_neck_that_no_draw_showed():
    stream = Stream(0, torch.device("cpu"))
    points = stream.normal(2000, 4)
    points[:, 0] = points[:, 0].abs()
    points[:, 1:] *= points[:, :1].exp()
    flow = Flow(points, torch.tensor([False, True, True, True]), stream, apart=True)
    for _ in range(4):
        points = torch.cat([points, flow.decode(stream.normal(1000, 4))])
        flow.fit(points, funnel(points))
    drawn = flow.decode(scores := stream.normal(4000, 4))
    encoded, log_prob = flow.encode(drawn)
    close(encoded, scores, 1e-9)
    stretch = jacobian(lambda point: flow.encode(point[None])[0][0], drawn[0]).slogdet()[1]
    close(
        log_prob[0], torch.distributions.Normal(0.0, 1.0).log_prob(scores[0]).sum() + stretch, 1e-6
    )
    assert 0.4 < (drawn[:, 0] < 0).double().mean() < 0.6
    log_weight = funnel(drawn) - log_prob
    assert (log_weight - log_weight.median()).abs().quantile(0.8) < 0.5
