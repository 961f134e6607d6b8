"""Users' files: saved any way they read the same, and a broken one is refused by name."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import simulator as sim
from simulator import text_files
from simulator.workloads.images import read_images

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


def pairs_in(path, content, **options):
    workload = sim.load_workload("seq2seq", write(path, content), **options)
    examples = [*workload.train, *workload.validation]
    return sorted(tuple(bytes(side).decode(errors="ignore") for side in pair) for pair in examples)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def numbered(table, first="{}"):
    separator = "\t" if "\t" in table else ","
    return "".join(
        first.format(n) + separator + line for n, line in enumerate(table.splitlines(keepends=True))
    )


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r")),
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


def test_text_is_not_repaired(tmp_path):
    text = "Cafe\N{COMBINING ACUTE ACCENT}\N{NO-BREAK SPACE}!  \n"
    assert text_files.read_text(write(tmp_path / "a.txt", text)) == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет", "cp1251"), ("你好世界", "gbk"), ("Café", "cp1252")]
)
def test_an_older_encoding_is_refused_and_not_guessed(tmp_path, text, encoding):
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8 text at line 3; save it as UTF-8"):
        sim.load_workload("lm", write(tmp_path / "a.txt", f"1\n2\n{text * 50}".encode(encoding)))


LINES = ["Thé", "One, and two", 'A "word"'] * 10


@pytest.mark.parametrize(
    ("file", "content", "columns"),
    [
        ("a.jsonl", json_lines({"id": 1, "url": "x", "text": line} for line in LINES), None),
        ("a.jsonl", json_lines({"title": "x", "body": line} for line in LINES), "body"),
        ("a.csv", "text\n" + 'Thé\n"One, and two"\n"A ""word"""\n' * 10, None),
        ("a.tsv", "text\tlabel\n" + "".join(f"{line}\t1\n" for line in LINES), None),
        ("a.tsv", "text\tlabel\n" + "".join(f"{line}\t\n" for line in LINES), None),
    ],
)
def test_lm_learns_a_tables_text_and_not_its_syntax(tmp_path, file, content, columns):
    assert_same_examples(
        sim.load_workload("lm", write(tmp_path / file, content), columns=columns),
        sim.load_workload("lm", write(tmp_path / "clean.txt", "\n".join(LINES))),
    )


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.txt", TSV),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\r\n")),
        ("a.tsv", "en\tfr\n" + TSV),
        ("a.csv", "Source Text,Target Text\n" + CSV),
        ("a.csv", "en,fr\n" + CSV.replace("Tea", "en,fr\nTea")),
        ("a.csv", "# exported, today\nMy corpus\n\nIn French,\n" + CSV + ",\n3 rows,\n"),
        ("a.csv", 'sep=;\nHello, you;Salut, toi\n"""No"" he said";Non\nTea;Thé'),
        ("a.csv", TSV.replace("\t", "|")),
        (
            "a.txt",
            '"Hello, you"\t"Salut, toi"\r\n"""No"" he said"\tNon\r\nTea\tThé'.encode("utf-16"),
        ),
        ("a.tsv", TSV.replace("\n", "\t\n\n")),
        ("a.csv", ",en,fr\n" + numbered(CSV)),
        ("a.csv", "id,en,fr\n" + numbered(CSV, "s-{}")),
        ("a.csv", "score,source,target\n" + numbered(CSV, "0.{}")),
        (
            "a.tsv",
            "target\tsource\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS),
        ),
        ("a.jsonl", json_lines({"target": t, "n": 1, "source": s} for s, t in PAIRS) + "\n"),
        ("a.txt", json_lines({"translation": {"en": s, "fr": t}} for s, t in PAIRS)),
        ("a.json", json.dumps([{"prompt": s, "response": t} for s, t in PAIRS], indent=2)),
    ],
)
def test_pairs_read_the_same_however_they_were_laid_out(tmp_path, file, content):
    assert pairs_in(tmp_path / file, content) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("content", "listed", "columns"),
    [
        ("score,en,fr\n" + numbered(CSV, "0.{}"), "1 'score', 2 'en', 3 'fr'", ["en", "fr"]),
        ("key,old,new\n" + numbered(CSV, "s-{}"), "1 'key', 2 'old', 3 'new'", "old, new"),
        (numbered(TSV, "0.{}"), "1 '0.0', 2 'Hello, you', 3 'Salut, toi'", (2, 3)),
        (TSV.replace("\n", "\tCC-BY\n"), "1 'Hello, you', 2 'Salut, toi', 3 'CC-BY'", "1,2"),
        (
            json_lines({"instruction": s, "input": "", "output": t} for s, t in PAIRS),
            "1 'instruction', 2 'input', 3 'output'",
            "instruction,output",
        ),
    ],
)
def test_columns_that_are_not_plain_are_listed_for_the_user(tmp_path, content, listed, columns):
    with pytest.raises(ValueError, match=f"a.csv: cannot tell .*--columns.* from {listed}$"):
        pairs_in(tmp_path / "a.csv", content)
    assert pairs_in(tmp_path / "a.csv", content, columns=columns) == sorted(PAIRS)


