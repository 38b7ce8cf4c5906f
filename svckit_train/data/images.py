"""Image files, listed by class directories or by a split file."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
from PIL import Image, ImageOps

from svckit_train.data.datasets import LabeledDataset, Labels
from svckit_train.data.preprocessing import ImagePreprocessing

# Pillow also opens these formats, but in a class directory they are not images.
_NON_IMAGE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_SPLIT_LINE = re.compile(r"(.+?)\s+([0-9]+)")
_ROW_KEY_BYTES = 1 << 16
_TRANSPARENT_LEVEL = 128
# Files do not record how many bits of a wide sample are used: 8, 10, 12 or 16, or floats to 1.
_SAMPLE_MAXIMA = (1, 255, 1023, 4095, 65535)


class ImageOptions(TypedDict, total=False):
    """Keyword arguments of :class:`ImageFiles`."""

    size: int | None
    transform: Callable[[Image.Image], object] | None


class ImageFiles(LabeledDataset):
    """Image files, decoded on demand.

    Indexing returns a center crop as a float RGB tensor of shape (3, size, size) in [0, 1].
    ``train`` and ``export`` apply the model's published preprocessing instead, and training
    batches use random crops.

    Parameters
    ----------
    paths : sequence of path-like of length n
    labels : array-like of shape (n,)
        Class indices from 0, or class names.
    class_names : sequence of str, optional
    size : int, optional
        Side of the square crop. The default is the model's published size, or else 224.
    transform : callable, optional
        Maps the RGB ``PIL.Image`` to the model's input, and replaces all other preprocessing.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike],
        labels: Labels,
        class_names: Sequence[str] | None = None,
        *,
        size: int | None = None,
        transform: Callable[[Image.Image], object] | None = None,
    ) -> None:
        if size is not None and size < 1:
            raise ValueError(f"size must be at least 1 pixel; got {size}.")
        self.paths = [str(path) for path in paths]
        self.size, self.transform = size, transform
        super().__init__(len(self.paths), labels, class_names)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        image, label = self.read_image(row), int(self.labels[row])
        if self.transform is not None:
            return self.transform(image), label
        return ImagePreprocessing((self.size or 224,) * 2)([image])[0], label

    def read_image(self, row: int) -> Image.Image:
        """Return one row's image in 8-bit RGB, rotated as its EXIF data specifies."""
        try:
            with Image.open(self.paths[row]) as file:
                return convert_to_rgb(ImageOps.exif_transpose(file))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise OSError(
                f"Cannot read the image {self.paths[row]} in row {row} ({error}). Replace or "
                "remove it."
            ) from error

    def get_row_key(self, row: int) -> bytes:
        # Samples both ends of the file, so that splitting does not read a large data set whole.
        with Path(self.paths[row]).open("rb") as file:
            start = file.read(_ROW_KEY_BYTES)
            file_size = file.seek(0, os.SEEK_END)
            file.seek(max(len(start), file_size - _ROW_KEY_BYTES))
            return b"%d %b%b" % (file_size, start, file.read())


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit RGB image. ``Image.convert`` clips wide samples and ignores alpha."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image, dtype=np.float64)
        if not np.isfinite(values).all():
            raise ValueError("it contains NaN or infinity")
        low, high = _infer_sample_range(values, is_float=image.mode == "F")
        levels = np.rint(255 * ((values - low) / (high - low)).clip(0, 1))
        return Image.fromarray(levels.astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        # On a gray background, both black and white foregrounds stay visible.
        background = Image.new("RGBA", image.size, (_TRANSPARENT_LEVEL,) * 3)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _infer_sample_range(values: np.ndarray, is_float: bool) -> tuple[float, float]:
    """Return the smallest conventional range that holds the samples, or else their own range."""
    low, high = float(values.min()), float(values.max())
    for maximum in _SAMPLE_MAXIMA:
        # Resampling makes float samples overshoot their range.
        margin = 0.1 * maximum * is_float
        if -margin <= low and high <= maximum + margin and (maximum == 1 or high > maximum / 16):
            return 0, maximum
    return min(low, 0), high if high > low or high > 0 else 0


def list_subdirectories(directory: Path) -> list[str]:
    """Return the sorted names of the subdirectories, except hidden and system ones."""
    names = [path.name for path in directory.iterdir() if path.is_dir()]
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def get_image_suffixes() -> set[str]:
    """Return the file suffixes of the image formats that Pillow can decode."""
    formats = Image.registered_extensions()
    readable = set(Image.OPEN) - _NON_IMAGE_FORMATS
    # HEIC needs a plugin. Listing it makes such files raise an error instead of being skipped.
    return {".heic", ".heif"} | {suffix for suffix in formats if formats[suffix] in readable}


def list_images(directory: Path) -> list[Path]:
    """Return the sorted image files below a directory, following symbolic links."""
    suffixes = get_image_suffixes()

    def walk(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (resolved := parent.resolve()) in ancestors:
            return
        for path in parent.iterdir():
            if path.name.startswith((".", "__MACOSX")):
                continue
            if path.is_dir():
                yield from walk(path, ancestors | {resolved})
            elif path.suffix.lower() in suffixes:
                yield path

    return sorted(walk(directory, frozenset(directory.resolve().parents)))


def read_image_folder(
    folder: str | os.PathLike,
    class_names: Sequence[str] | None = None,
    **options: Unpack[ImageOptions],
) -> ImageFiles:
    """Read a directory that has one subdirectory of images per class.

    Parameters
    ----------
    folder : path-like
    class_names : sequence of str, optional
        The classes in order; by default the sorted subdirectories. An empty subdirectory is a
        class with no rows.
    **options
        `size` or `transform` of :class:`ImageFiles`.

    Returns
    -------
    ImageFiles
    """
    directory = Path(folder)
    names = list_subdirectories(directory)
    rows = [(path, name) for name in names for path in list_images(directory / name)]
    if not rows:
        raise ValueError(
            f"Found no images in the subdirectories of {directory}. Put each class's images in a "
            "subdirectory named after the class."
        )
    paths, labels = zip(*rows, strict=True)
    return ImageFiles(paths, labels, names if class_names is None else class_names, **options)


def read_split_file(
    path: str | os.PathLike,
    root: str | os.PathLike | None = None,
    class_names: Sequence[str] | None = None,
    **options: Unpack[ImageOptions],
) -> ImageFiles:
    """Read a list of ``path label`` lines, as ImageNet-LT, Places and iNaturalist publish.

    Parameters
    ----------
    path : path-like
        UTF-8 text. Each line is an image's path, white space, and a class index from 0.
    root : path-like, optional
        The directory that the paths start from, even if they begin with a slash; by default
        the directory of `path`.
    class_names : sequence of str, optional
    **options
        `size` or `transform` of :class:`ImageFiles`.

    Returns
    -------
    ImageFiles
    """
    root = Path(path).parent if root is None else Path(root)
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    image_paths, labels = [], []
    for line_number, line in enumerate(text.split("\n"), start=1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if not (match := _SPLIT_LINE.fullmatch(line)):
            raise ValueError(
                f"Line {line_number} of {path} is {line[:80]!r}. Each line must be an image's "
                "path, a space and a class index from 0, with no header."
            )
        location = f"Line {line_number} of {path}"
        image_paths.append(resolve_image_path(match[1].strip('"'), root, location))
        labels.append(int(match[2]))
    if not image_paths:
        raise ValueError(f"{path} lists no images.")
    return ImageFiles(image_paths, labels, class_names, **options)


def resolve_image_path(name: str, root: Path, location: str) -> Path:
    """Return the existing file `name` below `root`, or at its absolute path."""
    name = name.replace("\\", "/")
    candidates = root / name.lstrip("/"), root / name
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        raise FileNotFoundError(
            f"{location} names {candidates[0]}, which does not exist. Correct the path, or pass "
            "the directory that the paths start from as `root` (--root)."
        )
    return path
