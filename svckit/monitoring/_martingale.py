"""Anytime-valid tests of a stream. Their results do not depend on the batch size."""

from dataclasses import dataclass, field

import numpy as np

from svckit._storage import Serializable, storable

BIN_COUNT = 256
_CHUNK_ROWS = 64
# The prior probability that a change starts after row t is _START_SCALE / (t + _START_SCALE).
_START_SCALE = 1000
_MAX_LOG = 350.0
# Each bet is (start, stop, mass): it gives that mass to the p-values in that interval.
_UPPER_BETS = [
    (0.5, 1, 0.58),
    (0.5, 1, 0.72),
    (0.7, 1, 0.55),
    (0.7, 1, 0.85),
    (0.85, 1, 0.3),
    (0.92, 1, 0.21),
    (0.97, 1, 0.08),
    (0.97, 1, 0.3),
]
_TAIL_BETS = np.array(
    [*_UPPER_BETS, *((0, 1 - start, mass) for start, _, mass in _UPPER_BETS[::2])]
)
# The p-values of one class lie in a narrow interval.
_CLASS_BETS = np.array(
    [
        *_TAIL_BETS,
        *((i / 32, (i + 1) / 32, 0.13) for i in range(32)),
        *((i / 16, (i + 2) / 16, 0.28) for i in range(15)),
    ]
)
# (bins, window, pseudo-count per bin) of the bets on a histogram of recent p-values.
_HISTOGRAM_BETS = ((8, 64, 8.0), (16, 1024, 32.0), (128, 128, 2.0))
_WINDOW = max(window for _, window, _ in _HISTOGRAM_BETS)
# Each bet on misses assumes that their odds are this many times the tolerated odds.
_MISS_ODDS_RATIOS = np.array([1.1, 1.25, 1.6, 2.5, 6])


@storable("monitoring.change_mixture", "row_count", "log_capitals", "log_runs", "run_starts")
@dataclass
class ChangeMixture(Serializable):
    """A test martingale: the mean over bets, each mixed over the row at which it starts.

    A plain product of bets decays while nothing changes, and is then slow to detect a change.
    """

    row_count: int = 0
    #: Per bet: the capital of the started accounts, and the best run that ends at the last row.
    log_capitals: np.ndarray = field(default_factory=lambda: np.full(1, -np.inf))
    log_runs: np.ndarray = field(default_factory=lambda: np.zeros(1))
    run_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, dtype=np.int64))

    def update(self, payoffs: np.ndarray) -> np.ndarray:
        """Take the (bets, n) payoffs, and return the log martingale after each row."""
        bet_count, row_count = payoffs.shape
        times = self.row_count + _START_SCALE + np.arange(row_count, dtype=np.float64)
        # Products within a chunk cannot overflow, so only the chunks' totals need logarithms.
        products = _split_chunks(payoffs, 1.0)
        capitals = _split_chunks(_START_SCALE / (times * (times + 1)), 0.0) * products
        products.cumprod(axis=2, out=products)
        capitals /= products
        capitals.cumsum(axis=2, out=capitals)
        sums = np.pad(np.log(products[:, :, -1]).cumsum(axis=1), [(0, 0), (1, 0)])
        chunk_capitals = np.empty_like(sums)
        chunk_capitals[:, 0] = self.log_capitals
        chunk_capitals[:, 1:] = np.log(capitals[:, :, -1]) - sums[:, :-1]
        chunk_capitals = np.logaddexp.accumulate(chunk_capitals, axis=1) + sums
        self._update_runs(products, sums)
        self.row_count, self.log_capitals = self.row_count + row_count, chunk_capitals[:, -1].copy()

        shifts = chunk_capitals[:, :-1].max(axis=0).clip(0)
        capitals *= np.exp(-shifts.clip(max=_MAX_LOG))[:, None]
        capitals += np.exp((chunk_capitals[:, :-1] - shifts).clip(-_MAX_LOG))[:, :, None]
        means = np.log(np.einsum("bcr,bcr->cr", capitals, products) / bet_count) + shifts[:, None]
        return np.logaddexp(means.ravel()[:row_count], np.log(_START_SCALE / (times + 1)))

    def _update_runs(self, products: np.ndarray, sums: np.ndarray) -> None:
        """A bet's best run starts after the minimum of its cumulative payoff."""
        minima = np.log(products.min(axis=2)) + sums[:, :-1]
        bets, chunks = np.arange(len(products)), minima.argmin(axis=1)
        lowest, offsets = minima[bets, chunks], products[bets, chunks].argmin(axis=1)
        starts = self.row_count + chunks * products.shape[2] + offsets + 1
        self.run_starts = np.where(lowest <= -self.log_runs, starts, self.run_starts)
        self.log_runs = sums[:, -1] - np.minimum(lowest, -self.log_runs)

    def count_changed_rows(self) -> int:
        """Estimate the number of rows since the change."""
        return self.row_count - int(self.run_starts[self.log_capitals.argmax()])