@pytest.mark.parametrize("columns", ["en", "en,fr,en", "en,de", "en,de,fr", (0, 1), (2, 3)])
def test_wrong_columns_are_refused(tmp_path, columns):
    with pytest.raises(
        ValueError, match=r"does not name the source and the target.*1 'en', 2 'fr'"
    ):
        pairs_in(tmp_path / "a.csv", "en,fr\n" + CSV, columns=columns)


def test_a_quotation_over_several_lines_of_a_corpus_joins_none(tmp_path):
    pairs = [("a", "b"), ('"It opens', "c"), ("d", "e"), ("f", "g"), ('and ends"', "h"), ("i", "j")]
    assert pairs_in(tmp_path / "a.tsv", "\n".join(map("\t".join, pairs))) == sorted(pairs)


@pytest.mark.parametrize("separator", ",\t")
def test_a_quoted_cell_may_hold_a_line_break(tmp_path, separator):
    content = '"a\nb",c\nd,NA\ne,null'.replace(",", separator)
    assert pairs_in(tmp_path / "a.csv", content) == [("a\nb", "c"), ("d", "NA"), ("e", "null")]


def test_a_very_long_cell_is_read(tmp_path):
    with pytest.warns(UserWarning, match="1 sentences were cut"):
        pairs = pairs_in(tmp_path / "a.csv", CSV + f'"{"ab, " * 45_000}",long\n')
    assert pairs == sorted([*PAIRS, ("ab, " * 32, "long")])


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
    unusual = as_archive(tmp_path, kinds=LABELS, pictures=PIXELS)
    assert_same_examples(sim.load_workload("vit", unusual, columns="pictures,kinds"), expected)
    last = write(tmp_path / "a.csv", pixel_rows("{pixels},{label}\n"))
    with pytest.raises(ValueError, match=r"which columns hold the class.* \.\.\., 15 .* 17 '2'"):
        sim.load_workload("vit", last)
    assert_same_examples(sim.load_workload("vit", last, columns=17), expected)
    (tmp_path / "folder").mkdir()
    pictures, labels = read_images(as_folder(tmp_path / "folder"))
    assert np.array_equal(pictures[np.argsort(labels, kind="stable"), 0], PIXELS)


@pytest.mark.parametrize(
    ("last", "odd"), [(["Total"], "'Total'"), (["Cat", "Cat"], "'Cat', 'cat'")]
)
def test_a_class_that_may_be_a_slip_is_named(tmp_path, last, odd):
    rows = "".join(f"{label},1,2,3,4\n" for label in ["cat", "dog"] * 2 + last)
    with pytest.warns(UserWarning, match=rf"the classes \[{odd}\] have one image, or differ"):
        sim.load_workload("vit", write(tmp_path / "a.csv", rows))


