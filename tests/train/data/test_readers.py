import gzip
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from svckit_train.data import (
    load_dataset,
    load_parts,
    read_image_folder,
    read_split_file,
)

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)


def test_npz_layouts(tmp_path):
    def count_rows(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return {name: len(part) for name, part in load_parts(tmp_path / "data.npz").items()}

    x, y = np.ones((4, 2)), np.arange(4)
    assert count_rows(X=x, y=y) == {"train": 4}
    assert count_rows(x=x, labels=y, split=[0, 2, 0, 1]) == {
        "train": 2,
        "calibration": 1,
        "test": 1,
    }
    assert count_rows(x_train=x, y_train=y, x_test=x[:1], y_test=y[:1]) == {"train": 4, "test": 1}
    with pytest.raises(ValueError, match="Name the inputs"):
        count_rows(tokens=x, features=x, labels=y)
    with pytest.raises(ValueError, match=r"astype\(str\)"):
        count_rows(x=x, y=y.astype(object))


def test_parts_with_named_labels_share_their_classes(tmp_path):
    x = np.ones((2, 1))
    np.savez(tmp_path / "d.npz", x_train=x, y_train=["a", "c"], x_test=x, y_test=["b", "c"])
    parts = load_parts(tmp_path / "d.npz")
    assert [part.labels.tolist() for part in parts.values()] == [[0, 2], [1, 2]]


def save_image(path, mode="RGB", color="white"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (12, 9), color).save(path, "PNG")


def test_image_directories_share_their_classes(tmp_path):
    save_image(tmp_path / "train/cat/a.PNG", "RGBA")
    save_image(tmp_path / "train/owl/night/b.png", "I;16", 0x8000)
    save_image(tmp_path / "val/elk/c.png", "L")
    for ignored in ("train/cat/._a.png", "train/cat/Thumbs.db", "train/.cache/d.png"):
        save_image(tmp_path / ignored)
    parts = load_parts(tmp_path, size=8)
    assert parts["train"].class_names == parts["validation"].class_names == ["cat", "elk", "owl"]
    assert [y for _, y in parts["train"]] == [0, 2]
    torch.testing.assert_close(parts["train"][1][0], torch.full((3, 8, 8), 128 / 255))
    (tmp_path / "val/elk/c.png").write_text("not an image")
    with pytest.raises(OSError, match=r"c\.png"):
        parts["validation"][0]


@pytest.mark.parametrize("parts", [("Train", "Test"), ("training", "testing")])
def test_part_directories_are_not_classes(tmp_path, parts):
    for part in parts:
        save_image(tmp_path / part / "cat/a.png")
    found = {name: part.class_names for name, part in load_parts(tmp_path).items()}
    assert found == {"train": ["cat"], "test": ["cat"]}


@pytest.mark.parametrize(
    "text",
    [
        "a/one two.png 3\nb.png 0\n",
        "\ufeffa\\one two.png\t3 \r\n\r\nb.png   0",
        '# made today\r"a/one two.png" 3\rb.png 0\r',
    ],
)
def test_split_file_dialects(tmp_path, text):
    paths = [tmp_path / "a/one two.png", tmp_path / "b.png"]
    for path in paths:
        save_image(path)
    (tmp_path / "list.txt").write_bytes(text.encode())
    data = load_dataset(tmp_path / "list.txt")
    assert (data.paths, data.labels.tolist()) == (list(map(str, paths)), [3, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path label\n", "Line 1 .* no header"),
        (b"\ngone.png 1", "Line 2 .* does not exist"),
        ("a.png 1".encode("utf-16"), "not UTF-8"),
        (b"", "no images"),
    ],
)
def test_invalid_split_files_are_rejected(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_split_file(tmp_path / "list.txt")


@pytest.mark.parametrize("name", ["ImageNet_LT_val", "Places_LT_train", "iNaturalist18_val"])
def test_published_split_files(data_dir, tmp_path, name):
    listing = data_dir / "files" / f"{name}.head.txt"
    words = listing.read_text().split()
    for path in words[::2]:
        save_image(tmp_path / path)
    assert read_split_file(listing, tmp_path).labels.tolist() == list(map(int, words[1::2]))


@pytest.mark.parametrize("n_classes", [10, 100])
@pytest.mark.parametrize("version", ["binary", 2, 5])
def test_official_cifar_files(tmp_path, n_classes, version):
    directory = tmp_path / f"cifar-{n_classes}-{version}"
    directory.mkdir()
    labels, names = [9, 0, 3, 3], [f"class{k}" for k in range(n_classes)]
    files = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    files, fine = (files, "") if n_classes == 10 else (["train", "test"], "fine_")
    rows = PIXELS.reshape(4, -1)
    if version == "binary":
        columns = [labels, rows] if n_classes == 10 else [[1] * 4, labels, rows]
        for file in files:
            np.column_stack(columns).astype("uint8").tofile(directory / f"{file}.bin")
        listing = "fine_label_names.txt" if fine else "batches.meta.txt"
        (directory / listing).write_text("\r\n".join(names) + "\n\n", encoding="utf-8-sig")
    else:
        batch = {"filenames": ["a"] * 4, f"{fine}labels": labels, "coarse_labels": [1] * 4}
        for file in files:
            (directory / file).write_bytes(pickle.dumps(batch | {"data": rows}, protocol=version))
        meta = {f"{fine}label_names": names, "coarse_label_names": ["x", "y"]}
        (directory / ("meta" if fine else "batches.meta")).write_bytes(
            pickle.dumps(meta, protocol=version)
        )
    parts = load_parts(tmp_path)
    assert len(parts["train"]) == 4 * (len(files) - 1)
    assert (parts["test"].labels.tolist(), parts["test"].class_names) == (labels, names)
    np.testing.assert_array_equal(parts["test"].inputs, PIXELS)


def test_mnist_format_files(tmp_path):
    for prefix, suffix, encode in (("train", ".gz", gzip.compress), ("t10k", "", bytes)):
        for kind, array in (("images", PIXELS[:, 0]), ("labels", np.uint8([4, 3, 2, 1]))):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = tmp_path / f"{prefix}-{kind}-idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(encode(header + array.tobytes()))
    for part in map(load_parts(tmp_path).get, ("train", "test")):
        np.testing.assert_array_equal(part.inputs, PIXELS[:, :1])
        assert part.labels.tolist() == [4, 3, 2, 1]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        load_parts(tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype", "maximum"),
    [
        ("a.pgm", np.uint16, 65535),
        ("a.png", np.uint16, 65535),
        ("a.tif", np.int32, 10**6),
        ("a.tif", np.float32, 1),
        ("a.tif", np.float32, 255),
        ("a.png", np.uint16, 255),
        ("a.png", np.uint16, 4095),
        ("a.tif", np.float32, 1.02),
        ("a.tif", np.float32, 3),
        ("a.tif", np.float32, 1000),
    ],
)
def test_wide_samples_are_scaled(tmp_path, name, dtype, maximum):
    (tmp_path / "ramp").mkdir()
    ramp = np.linspace(0, 1, 256).reshape(16, 16)
    Image.fromarray((maximum * ramp).astype(dtype)).save(tmp_path / "ramp" / name)
    np.testing.assert_allclose(read_image_folder(tmp_path, size=16)[0][0][0], ramp, atol=0.025)


@pytest.mark.parametrize("level", [0, 255])
def test_shape_in_the_alpha_channel_stays_visible(tmp_path, level):
    (tmp_path / "icon").mkdir()
    pixels = np.full((2, 2, 4), level, dtype=np.uint8)
    pixels[..., 3] = [255, 0]
    Image.fromarray(pixels).save(tmp_path / "icon/a.png")
    actual = read_image_folder(tmp_path, size=2)[0][0][0, 0]
    np.testing.assert_allclose(actual, [level / 255, 0.5], atol=0.005)


def test_linked_directories_and_all_suffixes_are_listed(tmp_path):
    for name in ("photos/cat/a.jfif", "photos/cat/b.avif", "other/c.png"):
        save_image(tmp_path / name)
    (tmp_path / "photos/cat/more").symlink_to(tmp_path / "other")
    (tmp_path / "photos/cat/cycle").symlink_to(tmp_path / "photos")
    paths = read_image_folder(tmp_path / "photos").paths
    assert [path[-5:] for path in paths] == [".jfif", ".avif", "c.png"]


def test_split_file_path_with_a_leading_slash_starts_at_the_root(tmp_path):
    save_image(path := tmp_path / "images/a/airfield/1.jpg")
    (tmp_path / "list.txt").write_text(f"/a/airfield/1.jpg 0\n{path} 1")
    assert read_split_file(tmp_path / "list.txt", tmp_path / "images").paths == [str(path)] * 2
