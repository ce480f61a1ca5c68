"""The data sets of the quantization benchmark. No photograph and no text is in two splits.

"calibration" is the quantizer's input. The quantizer's constants were selected on "tuning", and those of static scales
also on "wallpapers". Only "test" gives an unbiased estimate. "wallpapers" and "test" come from Debian's packages.
"""

import difflib
import functools
import heapq
import pydoc_data.topics
import sys
from pathlib import Path

import numpy as np
from zoo import TEXT, Feed, normalize_imagenet

_SCIKIT_PHOTOS = {
    "calibration": ["astronaut", "rocket", "retina", "coins", "stereo_motorcycle", "brick", "camera", "moon"],
    "tuning": ["chelsea", "coffee", "hubble_deep_field", "page", "immunohistochemistry", "gravel", "clock", "cell"],
}
_OPENCV_PHOTOS = """aero1 aloeL apple baboon basketball1 board building butterfly chicky_512 fruits graf1 home leuvenA
    left01 licenseplate_motion messi5 orange rubberwhale1 smarties squirrel_cls stuff sudoku"""
_CROPS_PER_PHOTO = {"calibration": 4, "tuning": 3, "wallpapers": 2, "test": 2}
_PASSAGE_COUNTS = {"calibration": 32, "tuning": 24, "test": 60}
_FORTUNE_FILES = ["literature", "science", "people", "law", "food", "sports", "medicine", "news"]


def _find_debian_files(*patterns: str) -> list[Path]:
    matches = [sorted(Path("/usr/share").glob(pattern)) for pattern in patterns]
    if not all(matches):
        sys.exit("missing data files: apt-get install mate-backgrounds lomiri-wallpapers-16.04 fortunes opencv-doc")
    return [file for files in matches for file in files]


def _load_photos(split: str) -> list:
    from PIL import Image
    from skimage import data

    if split == "test":
        patterns = (f"doc/opencv-doc/examples/data/{name}.*g" for name in _OPENCV_PHOTOS.split())
        return [Image.open(file) for file in _find_debian_files(*patterns)]
    if split == "wallpapers":
        images = [Image.open(x) for x in _find_debian_files("backgrounds/mate/nature/*.jpg", "backgrounds/*_by_*.jpg")]
        for image in images:
            image.thumbnail((800, 800))
        return images
    arrays = [getattr(data, name)() for name in _SCIKIT_PHOTOS[split]]
    return [Image.fromarray(array[0] if isinstance(array, tuple) else array) for array in arrays]


@functools.cache
def load_crops(split: str) -> list[Feed]:
    """Return each photograph of `split` at full size and as random crops, as ImageNet inputs."""
    random, feeds = np.random.default_rng(0), []
    for image in _load_photos(split):
        for index in range(_CROPS_PER_PHOTO[split]):
            crop_fraction = random.uniform(0.4, 0.9) if index else 1
            corner = np.multiply(image.size, random.uniform(0, 1 - crop_fraction, 2))
            crop = image.convert("RGB").resize(
                (224, 224), box=(*corner, *(corner + np.multiply(image.size, crop_fraction)))
            )
            feeds.append({"pixels": normalize_imagenet(np.float32(crop).transpose(2, 0, 1)[None] / 255)})
    return feeds


def _load_text(split: str) -> str:
    if split == "calibration":
        return " ".join(pydoc_data.topics.topics[name] for name in ("objects", "execmodel", "types"))
    if split == "tuning":
        return f"{TEXT}{heapq.__about__} {difflib.SequenceMatcher.__doc__} {difflib.Differ.__doc__}"
    files = _find_debian_files(*(f"games/fortunes/{name}" for name in _FORTUNE_FILES))
    return " ".join(file.read_text().replace("\n%\n", " ")[:3000] for file in files)


def load_token_ids(repo: str, split: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_truncation()
    return np.int64(tokenizer.encode(" ".join(_load_text(split).split())).ids)


def load_passages(split: str) -> list[Feed]:
    """Return the text of `split` as minilm inputs of 32 to 128 tokens, including the start and end tokens."""
    start, *ids, end = load_token_ids("sentence-transformers/all-MiniLM-L6-v2", split)
    feeds, offset = [], 0
    for index in range(_PASSAGE_COUNTS[split]):
        length = (128, 64, 32)[index % 3] - 2
        row = np.int64([[start, *ids[offset : offset + length], end]])
        feeds.append({"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)})
        offset += length
    return feeds
