"""Triton kernels for large CUDA blocks.

Each kernel reads the logits once and allocates no (n, K) temporary, where eager torch needs five or
more passes. The results have the same bits as those of `Rows`.
"""
# mypy: disable-error-code="no-untyped-def"

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from svckit._blocks.rows import MASKED_GAP, MIN_UNITS_PER_CLASS, Rows
from svckit._utils.typing import Array

_TILE_WIDTH = tl.constexpr(1024)
_INFINITY = tl.constexpr(float("inf"))
_MASKED_GAP = tl.constexpr(MASKED_GAP)


class FusedRows(Rows):
    """`Rows` whose passes over all labels run as Triton kernels, with one program per row."""

    _gap_factor = 1.0

    def _launch(self, kernel: triton.JITFunction, *arguments: object) -> None:
        with torch.cuda.device_of(self.logits):
            kernel[(self.n_rows,)](
                self.logits,
                self.top,
                self.logits.stride(0),
                self.n_classes,
                self._gap_factor,
                *arguments,
                enable_fp_fusion=False,
            )

    @cached_property
    def _reductions(self) -> tuple[Any, ...]:
        """Total mass, runner-up mass, label rank, label head mass and runner-up gap."""
        sums = self.top.new_empty((4, self.n_rows, 1), dtype=torch.int64)
        runner_up_gap = torch.empty_like(self.top, dtype=torch.float32)
        saturated_mass = int(self.unit) + 2 * int(MIN_UNITS_PER_CLASS) * self.n_classes
        self._launch(_reduce_rows, self.unit, saturated_mass, self.labels, sums, runner_up_gap)
        return *sums.unbind(), runner_up_gap

    @cached_property
    def total_mass(self) -> Any:
        return self._reductions[0]

    @cached_property
    def label_rank(self) -> Any:
        return self._reductions[2]

    @cached_property
    def label_head_mass(self) -> Any:
        return self._reductions[3]

    def _measure_from_runner_up(self) -> tuple[Any, Any]:
        return self._reductions[4], self._reductions[1]

    def _to_gaps(self, logits: Array) -> Any:
        gaps = super()._to_gaps(logits)
        return gaps if self._gap_factor == 1 else gaps.mul_(self._gap_factor)

    def _scale_gaps(self, factor: float) -> Self:
        if self._gap_factor != 1:  # two factors round twice, and the kernels apply one
            scaled: Any = Rows(self.logits, self.top, dither=self.random_key)
            scaled.gaps = self.gaps * factor
        else:
            scaled = FusedRows(self.logits, self.top, dither=self.random_key)
            scaled._gap_factor = factor
        scaled.labels = self.labels
        return scaled

    def _select_smallest_gaps(self, depth: int) -> Any:
        if 3 * depth < self.n_classes:
            return self._to_gaps(self.logits.topk(depth, dim=1).values)
        return self._to_gaps(self.logits.sort(dim=1, descending=True).values[:, :depth])

    def select_by_surprisal(self, threshold: float) -> Any:
        sets = torch.empty_like(self.logits, dtype=torch.bool)
        self._launch(_select_by_surprisal, self.top_surprisal, threshold, sets)
        return sets

    def _select_with_ties(self, cutoffs: Array, tie_counts: Array) -> Any:
        sets = torch.empty_like(self.logits, dtype=torch.bool)
        self._launch(_select_with_ties, cutoffs, tie_counts, sets)
        return sets


def verify_kernels(device: str) -> bool:
    """Return whether the kernels match eager torch on rows with ties, masks and saturation."""
    logits: Any = 4 * torch.arange(8 * 1500.0, device=device).reshape(8, -1).sin()
    logits[0], logits[1, 1::3], logits[2, 7] = logits[0].round(), -torch.inf, 60
    labels = 200 * np.arange(8)
    sizes: Any = 1400 - 200 * torch.arange(8, device=device)[:, None]

    def compute_results(rows: Rows) -> list[torch.Tensor]:
        statistics = [rows.total_mass, rows.odds_against_top, rows.label_rank, rows.label_head_mass]
        return [*statistics, rows.select_by_surprisal(7.0), rows.prefix(sizes, 1400)]

    results = [
        compute_results(rows_class(logits, None, labels)) for rows_class in (FusedRows, Rows)
    ]
    return all(torch.equal(*pair) for pair in zip(*results, strict=True))


