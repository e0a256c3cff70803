"""What is measured where, and its arrangement in blocks that are independent of one another."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpcalib.emulation.base import Moments
from gpcalib.kernels.kronecker import Cells, take
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.linalg import LOG_TWO_PI, correlation_of

__all__ = ["Design", "Layout", "check_side", "lay_out"]

_MAX_SIDE = 3000
_MAX_ENTRIES = 50_000


def check_side(side: int) -> None:
    if side > _MAX_SIDE:
        raise ValueError(
            f"{side} distinct measurements depend on one another, and the limit is {_MAX_SIDE}; "
            "use fewer settings or responses, or Discrepancy(correlation=0) to part the responses"
        )


class Design(NamedTuple):
    """N entries, each the mean of `repeats` measurements of one response at one setting."""

    x: Tensor  # (batch x) n x d, on the unit scale
    response: Tensor
    setting: Tensor
    repeats: Tensor
    known: Tensor  # the standardised variance of the mean, or 0 where the model's noise applies
    spare: Tensor  # how many of its measurements serve to show the noise: usually all but one
    shared: Tensor | None = None  # N x N: the correlations between different entries' noise

    @classmethod
    def crossing(cls, x: Tensor, responses: Sequence[int], count: Tensor | None = None) -> "Design":
        """Every response at every setting, response by response."""
        n = x.shape[-2]
        response = torch.tensor(responses, dtype=torch.long, device=x.device).repeat_interleave(n)
        setting = torch.arange(n, device=x.device).repeat(len(responses))
        count = x.new_ones(len(setting)) if count is None else count.to(x)[setting]
        return cls(x, response, setting, count, torch.zeros_like(count), count - 1)

    def followed_by(self, later: "Design") -> "Design":
        x = torch.cat([self.x.expand(*later.x.shape[:-2], -1, -1), later.x], -2)
        later = later._replace(setting=later.setting + self.x.shape[-2])
        joined = Design(x, *map(torch.cat, zip(self[1:-1], later[1:-1], strict=True)))
        if self.shared is None and later.shared is None:
            return joined
        parts = (d.known.diag() * 0 if d.shared is None else d.shared for d in (self, later))
        return joined._replace(shared=torch.block_diag(*parts))

    def with_covariance(self, covariance: Tensor) -> "Design":
        """Of the standardised entries. Where its diagonal is 0, they stay as they are."""
        own = covariance.diagonal()
        return self._replace(known=own.where(own > 0, self.known), shared=_correlations(covariance))

    def as_estimates(self, covariance: Tensor) -> "Design":
        """Each entry combines many readings, with this covariance if those have a variance of 1."""
        # Their scatter is left out. Its proportional part would trace η free of δ, and `calibrate`
        # does not take a log's scatter as evidence about θ.
        repeats, shared = 1 / covariance.diagonal(), _correlations(covariance)
        return self._replace(repeats=repeats, spare=0 * repeats, shared=shared)

    def links(self, local: Tensor, responses: int) -> Tensor | bool:
        """Which pairs of responses share some noise. `local` numbers each entry's response."""
        if self.shared is None:
            return False
        member = torch.nn.functional.one_hot(local, responses).to(self.shared)
        return (member.mT @ self.shared.abs() @ member).cpu() > 0

    @property
    def responses(self) -> list[int]:
        return self.response.unique().tolist()

    @property
    def noisy(self) -> list[int]:
        """The responses whose noise the model states."""
        return self.response[self.known == 0].unique().tolist()

    @property
    def repeat_dof(self) -> Tensor:
        """The degrees of freedom of each entry's sum of squares about its mean."""
        return self.spare * (self.known == 0)


def _correlations(covariance: Tensor) -> Tensor:
    return correlation_of(covariance).nan_to_num().fill_diagonal_(0)


