import io
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file
from scipy.io import savemat

from svckit.files import (
    LogitsWriter,
    _arrays,
    load_logits,
    save_logits,
    stream_logits,
)

LOGITS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
LABELS = np.arange(40) % 3
NAMES = ["cat", "Müller", "=1+1"]


def test_import_loads_no_table_library():
    heavy = {"pandas", "pyarrow", "torch", "sklearn", "scipy"}
    code = "import sys, svckit.files; svckit.files.is_table([])"
    code += f"; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_saved_and_streamed_files_hold_every_field(tmp_path):
    per_class = {"class_names": NAMES, "train_counts": [9, 3, 0], "logit_prior": [0.5, 0.3, 0.2]}
    per_class |= {"weight": np.eye(3, 2), "bias": np.ones(3)}
    ids, features = np.array([f"row{i}" for i in range(40)], dtype=object), LOGITS[:, :2]
    save_logits(tmp_path / "a.npz", LOGITS, LABELS, ids=ids, features=features, **per_class)
    with LogitsWriter(tmp_path / "b.npz", **per_class) as writer:
        for rows in (slice(7), slice(7, 7), slice(7, None)):
            writer.write(LOGITS[rows], LABELS[rows], features[rows], ids=ids[rows].astype(str))
    expected = per_class | {"logits": LOGITS, "labels": LABELS, "ids": ids, "features": features}
    for name in ("a.npz", "b.npz"):
        arrays = load_logits(tmp_path / name).arrays()
        assert arrays.keys() == expected.keys()
        for field, array in arrays.items():
            assert_array_equal(array, expected[field])
        assert np.load(tmp_path / name)["svckit_logits_version"] == 1


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((LOGITS[:, :2], LABELS), "first had float32 rows of shape"),
        ((LOGITS,), "first had .'labels'"),
        ((LOGITS, LABELS[:5]), "40 rows of logits but 5 labels"),
    ],
)
def test_an_invalid_batch_leaves_no_file(tmp_path, second, message):
    def export():
        with LogitsWriter(tmp_path / "out.npz") as writer:
            writer.write(LOGITS, LABELS)
            writer.write(*second)

    with pytest.raises(ValueError, match=message):
        export()
    assert not list(tmp_path.iterdir())


