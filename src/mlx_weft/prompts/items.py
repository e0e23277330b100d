"""Opens a request's files as items: the images, pages, frames, clips and sounds that get a span.

An item has a key long before it has pixels, so one that was seen before is never decoded.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL.Image import Image

from mlx_weft.checkpoint import Checkpoint
from mlx_weft.conversation import Conversation, Media, Modality, Part, Text
from mlx_weft.errors import RequestError
from mlx_weft.prompts import narration
from mlx_weft.prompts.adjusting import LOW_DETAIL_PIXELS, VIDEO_KEYS, low_detail_settings
from mlx_weft.prompts.media import images, pdf
from mlx_weft.prompts.media.audio import read_audio
from mlx_weft.prompts.media.sources import Source, Sources
from mlx_weft.prompts.media.video import FrameReader, Timeline, sample_timeline
from mlx_weft.prompts.memo import Memo
from mlx_weft.prompts.processor import Clip, Content
from mlx_weft.settings import MIB, MediaLimits

# All the frames of one clip together. As floats, that is 400 MB.
_CLIP_PIXELS = 2**25
# Audio towers are trained on 30 s, and their processors silently drop the rest.
_SOUND_SECONDS = 30


@dataclass(frozen=True)
class Item:
    kind: Modality
    key: bytes
    read: Callable[[], Content]
    settings: Mapping[str, Any]
    source_bytes: int


@dataclass(frozen=True, eq=False)
class Opened(Media):
    """A part whose file has been opened. It stands for `pieces`: items, and words between them."""

    pieces: tuple[str | Item, ...] = ()


class Opener:
    def __init__(self, checkpoint: Checkpoint, processor: Any, limits: MediaLimits) -> None:
        self._checkpoint = checkpoint
        self._processor = processor
        self._limits = limits
        self._sources = Sources(limits)
        self._lengths: Memo[int] = Memo()
        self._timelines: Memo[Timeline] = Memo(256)

    def open(self, conversation: Conversation, settings: Mapping[str, Any]) -> Conversation:
        self._check(conversation.media)
        sampling = self._sampling(conversation, settings)
        settings = {key: value for key, value in settings.items() if key not in VIDEO_KEYS}
        room = max(self._limits.max_video_bytes, self._limits.max_image_bytes)
        taken = 0

        def opened(part: Part) -> list[Part]:
            nonlocal taken
            if isinstance(part, Text):
                return [part]
            if isinstance(part.source, Image) and part.kind == "image":
                return [self._picture(part, part.source, settings)]
            source = self._sources.open(part)
            if (taken := taken + source.size) > room:
                raise RequestError(
                    f"The request's files together pass {room / MIB:g} MiB. Send fewer, or raise "
                    "--max-video-mb, which is also the limit on their sum."
                )
            if part.kind == "video":
                return [self._video(part, source, *sampling)]
            if part.kind == "audio":
                return [self._audio(part, source)]
            if part.kind == "document":
                return self._document(part, source, settings)
            read = partial(self._read_image, source)
            return [self._image(part, (source.digest,), read, source.size, settings)]

        messages = (
            replace(message, parts=tuple(new for part in message.parts for new in opened(part)))
            for message in conversation.messages
        )
        conversation = replace(conversation, messages=tuple(messages))
        self._check(conversation.media)
        return conversation

    def _check(self, media: list[Media]) -> None:
        if len(media) > (limit := self._limits.max_media_per_request):
            raise RequestError(
                f"The request has {len(media)} images, pages, clips and sounds, and the limit is "
                f"{limit}. Send fewer, or raise --max-media-per-request."
            )
        takes = self._checkpoint.modalities
        for kind in (part.kind for part in media):
            if kind != "document" and kind not in takes:
                raise RequestError(
                    f"This model takes no {kind} input, only {', '.join(['text', *sorted(takes)])}. "
                    f"Leave the {kind} out, or use another model.",
                    "messages",
                )

    def _sampling(
        self, conversation: Conversation, settings: Mapping[str, Any]
    ) -> tuple[float, int]:
        limit = self._limits.max_video_frames
        fps, frames = (1, 64) if self._checkpoint.family.video_as_frames else (2, 128)
        # Gemma 4 would thin out any more frames itself, and lose their times.
        most = getattr(getattr(self._processor, "video_processor", None), "num_frames", None)
        fps = _first(conversation.video_fps, settings.get("fps"), fps)
        frames = _first(
            conversation.video_max_frames, settings.get("max_frames"), min(frames, limit)
        )
        if type(fps) not in (int, float) or not 0 < fps <= 1000:
            raise RequestError("video_fps must be above 0 and at most 1000.", "video_fps")
        if type(frames) is not int or not 1 <= frames <= limit:
            raise RequestError(
                f"video_max_frames must be from 1 to {limit}, the server's --max-video-frames.",
                "video_max_frames",
            )
        return fps, min(frames, most or frames)

    def _read_image(self, source: Source) -> Image:
        return images.read_image(source.read(), self._limits.max_image_pixels)

    def _picture(self, part: Media, picture: Image, settings: Mapping[str, Any]) -> Opened:
        # A copy, because the caller may close or repaint its own before the engine is done.
        image = images.as_shown(picture, self._limits.max_image_pixels).copy()
        name = (hashlib.sha256(image.tobytes()).digest(), image.size)
        return self._image(part, name, lambda: image, 4 * image.width * image.height, settings)

    def _image(
        self,
        part: Media,
        name: tuple[Any, ...],
        read: Callable[[], Image],
        size: int,
        settings: Mapping[str, Any],
    ) -> Opened:
        low = part.low_detail
        if low:
            settings = low_detail_settings(settings, self._processor)

        def picture() -> Image:
            image = images.shrink(read(), LOW_DETAIL_PIXELS) if low else read()
            return images.make_processable(image, shortest_side=8)

        item = Item("image", _key(*name, low, sorted(settings.items())), picture, settings, size)
        return Opened("image", b"", pieces=(item,))

    def _document(self, part: Media, source: Source, settings: Mapping[str, Any]) -> list[Part]:
        read = cache(source.read)
        pages = self._lengths.get(
            (source.digest, "pages"), lambda: pdf.count_pages(read()) if pdf.is_pdf(read()) else 0
        )
        if pages > (limit := self._limits.max_pdf_pages):
            raise RequestError(
                f"The PDF has {pages} pages, and the limit is {limit}. "
                "Send fewer, or raise --max-pdf-pages."
            )
        if not pages:
            if (text := _as_text(read())) is not None:
                return [Text(text)]
            image = partial(self._read_image, source)
            return [self._image(part, (source.digest,), image, source.size, settings)]
        pixels = min(self._limits.max_image_pixels, 16_000_000)
        return [
            self._image(
                part,
                (source.digest, page),
                lambda page=page: pdf.render_page(read(), page, max_pixels=pixels),  # type: ignore[misc]
                source.size // pages,
                settings,
            )
            for page in range(pages)
        ]

    def _video(self, part: Media, source: Source, fps: float, max_frames: int) -> Opened:
        read = cache(source.read)
        timeline = self._timelines.get(
            (source.digest, fps, max_frames),
            lambda: sample_timeline(read(), fps, max_frames, self._limits),
        )
        reader, moments = FrameReader(read, self._limits.max_image_pixels), timeline.moments

        def frame(index: int, pixels: int) -> Image:
            image = reader.frame(
                moments[index], min(pixels, LOW_DETAIL_PIXELS) if part.low_detail else pixels
            )
            if index == len(moments) - 1:
                reader.close()
            return images.make_processable(image, shortest_side=32)

        if not self._checkpoint.family.video_as_frames:

            def clip() -> Clip:
                first = frame(0, pixels := _CLIP_PIXELS // len(moments))
                rest = (frame(i, pixels).resize(first.size) for i in range(1, len(moments)))
                return Clip(np.stack([first, *rest]).transpose(0, 3, 1, 2), timeline)

            key = _key(source.digest, timeline, part.low_detail)
            return Opened("video", b"", pieces=(Item("video", key, clip, {}, source.size),))

        one_tile = {
            "do_image_splitting": False,
            "size": self._processor.image_processor.max_image_size,
        }
        pieces: list[str | Item] = [narration.introduction(len(moments), timeline.duration)]
        for index, moment in enumerate(moments):
            key = _key(source.digest, "frame", moment.stamp, part.low_detail)
            picture = partial(frame, index, _CLIP_PIXELS)
            pieces.append(narration.caption(moment.index / timeline.frame_rate))
            pieces.append(Item("image", key, picture, one_tile, source.size // len(moments)))
        return Opened("video", b"", pieces=(*pieces, narration.ENDING))

    def _audio(self, part: Media, source: Source) -> Opened:
        rate = getattr(getattr(self._processor, "feature_extractor", None), "sampling_rate", 16000)
        samples = cache(lambda: read_audio(source.read(), rate, self._limits))
        length = self._lengths.get((source.digest, "samples"), lambda: len(samples()))
        count = math.ceil(length / (_SOUND_SECONDS * rate))

        def window(index: int) -> np.ndarray:
            sound = np.array_split(samples(), count)[index]
            return np.pad(sound, (0, max(0, rate // 10 - len(sound))))  # a click fills no frame

        size = (source.size + 4 * length) // count
        items = (
            Item("audio", _key(source.digest, "sound", i), partial(window, i), {}, size)
            for i in range(count)
        )
        return Opened("audio", b"", pieces=tuple(items))


def _key(*facts: Any) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()


def _first(*choices: Any) -> Any:
    return next(choice for choice in choices if choice is not None)


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
