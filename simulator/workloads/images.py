"""Labelled images from an .npz archive, a table of pixels or a folder of classes."""

import math
import re
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from simulator.text_files import check_file, read_text
from simulator.workloads.models import PATCHES_A_SIDE
from simulator.workloads.tables import parse_table

MAX_SIDE = 32
MAX_IMAGES = 100_000
MAX_UNPACKED_BYTES = 1_000_000_000
IMAGE_KEYS = ("images", "x", "data", "x_train", "train_images", "arr_0")
LABEL_KEYS = ("labels", "y", "target", "targets", "y_train", "train_labels", "arr_1")
LABEL_HEADERS = ("label", "labels", "class", "target", "y", "digit", "category")
INDEX_HEADERS = ("", "id", "index", "unnamed: 0")
SUMMARY_ROWS = ("total", "totals", "sum", "mean", "average")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm")


def read_images(path: Path) -> tuple[Tensor, np.ndarray]:
    """Float images of (count, channels, side, side), and the name of each one's class."""
    if path.is_dir():
        return _read_folder(path)
    check_file(path)
    is_archive = path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)
    pixels, labels = _read_archive(path) if is_archive else _read_table(path)
    _check_count(len(pixels), path)
    if not np.isfinite(pixels).all():
        raise ValueError(f"{path} has pixels that are NaN or infinite")
    return square(_channels_first(pixels, path)), labels