def test_writing_and_streaming_take_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_arrays, "MAP_ABOVE_BYTES", 2**20)
    batch = np.ones((1000, 250), np.float32)
    tracemalloc.start()
    with LogitsWriter(tmp_path / "big.npz") as writer:
        for _ in range(40):
            writer.write(batch)
    total = sum(part.logits.sum(dtype=float) for part in stream_logits(tmp_path / "big.npz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 40 * batch.size
    assert peak < 20 * batch.nbytes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_members_are_mapped(tmp_path, monkeypatch, save):
    monkeypatch.setattr(_arrays, "MAP_ABOVE_BYTES", 500)
    save(tmp_path / "a.npz", labels=LABELS, probs=np.asfortranarray(LOGITS))
    logits = load_logits(tmp_path / "a.npz").logits
    assert isinstance(logits, np.memmap)
    assert_array_equal(logits, LOGITS)


def test_npy_is_mapped_and_takes_labels_from_any_file(tmp_path):
    np.save(tmp_path / "z.npy", LOGITS)
    np.save(tmp_path / "y.npy", LABELS[:, None])
    np.savetxt(tmp_path / "y.txt", LABELS)
    (tmp_path / "split.txt").write_text("".join(f"a/{i}.jpg {y}\n" for i, y in enumerate(LABELS)))
    for name in ("y.npy", "y.txt", "split.txt"):
        data = load_logits(tmp_path / "z.npy", tmp_path / name)
        assert isinstance(data.logits, np.memmap)
        assert_array_equal(data.labels, LABELS)
    np.save(tmp_path / "y.npy", LABELS[1:])
    with pytest.raises(ValueError, match="39 labels for 40 rows"):
        load_logits(tmp_path / "z.npy", tmp_path / "y.npy")


def test_torch_files(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    logits, labels = torch.tensor(LOGITS).bfloat16(), torch.tensor(LABELS)
    torch.save({"logits": logits.requires_grad_(), "targets": labels}, tmp_path / "a.pt")
    torch.save((logits, labels), tmp_path / "b.pt")
    save_file({"logits": logits, "labels": labels}, tmp_path / "c.safetensors")
    for path in tmp_path.iterdir():
        data = load_logits(path)
        assert_array_equal(data.logits, logits.detach().float())
        assert_array_equal(data.labels, LABELS)
    torch.save({"logits": torch.nn.Linear(2, 2)}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="pickled"):
        load_logits(tmp_path / "a.pt")
    torch.save(torch.zeros(1, 1).expand(10**7, 10**7), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="above the limit"):
        load_logits(tmp_path / "a.pt")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_safetensors_are_mapped(tmp_path, monkeypatch, dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    monkeypatch.setattr(_arrays, "MAP_ABOVE_BYTES", 100)
    logits = torch.tensor(LOGITS).to(getattr(torch, dtype))
    save_file({"logits": logits, "labels": torch.tensor(LABELS).byte()}, tmp_path / "a.safetensors")
    data = load_logits(tmp_path / "a.safetensors")
    assert isinstance(data.logits, np.memmap)
    assert_array_equal(data.logits, logits.double())
    assert_array_equal(data.labels, LABELS)


def test_safetensors_names_classes_in_its_metadata(tmp_path):
    save_file({"logits": LOGITS}, tmp_path / "a.safetensors", {"class_names": '["a", "b", "c"]'})
    assert load_logits(tmp_path / "a.safetensors").class_names.tolist() == ["a", "b", "c"]


def test_reordering_classes_moves_counts_and_keeps_labels(tmp_path):
    save_logits(tmp_path / "a.npz", LOGITS, LABELS, class_names=NAMES, train_counts=[9, 3, 0])
    data = load_logits(tmp_path / "a.npz", class_names=NAMES[::-1])
    assert_array_equal(data.logits, LOGITS[:, ::-1])
    assert data.train_counts.tolist() == [0, 3, 9]
    assert_array_equal(data.labels, np.array(NAMES)[LABELS])
    with pytest.raises(ValueError, match="missing: 'dog'; unexpected: 'cat'"):
        load_logits(tmp_path / "a.npz", class_names=["dog", *NAMES[1:]])


def test_a_file_with_several_splits_needs_a_selection(tmp_path):
    weight, split = np.eye(4, 3, dtype=np.float32), np.arange(40) % 2
    np.savez(tmp_path / "a.npz", features=LOGITS, weight=weight, bias=np.ones(4), split=split)
    with pytest.raises(ValueError, match="--split"):
        load_logits(tmp_path / "a.npz")
    assert_array_equal(load_logits(tmp_path / "a.npz", split=1).logits, LOGITS[1::2] @ weight.T + 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"logits": LOGITS, "class_names": np.array(NAMES, dtype=object)}, "pickled"),
        ({"logits": LOGITS, "svckit_logits_version": 2}, "newer svckit"),
        ({"mine": LOGITS}, "only 'mine'.*--key"),
        ({"probs": LOGITS, "scores": LOGITS}, "could be the logits"),
        ({"logits": LOGITS, "train_counts": [1, 2]}, "3 classes but train_counts has 2"),
        ({"logits": LOGITS[None]}, "rows x classes"),
    ],
)
def test_unusable_archives(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_logits(tmp_path / "a.npz")


def test_a_huge_declared_shape_is_rejected(tmp_path):
    header = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**4)}
    np.lib.format.write_array_header_1_0(header, layout)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("logits.npy", header.getvalue())
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"above the limit of 64 GiB.*--max-gib"):
            load_logits(path)


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".safetensors", ".parquet", ".csv.gz", ".pt"])
def test_truncated_and_pickled_files(tmp_path, suffix):
    import pandas as pd

    path = tmp_path / f"a{suffix}"
    frame = pd.DataFrame(LOGITS, columns=NAMES)
    {
        ".npz": lambda: save_logits(path, LOGITS),
        ".npy": lambda: np.save(path, LOGITS),
        ".safetensors": lambda: save_file({"logits": LOGITS}, path),
        ".parquet": lambda: frame.to_parquet(path),
        ".csv.gz": lambda: frame.to_csv(path),
        ".pt": lambda: (torch := pytest.importorskip("torch")).save(torch.tensor(LOGITS), path),
    }[suffix]()
    assert load_logits(path).logits.shape == (40, 3)
    complete = path.read_bytes()
    for content in (
        complete[:5],
        complete[: len(complete) // 2],
        complete[:-3],
        pickle.dumps(LOGITS),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"Cannot read .*a\{suffix}: it is truncated"):
            load_logits(path)


def test_torch_batches_numpy_arrays_and_the_legacy_format(tmp_path):
    torch = pytest.importorskip("torch")
    logits, labels = torch.tensor(LOGITS), torch.tensor(LABELS)
    pairs = list(zip(logits.split(20), labels.split(20), strict=True))
    path = tmp_path / "a.pt"
    for content, has_labels in [
        (list(logits.split(20)), False),
        (list(logits.split(7)), False),
        (list(logits), False),
        (LOGITS.tolist(), False),
        (LOGITS, False),
        (pairs, True),
        ([logits, labels], True),
        ((logits, LABELS.tolist()), True),
        ([{"logits": z, "labels": y} for z, y in pairs], True),
        ({"logits": list(logits.split(7)), "labels": list(labels.split(7))}, True),
        ({"logits": LOGITS, "labels": LABELS, "classes": np.array(NAMES), "n": np.int64(3)}, True),
    ]:
        torch.save(content, path)
        data = load_logits(path)
        assert_array_equal(data.logits, LOGITS)
        assert_array_equal(data.labels, LABELS if has_labels else None)
    torch.save(logits, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="legacy format"):
        load_logits(path)
    torch.save({"logits": LOGITS.astype(object)}, path)
    with pytest.raises(ValueError, match="pickled"):
        load_logits(path)


@pytest.mark.parametrize("names", [NAMES, np.array(NAMES, dtype=object)], ids=["char", "cell"])
def test_matlab_files(tmp_path, names):
    path = tmp_path / "a.mat"
    savemat(path, {"scores": LOGITS, "labels": LABELS + 1.0, "classNames": names})
    data = load_logits(path)
    assert_array_equal(data.logits, LOGITS)
    assert (data.labels.tolist(), data.class_names.tolist()) == (LABELS.tolist(), NAMES)
    savemat(path, {"scores": LOGITS, "labels": LABELS + 1.0})
    assert load_logits(path).class_names.tolist() == [1, 2, 3]
    for length in (5, 200):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(ValueError, match="truncated"):
            load_logits(path)


def test_variable_width_strings_are_saved(tmp_path):
    save_logits(tmp_path / "a.npz", LOGITS, class_names=np.array(NAMES, np.dtypes.StringDType()))
    assert load_logits(tmp_path / "a.npz").class_names.tolist() == NAMES


def test_sorted_arrays_need_their_indices(tmp_path):
    logits = np.random.default_rng(0).normal(size=(300, 6))
    order = np.argsort(-logits, axis=1)
    values = np.take_along_axis(logits, order, axis=1)
    np.savez(tmp_path / "a.npz", values=values, indices=order)
    assert_array_equal(load_logits(tmp_path / "a.npz").logits, logits)
    np.savez(tmp_path / "a.npz", logits=values)
    with pytest.raises(ValueError, match="columns are ranks"):
        load_logits(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", logits=logits / 100 - np.arange(6))  # a model of the prior alone
    assert load_logits(tmp_path / "a.npz").logits.shape == (300, 6)
