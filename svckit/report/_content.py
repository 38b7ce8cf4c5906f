"""The data that the page shows beyond the public results."""

from dataclasses import dataclass

import numpy as np

from svckit.evaluation import Report
from svckit.metrics import ReliabilityCurve
from svckit.report._decisions import Section
from svckit.report._findings import Record


@dataclass(frozen=True)
class PageContent:
    #: The report of the recommended method at several error rates.
    levels: list[Report]
    examples: list[Record]
    reliability: ReliabilityCurve
    #: The training rows of each class if they are known, or else its rows in the data.
    class_counts: np.ndarray
    sections: dict[str, Section]