def square(images: np.ndarray, side: int | None = None) -> Tensor:
    """Resize to a square that patches tile, of at most `MAX_SIDE` pixels a side."""
    side = side or min(MAX_SIDE, -(-max(images.shape[2:]) // PATCHES_A_SIDE) * PATCHES_A_SIDE)
    slabs = (
        torch.from_numpy(images[start : start + 1024].astype(np.float32, order="C"))
        for start in range(0, len(images), 1024)
    )
    if images.shape[2:] != (side, side):
        slabs = (F.interpolate(slab, side, mode="bilinear", antialias=True) for slab in slabs)
    return torch.cat(list(slabs))


def _check_count(count: int, path: Path) -> None:
    if not 2 <= count <= MAX_IMAGES:
        raise ValueError(f"{path} has {count:,} images; give from 2 to {MAX_IMAGES:,}")


def _channels_first(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.ndim == 2:
        for channels in (1, 3):
            side = math.isqrt(pixels.shape[1] // channels)
            if side and channels * side**2 == pixels.shape[1]:
                pixels = pixels.reshape(-1, side, side, channels)
                break
        else:
            raise ValueError(
                f"{path} has {pixels.shape[1]} pixels in a row, which is not a square image "
                "(n x n values, or n x n x 3); check for a missing label or an extra column"
            )
    if pixels.ndim == 3 and pixels.size:
        return pixels[:, None]
    if pixels.ndim == 4 and pixels.size and min(pixels.shape[1], pixels.shape[3]) <= 4:
        return np.moveaxis(pixels, 3, 1) if pixels.shape[3] <= pixels.shape[1] else pixels
    raise ValueError(
        f"{path} has images of shape {pixels.shape}; give (count, height, width), "
        "with up to 4 channels before the height or after the width"
    )


def _read_archive(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as packed:
            if sum(member.file_size for member in packed.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES / 1e9:.0f} GB, the limit")
        with np.load(path, allow_pickle=False) as archive:
            pixels, labels = (_member(archive, keys) for keys in (IMAGE_KEYS, LABEL_KEYS))
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise ValueError(f"{path} cannot be read as an .npz archive: {error}") from None
    if pixels.dtype.kind not in "biuf" or pixels.ndim < 2:
        raise ValueError(f"{path}: the images must be an array of numbers, one image to a row")
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and labels.shape[1] > 1:
        labels = labels.argmax(axis=1)
    if labels.size != len(pixels):
        raise ValueError(f"{path} has {len(pixels):,} images but {labels.size:,} labels")
    if labels.dtype.kind == "f" and not (labels == labels.round()).all():
        raise ValueError(f"{path}: the labels must be whole numbers or names")
    return pixels, labels.ravel()


def _member(archive: np.lib.npyio.NpzFile, keys: tuple[str, ...]) -> np.ndarray:
    names = {name.lower(): name for name in archive.files}
    for key in keys:
        if key in names:
            return np.asarray(archive[names[key]])
    raise ValueError(f"it has no array named {', '.join(keys)} (found: {', '.join(archive.files)})")


def _read_table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """One image to a row. The label is the column headed as one, or else the first."""
    rows = parse_table(read_text(path), path)
    first = [cell.lower() for cell in rows[0][1]]
    named = [column for column, cell in enumerate(first) if cell in LABEL_HEADERS]
    label, columns = named[0] if named else 0, list(range(len(first)))
    if named or not any(_is_number(cell) for cell in first[1:]):
        rows = [(line, cells) for line, cells in rows if cells != rows[0][1]]
        columns = [column for column in columns if first[column] not in INDEX_HEADERS]
        label = named[0] if named else min(columns, default=0)
        columns = _numbered(first) or columns
    columns = [column for column in columns if column != label]
    _check_count(len(rows), path)
    if rows[-1][1][label].lower() in SUMMARY_ROWS:
        rows.pop()
    pixels = np.empty((len(rows), len(columns)), dtype=np.float32)
    for image, (line, cells) in zip(pixels, rows, strict=True):
        if not cells[label]:
            raise ValueError(f"{path}, line {line}: the label is empty")
        try:
            image[:] = [_number(cells[column]) for column in columns]
        except ValueError:
            bad = next(cells[column] for column in columns if not _is_number(cells[column]))
            raise ValueError(f"{path}, line {line}: the pixel {bad!r} is not a number") from None
    labels = _class_names([cells[label] for _, cells in rows])
    if not named and len(rows) >= 20 and np.unique(labels).size in (1, len(rows)):
        raise ValueError(
            f"{path}: the first column does not look like classes; "
            "add a header line in which the classes' column is named label"
        )
    return pixels, labels


def _numbered(header: list[str]) -> list[int]:
    """The columns named like pixel0, pixel1, ... in the order of their numbers, if most are."""
    numbers = {
        column: [int(digits) for digits in re.findall(r"\d+", name)]
        for column, name in enumerate(header)
        if re.fullmatch(r"(pixel|pix|px|p)[\d_ -]*\d", name)
    }
    return sorted(numbers, key=numbers.__getitem__) if len(numbers) > len(header) / 2 else []


def _number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return False
    return True


def _class_names(names: list[str]) -> np.ndarray:
    """Numbers as numbers, so that 1 and 1.0 are one class and 10 sorts after 9."""
    if all(re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE]\+?\d+)?", name) for name in set(names)):
        return np.array([_number(name) for name in names])
    plain = (unicodedata.normalize("NFKC", name).casefold().rstrip(".") or name for name in names)
    return np.array([" ".join(name.split()) for name in plain])


def _read_folder(path: Path) -> tuple[Tensor, np.ndarray]:
    files = [
        file
        for file in sorted(path.glob("*/**/*"))
        if file.suffix.lower() in PICTURE_SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise ValueError(f"{path} needs one folder of pictures for each class, as in cat/1.png")
    _check_count(len(files), path)
    pictures = [_read_picture(file) for file in files]
    side = square(max(pictures, key=lambda picture: max(picture.shape[2:]))).shape[-1]
    images = torch.cat([square(picture, side) for picture in pictures])
    if (images == images[:, :1]).all():
        images = images[:, :1]
    return images, _class_names([file.relative_to(path).parts[0] for file in files])


def _read_picture(file: Path) -> np.ndarray:
    """An array of (1, 3, height, width), already shrunk so that many of them fit in memory."""
    try:
        with Image.open(file) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16"):
                # Pillow's own conversion clips 16-bit greys to white.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = picture.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as a picture: {error}") from None
    if max(picture.size) > MAX_SIDE:
        picture = picture.resize((MAX_SIDE, MAX_SIDE), Image.Resampling.BILINEAR)
    return np.moveaxis(np.asarray(picture), 2, 0)[None]