@storable(
    "monitoring.exchangeability_test",
    "counts",
    "seed",
    "is_categorical",
    "recent_p_values",
    "mixture",
)
@dataclass
class ExchangeabilityTest(Serializable):
    """A conformal test martingale on a binned statistic (Vovk et al. 2021).

    Each row is ranked against all earlier rows, which makes the p-values independent and uniform.
    Only the count of each bin is needed for that, so memory is constant.
    """

    counts: np.ndarray
    seed: list[int]
    is_categorical: bool = False
    recent_p_values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    mixture: ChangeMixture = field(default_factory=ChangeMixture)

    def update(self, bins: np.ndarray) -> np.ndarray:
        """Take the bin of each row, and return the log martingale after each."""
        p_values = self.compute_p_values(bins)
        self.counts = self.counts + np.bincount(bins, minlength=BIN_COUNT)
        history = np.concatenate([self.recent_p_values, p_values])
        self.recent_p_values = history[-_WINDOW:]
        starts, stops, masses = (_CLASS_BETS if self.is_categorical else _TAIL_BETS).T[:, :, None]
        is_inside, widths = (starts <= p_values) & (p_values < stops), stops - starts
        outside = (1 - masses) / (1 - widths)
        payoffs = [
            is_inside * (masses / widths - outside) + outside,
            *(_bet_on_histogram(history, len(bins), *bet) for bet in _HISTOGRAM_BETS),
        ]
        return self.mixture.update(np.vstack(payoffs))

    def compute_p_values(self, bins: np.ndarray) -> np.ndarray:
        """Return the smoothed conformal p-value of each row, in [0, 1)."""
        chunks = _split_chunks(bins.astype(np.uint8), 0)
        chunk_indices = np.arange(len(chunks))[:, None]
        cells = (chunk_indices * BIN_COUNT + chunks).ravel()
        histograms = np.bincount(cells, minlength=len(chunks) * BIN_COUNT).reshape(-1, BIN_COUNT)
        earlier = self.counts + histograms.cumsum(axis=0) - histograms
        equal = earlier[chunk_indices, chunks]
        smaller = earlier.cumsum(axis=1)[chunk_indices, chunks] - equal
        is_earlier = np.tri(chunks.shape[1], k=-1, dtype=bool)
        for total, compare in ((equal, np.equal), (smaller, np.less)):
            is_counted = compare(chunks[:, None, :], chunks[:, :, None]) & is_earlier
            total += is_counted.view(np.uint8).sum(axis=2, dtype=np.uint8)
        # One draw per row, so that advancing the generator skips exactly the earlier rows.
        bit_generator = np.random.PCG64(self.seed).advance(self.mixture.row_count)
        uniforms = np.random.Generator(bit_generator).random(len(bins))
        ranks = smaller.ravel()[: len(bins)] + uniforms * (equal.ravel()[: len(bins)] + 1)
        return ranks / (self.counts.sum() + np.arange(1, len(bins) + 1))


@storable("monitoring.miss_rate_test", "max_miss_rate", "mixture")
@dataclass
class MissRateTest(Serializable):
    """A test supermartingale for a miss rate of at most `max_miss_rate`."""

    max_miss_rate: float
    mixture: ChangeMixture = field(default_factory=ChangeMixture)

    def update(self, misses: np.ndarray) -> np.ndarray:
        """Take whether each set missed its label, and return the log evidence after each row."""
        ratios = _MISS_ODDS_RATIOS[:, None]
        scales = 1 + self.max_miss_rate * (ratios - 1)
        return self.mixture.update(np.where(misses, ratios, 1) / scales)


def _split_chunks(values: np.ndarray, fill_value: float) -> np.ndarray:
    """Copy (..., n) values to shape (..., chunks, width), padding the last chunk."""
    row_count = values.shape[-1]
    width = min(_CHUNK_ROWS, row_count)
    chunks = np.empty((*values.shape[:-1], row_count + -row_count % width), dtype=values.dtype)
    chunks[..., :row_count], chunks[..., row_count:] = values, fill_value
    return chunks.reshape(*values.shape[:-1], -1, width)


def _bet_on_histogram(
    history: np.ndarray, row_count: int, bin_count: int, window: int, pseudo_count: float
) -> np.ndarray:
    """Return the density of the last p-values under a histogram of their predecessors."""
    bins = (history[-row_count - window :] * bin_count).astype(np.uint8)
    order = np.argsort(bins, stable=True)
    keys = bins[order].astype(np.int64) * (len(bins) + window) + order
    counts = np.empty(len(bins))
    counts[order] = np.arange(len(bins)) - np.searchsorted(keys, keys - window)
    totals = np.minimum(np.arange(len(bins)), window) / bin_count + pseudo_count
    return ((counts + pseudo_count) / totals)[-row_count:]
