"""From labeled logits to one HTML page that recommends a method and shows how to deploy it."""

from svckit.report._code import DataProvenance
from svckit.report._make import make_report
from svckit.report._recommendation import Recommendation
from svckit.report._split import RowSplit, split_rows
from svckit.report._verdict import CoverageCheck

__all__ = [
    "CoverageCheck",
    "DataProvenance",
    "Recommendation",
    "RowSplit",
    "make_report",
    "split_rows",
]
