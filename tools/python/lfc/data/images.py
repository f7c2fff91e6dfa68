"""Reads images, sizes them as the model's processor does, and lays them out as the runtime wants.

docs/images.md has the stored form.
"""

import base64
import io
import math
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lfc import InputError
from lfc.data.records import RecordError, excerpt
from lfc.data.report import counted
from lfc.data.tokenizer_files import read_settings

LONGEST_PATH = 1024
HEADER = struct.Struct("<4I6f")
MOST_ASPECT, MOST_PIXELS = 200, 2**28
# transformers' defaults for Qwen2-VL's processor, and where PaddleOCR-VL's differs.
PADDLE_DEFAULTS = {"min_pixels": 384**2, "max_pixels": 1536**2}
DEFAULTS: dict[str, Any] = {
    "min_pixels": 56**2,
    "max_pixels": 28**2 * 1280,
    "resample": 3,
    "rescale_factor": 1 / 255,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

Source = Path | bytes


@dataclass(frozen=True)
class Image:
    name: str  # for messages
    patches: int
    tokens: int
    stored: bytes


def find_source(value: object, folder: Path) -> Source:
    """A path, a data: URL, bytes, or the object in which Parquet and OpenAI hold one of those."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value or "\0" in value:
        raise RecordError(f"an image must be a file's path or its bytes, but is {excerpt(value)}")
    if value.startswith(("http://", "https://")):
        raise RecordError(f"the image {value} is not downloaded by lfc; save it, and give its path")
    if not value.startswith("data:"):
        if len(value) <= LONGEST_PATH:
            return folder / value.removeprefix("file://")
        raise RecordError(
            f"the image {excerpt(value)} is too long for a path; put data:;base64, before base64"
        )
    try:
        return base64.b64decode(value.partition(";base64,")[2])
    except ValueError as error:
        raise RecordError(f"the image {excerpt(value)} is not valid base64: {error}") from error


def read_processor(model: Path, defaults: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    file = model / "processor_config.json"
    if not isinstance(given := read_settings(file).get("image_processor"), dict):
        given = read_settings(file := model / "preprocessor_config.json")
    size = given["size"] if isinstance(given.get("size"), dict) else {}
    settings = defaults | {
        key: size[name]
        for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        for name in (key, edge)
        if size.get(name) is not None
    }
    settings |= {key: value for key, value in given.items() if value is not None}
    if not settings.get("do_rescale", True):
        settings["rescale_factor"] = 1
    if not settings.get("do_normalize", True):
        settings |= {"image_mean": 0, "image_std": 1}
    return file, settings


class ImageProcessor:
    """`config` is the model's, completed by the compiler. `token` stands for a cell of an image."""

    def __init__(self, model: Path, config: dict[str, Any]) -> None:
        if not isinstance(vision := config.get("vision_config"), dict):
            raise InputError(
                f"the model in {model} takes no images, as it has no vision_config that lfc builds"
            )
        self.token: int = config["image_token_id"]
        self.frame = config["vision_start_token_id"], config["vision_end_token_id"]
        self.patch: int = vision["patch_size"]
        self.merge: int = vision["spatial_merge_size"]
        self.is_paddle = config["model_type"] == "paddleocr_vl"
        defaults = DEFAULTS | PADDLE_DEFAULTS if self.is_paddle else DEFAULTS
        file, settings = read_processor(model, defaults)
        frames = vision.get("temporal_patch_size", 1)
        fixed = {"patch_size": self.patch, "merge_size": self.merge, "do_resize": True}
        for key, needed in (fixed | {"temporal_patch_size": frames}).items():
            if settings.get(key, needed) != needed:
                raise InputError(f"{file}: {key} is {settings[key]}, but the model needs {needed}")
        self._settings_file = file

        def numbers(key: str, least: float, most: float, count: int = 1) -> NDArray[np.float64]:
            with suppress(TypeError, ValueError, OverflowError):
                found = np.broadcast_to(np.array(settings[key], float), count)
                if all((least <= found) & (found <= most)):
                    return found
            needed = "a number" if count == 1 else f"{count} numbers, or one,"
            raise InputError(
                f"{file}: {key} is {excerpt(settings[key])}, but must be {needed} "
                f"from {least:g} to {most:g}"
            )

        self.least = int(numbers("min_pixels", 1, MOST_PIXELS)[0])
        self.most = int(numbers("max_pixels", self.least, 2**40)[0])
        self.resample = int(numbers("resample", 0, 5)[0])
        mean, spread = numbers("image_mean", -1e6, 1e6, 3), numbers("image_std", 1e-6, 1e6, 3)
        self.colors = [*(numbers("rescale_factor", 1e-6, 1e6) / spread), *(-mean / spread)]

    def written(self, tokenizer: Tokenizer) -> str:
        """What stands for an image in a prompt's text."""
        ids = (self.frame[0], self.token, self.frame[1])
        texts = [
            tokenizer.id_to_token(n) if isinstance(n, int) and 0 <= n < 2**32 else None for n in ids
        ]
        if texts[1] is None:
            raise InputError(f"image_token_id is {self.token}, which the model's tokenizer lacks")
        return "".join(text or "" for text in texts)

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The nearest with whole cells, and an area within the processor's limits."""
        cell = self.patch * self.merge
        if self.is_paddle and height < cell:
            height, width = cell, round(width * cell / height)
        if self.is_paddle and width < cell:
            height, width = round(height * cell / width), cell
        if max(height, width) > MOST_ASPECT * min(height, width):
            raise ValueError(f"one side is over {MOST_ASPECT} times the other")
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > self.most:
            shrink = math.sqrt(height * width / self.most)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif rows * columns * cell**2 < self.least:
            growth = math.sqrt(self.least / (height * width))
            rows, columns = (math.ceil(side * growth / cell) for side in (height, width))
        return rows * cell, columns * cell

    def read_pixels(self, content: bytes) -> NDArray[np.uint8]:
        """[height, width, 3], turned upright as transformers' load_image does. That would make
        a 16-bit scan all white, and ink on a transparent ground all black."""
        from PIL import Image as pillow
        from PIL import ImageOps

        with warnings.catch_warnings(action="ignore"):
            with pillow.open(io.BytesIO(content)) as file:
                upright = ImageOps.exif_transpose(file)
            if upright.mode.startswith("I;16"):
                upright = pillow.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            elif upright.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16")
            elif upright.has_transparency_data:
                paper = pillow.new("RGBA", upright.size, "white")
                upright = pillow.alpha_composite(paper, upright.convert("RGBA"))
            upright = upright.convert("RGB")
        height, width = self.size_for(upright.height, upright.width)
        return np.asarray(upright.resize((width, height), self.resample))

    def load(
        self, source: Source, on_read: Callable[[Path, bytes | None], None] = lambda *_: None
    ) -> Image:
        """`on_read` is given a file with the bytes that were read from it, if it gave any."""
        if not self._settings_file.exists():
            raise InputError(
                f"there is no {self._settings_file}, which says how the model's images are sized "
                "and scaled; copy it from the model that this one was made from"
            )
        name = f"the image {source}" if isinstance(source, Path) else "an image within the record"
        content = None
        try:
            content = source.read_bytes() if isinstance(source, Path) else source
            pixels = self.read_pixels(content)
        except FileNotFoundError as error:
            raise RecordError(f"{name} is missing; check its path") from error
        except ImportError:
            raise
        except Exception as error:  # each of Pillow's decoders has errors of its own
            is_unknown = "cannot identify" in str(error)
            reason = "it is in no format that Pillow reads" if is_unknown else error
            raise RecordError(f"{name} cannot be used: {reason}") from error
        finally:
            if isinstance(source, Path):
                on_read(source, content)
        rows, columns = (side // self.patch for side in pixels.shape[:2])
        side = (self.merge, self.patch)
        cells = pixels.reshape(rows // self.merge, *side, columns // self.merge, *side, 3)
        header = HEADER.pack(rows, columns, self.patch, self.merge, *self.colors)
        stored = header + cells.transpose(0, 3, 1, 4, 6, 2, 5).tobytes()
        return Image(name, rows * columns, rows * columns // self.merge**2, stored)

    def repeats(self, ids: NDArray[np.int32], images: list[Image]) -> NDArray[np.int64]:
        """How often each token comes, once an image's one token has become one for each cell."""
        places = np.flatnonzero(ids == self.token)
        if len(places) != len(images):
            raise RecordError(
                f"it has {counted(len(images), 'image')}, but its text has "
                f"{counted(len(places), 'image token')} (id {self.token}); the chat template must "
                "write one for each image, and no message may spell it out"
            )
        counts = np.ones(len(ids), np.int64)
        counts[places] = [image.tokens for image in images]
        return counts


def check_budget(images: list[Image], budget: int | None, setting: str) -> None:
    needed = sum(image.patches for image in images)
    if budget is not None and needed > budget:
        which = f"{images[0].name} has" if len(images) == 1 else f"its {len(images)} images have"
        raise RecordError(
            f"{which} {needed:,} patches, but {setting} is {budget:,}; raise that, or lower "
            "max_pixels in the model's preprocessor_config.json"
        )
