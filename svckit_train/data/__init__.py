"""Data sets: readers, preprocessing, imbalance profiles and splits."""

from svckit_train.data.collation import prepare_dataset
from svckit_train.data.datasets import ArrayDataset, TextDataset, as_dataset, labels_of, take
from svckit_train.data.images import ImageFiles, read_image_folder, read_split_file
from svckit_train.data.preprocessing import ImagePreprocessing, TextPreprocessing
from svckit_train.data.profiles import (
    exponential_profile,
    heavy_tailed_profile,
    make_long_tailed,
    pareto_profile,
    step_profile,
)
from svckit_train.data.readers import load_dataset, load_parts
from svckit_train.data.splits import Splits, split_dataset, split_rows
from svckit_train.data.tables import read_text_table

__all__ = [
    "ArrayDataset",
    "ImageFiles",
    "ImagePreprocessing",
    "Splits",
    "TextDataset",
    "TextPreprocessing",
    "as_dataset",
    "exponential_profile",
    "heavy_tailed_profile",
    "labels_of",
    "load_dataset",
    "load_parts",
    "make_long_tailed",
    "pareto_profile",
    "prepare_dataset",
    "read_image_folder",
    "read_split_file",
    "read_text_table",
    "split_dataset",
    "split_rows",
    "step_profile",
    "take",
]