def test_pictures_of_any_size_are_brought_to_one(tmp_path):
    Image.new("RGB", (200, 90), "red").save(as_folder(tmp_path) / "2" / "large.jpg")
    assert read_images(tmp_path)[0].shape == (7, 3, 32, 32)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("lm", "a.txt", "", "is empty"),
        ("lm", "a.txt", b"\x1f\x8b\x08\0\0\0\x81", "is not UTF-8 text"),
        ("lm", "a.txt", "ab\0\0", "NUL characters"),
        ("lm", "a.csv", "title,body\na,b", "which columns hold the text"),
        ("seq2seq", "a.csv", "Title\na,b\nc,d\ne,f,g\nh,i", "2 fields in line 4, saw 3"),
        (
            "seq2seq",
            "a.csv",
            'a,b\nc,d\n"e" f,g\nh,"i"',
            "line 3 has a cell that opens with a quote",
        ),
        ("seq2seq", "a.csv", "0.5,b\n0.7,d", "cannot tell"),
        ("seq2seq", "a.tsv", "a\tb\nc\t\ne\tf", "the target in row 2 must hold text, not ''"),
        ("seq2seq", "a.tsv", "one\ntwo", "cannot tell"),
        ("seq2seq", "a.tsv", "one\t\ntwo\t", "no row has two cells"),
        ("seq2seq", "a.jsonl", '{"source": "a", "target": "b"}\n\n{"source": a}', "JSON.*line 3"),
        ("seq2seq", "a.jsonl", '{"source": "a", "target": ["b"]}', "target in row 1 must hold"),
        ("seq2seq", "a.jsonl", '{"a":' * 100_000, "is nested too deeply"),
        ("vit", "a.csv", "0,1,2\n1,1,2", "2 pixels in a row"),
        ("vit", "a.csv", "0,1,2,3,4\n1,1,x,3,4", "row 2 has .* a pixel that is not a number"),
        ("vit", "a.csv", "0,1,2,3,4\n,1,2,3,4", "row 2 has an empty class"),
        ("vit", "a.csv", "0,1,2,3,4\n1,1,inf,3,4", "infinite"),
        ("vit", "a.csv", "0,1,2,3,4\n" * 20, "which columns hold the class"),
        ("vit", "a.npz", "PK", "cannot be read as an .npz"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_by_name(tmp_path, name, file, content, message):
    with pytest.raises(ValueError, match=message) as refusal:
        sim.load_workload(name, write(tmp_path / file, content))
    assert file in str(refusal.value)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "cannot tell which"),
        ({"x": PIXELS, "data": PIXELS, "y": LABELS}, "from 1 'x', 2 'data', 3 'y'"),
        ({"x": PIXELS, "y": LABELS[:5]}, "6 images but 5 labels"),
        ({"x": PIXELS, "y": np.ones((6, 2))}, "6 images but 12 labels"),
        ({"x": PIXELS, "y": np.ones(6)}, "only the class"),
        ({"x": PIXELS, "y": LABELS / 4}, "whole numbers"),
        ({"x": PIXELS.astype(object), "y": LABELS}, "Object arrays"),
    ],
)
def test_a_broken_archive_is_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        sim.load_workload("vit", as_archive(tmp_path, **arrays))


def test_splits_are_not_taken_for_classes(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        as_folder(tmp_path / split)
    with pytest.raises(ValueError, match="one folder of pictures for each class"):
        sim.load_workload("vit", tmp_path)


def test_too_little_data_is_refused(tmp_path):
    with pytest.raises(ValueError, match="5 bytes; at least 130"):
        sim.load_workload("lm", write(tmp_path / "a.txt", "short"))
    with pytest.raises(ValueError, match=r"number of pairs .* from 2 to 2,000,000, not 1"):
        pairs_in(tmp_path / "a.tsv", "en\tfr\na\tb")


def test_missing_and_oversized_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="does not exist"):
        sim.load_workload("lm", tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="one folder of pictures for each class"):
        sim.load_workload("vit", tmp_path)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 1_000_000)
    with pytest.raises(ValueError, match="has 2 MB, and the limit is 1 MB"):
        sim.load_workload("lm", write(tmp_path / "large.txt", "a" * 2_000_000))
