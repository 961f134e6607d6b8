"""Users' files: saved any way they read the same, and a broken one is refused by name."""

import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import simulator as sim
from simulator import text_files
from simulator.workloads.images import read_images
from simulator.workloads.pairs import parse_pairs

TEXT = "Un café, s'il vous plaît.\n\nÇa coûte 3 €.\n" * 20
PAIRS = [("Hello, you", "Salut, toi"), ('"No" he said', "Non"), ("Tea", "Thé")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
CSV = '"Hello, you","Salut, toi"\n"""No"" he said",Non\nTea,Thé\n'
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 4), dtype=np.uint8)
LABELS = np.array([2, 2, 2, 10, 10, 10])
PIXEL_HEADER = ",".join(f"pixel{index}" for index in range(16))


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pixel_rows(template="{label},{pixels}\n"):
    return "".join(
        template.format(index=index, label=label, pixels=",".join(map(str, image.flat)))
        for index, (label, image) in enumerate(zip(LABELS, PIXELS, strict=True))
    )


def assert_same_examples(workload, expected):
    torch.testing.assert_close(workload.train.tensors, expected.train.tensors)
    torch.testing.assert_close(workload.validation.tensors, expected.validation.tensors)


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", " \n")),
        unicodedata.normalize("NFD", TEXT),
        TEXT.rstrip(),
    ],
    ids=lambda content: ascii(content[:8]),
)
@pytest.mark.parametrize("name", ["lm", "seq2seq"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert_same_examples(
        sim.load_workload(name, write(tmp_path / "messy.txt", content)),
        sim.load_workload(name, write(tmp_path / "clean.txt", TEXT)),
    )


def test_a_damaged_byte_spoils_only_itself(tmp_path):
    damaged = write(tmp_path / "a", TEXT.encode() + b"\xc3")
    assert text_files.read_text(damaged) == TEXT + "\ufffd"


@pytest.mark.parametrize(
    "text",
    [
        TSV,
        CSV,
        "en\tfr\n" + TSV,
        "Source Text,Target Text\n" + CSV,
        "# exported, today\nMy corpus,\n\n" + CSV + ",\n3 rows,\n",
        "sep=;\n" + TSV.replace("\t", ";"),
        TSV.replace("\n", "\tCC-BY 2.0\n"),
        TSV.replace("\n", "\t\n\n"),
        ",en,fr\n" + "".join(f"{n},{line}\n" for n, line in enumerate(CSV.splitlines())),
        "target\tsource\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS),
    ],
)
def test_pairs_read_the_same_however_they_were_laid_out(tmp_path, text):
    assert parse_pairs(text, tmp_path) == PAIRS


def test_a_file_of_pairs_is_translated_whatever_its_name(tmp_path):
    workload = sim.load_workload("seq2seq", write(tmp_path / "pairs.txt", TSV))
    examples = [*workload.train, *workload.validation]
    decoded = [tuple(bytes(side).decode(errors="ignore") for side in pair) for pair in examples]
    assert sorted(decoded) == sorted(PAIRS)


def as_folder(path):
    for index, (label, image) in enumerate(zip(LABELS, PIXELS, strict=True)):
        (path / str(label)).mkdir(exist_ok=True)
        depth = image.astype(np.uint16) * 257 if index == 0 else image
        Image.fromarray(depth).save(path / str(label) / f"{index}.PNG")
        write(path / str(label) / f"._{index}.png", "left by macOS")
    return path


def as_archive(path, **arrays):
    np.savez(path / "images.npz", **arrays)
    return path / "images.npz"


def test_images_read_the_same_from_every_format(tmp_path):
    expected = sim.load_workload("vit", as_archive(tmp_path, images=PIXELS, labels=LABELS))
    assert expected.build_model(0)(expected.train.tensors[0]).shape == (5, 2)
    for arrays in (
        {"X": PIXELS.reshape(6, 16) / 255, "y": LABELS[:, None]},
        {"x": PIXELS[..., None], "y": np.eye(2)[LABELS // 10]},
        {"data": PIXELS[:, None], "target": np.array(list("aaabbb"))},
    ):
        assert_same_examples(sim.load_workload("vit", as_archive(tmp_path, **arrays)), expected)
    for text in (
        pixel_rows(),
        pixel_rows() + "Total" + ",999" * 16,
        pixel_rows().replace(",", ",0;"),
        f"kind,{PIXEL_HEADER}\n" + pixel_rows(),
        f"label,{PIXEL_HEADER},note\n" + pixel_rows("{label},{pixels},checked\n"),
        "\n".join(
            ",".join(line.split(",")[::-1])
            for line in f"label,{PIXEL_HEADER}\n{pixel_rows()}".splitlines()
        ),
        f",{PIXEL_HEADER},Label\n" + pixel_rows("{index},{pixels},{label}\n"),
    ):
        assert_same_examples(sim.load_workload("vit", write(tmp_path / "a.csv", text)), expected)
    (tmp_path / "folder").mkdir()
    pictures, labels = read_images(as_folder(tmp_path / "folder"))
    assert np.array_equal(pictures[np.argsort(labels, kind="stable"), 0], PIXELS)


def test_pictures_of_any_size_are_brought_to_one(tmp_path):
    Image.new("RGB", (200, 90), "red").save(as_folder(tmp_path) / "2" / "large.jpg")
    assert read_images(tmp_path)[0].shape == (7, 3, 32, 32)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("lm", "a.txt", "", "is empty"),
        ("lm", "a.txt", "short", "5 bytes of text; at least 130"),
        ("lm", "a.txt", b"\x1f\x8b\x08\0\0\0\x81", "is not text"),
        ("seq2seq", "a.csv", "a,b\nc,d\ne,f,g\nh,i", "line 3: 3 cells where other lines have 2"),
        ("seq2seq", "a.tsv", "a\tb\nc\t\ne\tf", "line 2: the target is empty"),
        ("seq2seq", "a.tsv", "one\ntwo", "two or more filled cells"),
        ("seq2seq", "a.tsv", "en\tfr\na\tb", "at least 2 pairs"),
        ("vit", "a.csv", "0,1,2\n1,1,2", "2 pixels in a row"),
        ("vit", "a.csv", "0,1,2,3,4\n1,1,x,3,4", "line 2: the pixel 'x'"),
        ("vit", "a.csv", "0,1,2,3,4\n1,1,nan,3,4", "NaN"),
        ("vit", "a.csv", "0,1,2,3,4\n0,1,2,3,4", "only the class"),
        ("vit", "a.csv", "0,1,2,3,4\n" * 20, "does not look like classes"),
        ("vit", "a.npz", "PK", "cannot be read as an .npz"),
    ],
)
def test_a_broken_file_is_refused_by_name(tmp_path, name, file, content, message):
    with pytest.raises(ValueError, match=message) as refusal:
        sim.load_workload(name, write(tmp_path / file, content))
    assert file in str(refusal.value)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "no array named images.*found: pictures"),
        ({"x": PIXELS, "y": LABELS[:5]}, "6 images but 5 labels"),
        ({"x": PIXELS, "y": LABELS / 4}, "whole numbers"),
        ({"x": PIXELS.astype(object), "y": LABELS}, "Object arrays"),
    ],
)
def test_a_broken_archive_is_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        sim.load_workload("vit", as_archive(tmp_path, **arrays))


def test_missing_and_oversized_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="does not exist"):
        sim.load_workload("lm", tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="one folder of pictures for each class"):
        sim.load_workload("vit", tmp_path)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 1_000_000)
    with pytest.raises(ValueError, match="has 2 MB, and the limit is 1 MB"):
        sim.load_workload("lm", write(tmp_path / "large.txt", "a" * 2_000_000))