@triton.jit
def _load_gaps(logits, tops, row_stride, class_count, gap_factor, columns):
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(logits + row * row_stride + columns, columns < class_count, other=-_INFINITY)
    return (tl.load(tops + row) - values).to(tl.float32) * gap_factor


@triton.jit
def _compute_mass(gaps, unit):
    # `tl.exp` is an approximation; this is the function that torch calls.
    return (libdevice.exp(-gaps) * unit).to(tl.int64)


@triton.jit(do_not_specialize=["saturated_mass"])
def _reduce_rows(
    logits,
    tops,
    row_stride,
    class_count,
    gap_factor,
    unit,
    saturated_mass,
    labels,
    sums,
    runner_ups,
):
    row, row_count, tile = tl.program_id(0), tl.num_programs(0), tl.arange(0, _TILE_WIDTH)
    masses, head_masses = tl.zeros_like(tile).to(tl.int64), tl.zeros_like(tile).to(tl.int64)
    counts, smallest_gaps = tl.zeros_like(tile), tl.full(tile.shape, _MASKED_GAP, tl.float32)
    if labels is not None:
        label = tl.load(labels + row)
        label_gap = _load_gaps(logits, tops, row_stride, class_count, gap_factor, label)
    for start in range(0, class_count, _TILE_WIDTH):
        gaps = _load_gaps(logits, tops, row_stride, class_count, gap_factor, start + tile)
        mass = _compute_mass(gaps, unit)
        masses += mass
        smallest_gaps = tl.minimum(smallest_gaps, tl.where(gaps > 0, gaps, _INFINITY))
        if labels is not None:
            is_in_head = (gaps < label_gap) | ((gaps == label_gap) & (start + tile <= label))
            counts += is_in_head.to(tl.int32)
            head_masses += tl.where(is_in_head, mass, 0)
    total_mass, runner_up_gap = tl.sum(masses), tl.min(smallest_gaps)
    masses = tl.zeros_like(masses)
    if total_mass < saturated_mass:
        for start in range(0, class_count, _TILE_WIDTH):
            gaps = _load_gaps(logits, tops, row_stride, class_count, gap_factor, start + tile)
            masses += _compute_mass(tl.where(gaps > 0, gaps, _INFINITY) - runner_up_gap, unit)
    tl.store(sums + row, total_mass)
    tl.store(sums + row_count + row, tl.sum(masses))
    tl.store(runner_ups + row, runner_up_gap)
    if labels is not None:
        tl.store(sums + 2 * row_count + row, tl.sum(counts))
        tl.store(sums + 3 * row_count + row, tl.sum(head_masses))


@triton.jit
def _select_by_surprisal(
    logits, tops, row_stride, class_count, gap_factor, top_surprisals, threshold, sets
):
    row = tl.program_id(0).to(tl.int64)
    top_surprisal = tl.load(top_surprisals + row)
    for start in range(0, class_count, _TILE_WIDTH):
        columns = start + tl.arange(0, _TILE_WIDTH)
        gaps = _load_gaps(logits, tops, row_stride, class_count, gap_factor, columns)
        is_selected = gaps + top_surprisal <= threshold
        tl.store(sets + row * class_count + columns, is_selected, columns < class_count)


@triton.jit
def _select_with_ties(logits, tops, row_stride, class_count, gap_factor, cutoffs, tie_counts, sets):
    row = tl.program_id(0).to(tl.int64)
    cutoff, remaining = tl.load(cutoffs + row), tl.load(tie_counts + row).to(tl.int32)
    for start in range(0, class_count, _TILE_WIDTH):
        columns = start + tl.arange(0, _TILE_WIDTH)
        gaps = _load_gaps(logits, tops, row_stride, class_count, gap_factor, columns)
        ties = (gaps == cutoff).to(tl.int32)
        is_selected = (gaps < cutoff) | ((gaps == cutoff) & (tl.cumsum(ties, 0) <= remaining))
        remaining -= tl.sum(ties)
        tl.store(sets + row * class_count + columns, is_selected, columns < class_count)