class Layout(NamedTuple):
    """Some of a design's entries, dealt into blocks of one size."""

    entries: Tensor  # blocks x side
    cells: Cells
    valid: Tensor | None = None  # false for padding
    members: Tensor | None = None  # blocks x width: each block's responses, padded with -1

    @classmethod
    def of(cls, design: Design, local: Tensor, entries: Tensor) -> "Layout":
        """Any `blocks x side` choice of entries. `local` numbers each entry's response."""
        return cls(entries, Cells(local[entries], design.setting[entries]))

    def arrange(self, values: Tensor) -> Tensor:
        """From `... x N` to `... x blocks x side`."""
        return self.masked(take(values, self.entries))

    def variances(self, values: Tensor) -> Tensor:
        """The same with ones for padding."""
        arranged = take(values, self.entries)
        return arranged if self.valid is None else torch.where(self.valid, arranged, 1.0)

    def restore(self, values: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        position = (
            self.entries if self.valid is None else self.entries.where(self.valid, _MAX_ENTRIES)
        )
        return take(
            values.flatten(-2), position.flatten().argsort()[: (position < _MAX_ENTRIES).sum()]
        )

    def read(self, table: Tensor) -> Tensor:
        """From `... x responses x settings` to `... x blocks x side`."""
        return self.masked(self.cells.read(table))

    def emulated(self, moments: Moments) -> Gaussian:
        """The emulator's part of these entries. It is zero in any padding."""
        covariance = self.masked_matrix(moments.covariance(self.cells, self.cells))
        return Gaussian(self.read(moments.mean), covariance)

    @property
    def padding_log_prob(self) -> Tensor | float:
        """What the padding adds to each block's log density, being standard normal and zero."""
        return 0.0 if self.valid is None else (~self.valid).double().sum(-1) * -LOG_TWO_PI / 2

    def masked(self, vector: Tensor) -> Tensor:
        return vector if self.valid is None else vector * self.valid

    def masked_matrix(self, matrix: Tensor) -> Tensor:
        if self.valid is None:
            return matrix
        return matrix * (self.valid[:, :, None] & self.valid[:, None, :])


def lay_out(design: Design, local: Tensor, linked: Tensor) -> Layout:
    """All the entries, in as little padding as the `linked` pairs of responses allow."""
    if len(local) > _MAX_ENTRIES or design.x.shape[-2] > _MAX_SIDE:
        raise ValueError(
            f"x has {design.x.shape[-2]} distinct settings and {len(local)} distinct "
            f"measurements or candidates; the limits are {_MAX_SIDE} and {_MAX_ENTRIES}"
        )
    own = [(local == i).nonzero().squeeze(-1) for i in range(len(linked))]
    bins = _pack([len(entries) for entries in own], linked)
    entries = _padded([torch.cat([own[i] for i in responses]) for responses in bins])
    layout = Layout.of(design, local, entries.clamp_min(0))._replace(
        valid=entries >= 0 if (entries < 0).any() else None,
        members=_padded(list(map(local.new_tensor, bins))),
    )
    n = int(design.setting.max()) + 1
    in_turn = torch.arange(n, device=entries.device)
    if not all(design.setting[each].equal(in_turn) for each in own if len(each)):
        return layout
    return layout._replace(cells=Cells.crossing(layout.cells.response[:, ::n], n))


def _padded(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def _pack(counts: list[int], linked: Tensor) -> list[list[int]]:
    """First-fit decreasing: small independent groups share a block of the largest one's size."""
    labels = connected_components(linked.numpy(), directed=False)[1]
    groups = [
        [i for i, own in enumerate(labels) if own == label and counts[i]] for label in set(labels)
    ]
    sized = sorted(((sum(counts[i] for i in g), g) for g in groups if g), key=lambda p: -p[0])
    bins: list[list[int]] = []
    room: list[int] = []
    for size, group in sized:
        number = next((i for i, left in enumerate(room) if left >= size), len(bins))
        if number == len(bins):
            bins, room = [*bins, []], [*room, sized[0][0]]
        bins[number] += group
        room[number] -= size
    return bins
