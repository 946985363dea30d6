"""The OME-XML in a TIFF file: each page's channel, and the files that it points at."""

import math
import uuid
from pathlib import Path
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from toolkit.errors import ToolkitError


def parse(page: Any) -> minidom.Document | None:
    try:
        return minidom.parseString(page.description) if page.is_ome else None
    except ExpatError:  # No reader of OME can follow it either.
        return None


def frame_channels(document: minidom.Document, path: Path, pages: int) -> list[int]:
    """A number for each page, which differs from channel to channel and from image to image."""
    found, first_channel = [0] * pages, 0
    for pixels in _named(document, "Pixels"):
        order = pixels.getAttribute("DimensionOrder")[2:]
        sizes = {axis: max(_number(pixels, f"Size{axis}", 1), 1) for axis in "ZCT"}
        samples = max(
            (_number(c, "SamplesPerPixel", 1) for c in _named(pixels, "Channel")), default=1
        )
        sizes["C"] = max(sizes["C"] // max(samples, 1), 1)
        strides = {a: math.prod(sizes[b] for b in order.partition(a)[0]) for a in "ZCT"}
        for data in _named(pixels, "TiffData"):
            if all(_is_own(each, document, path) for each in _named(data, "UUID")):
                plane = sum(_number(data, f"First{axis}", 0) * strides[axis] for axis in "ZCT")
                start = _number(data, "IFD", 0)
                count = _number(data, "PlaneCount", 1 if data.hasAttribute("IFD") else pages)
                for page in range(start, min(start + count, pages)):
                    found[page] = (
                        first_channel + (plane + page - start) // strides["C"] % sizes["C"]
                    )
        first_channel += sizes["C"]
    return found


def renewed(document: minidom.Document, source: Path, target: Path, change: str) -> str | None:
    """The XML for the new file `target`, unless the old one is right for it too.

    Each file of a set gets the UUID that the others will expect, which follows from `change`.
    """
    root: Any = document.documentElement
    links, elsewhere = _named(document, "UUID"), _named(document, "BinaryOnly")
    others = [link for link in links if not _is_own(link, document, source)]
    if (others or elsewhere) and target.name != source.name:
        raise ToolkitError(
            f"{source} is one file of an OME-TIFF set, and its copy would point at the noisy "
            "others.\nGive the folder that holds them all."
        )
    # A companion file is not an image, so the user takes it along as it is.
    if any(each.getAttribute("MetadataFile").lower().endswith(".ome") for each in elsewhere):
        return None

    def new(old: str) -> str:
        return uuid.uuid5(uuid.NAMESPACE_URL, f"{old.strip()} {change}").urn

    for link in links:
        if not others:
            link.parentNode.removeChild(link)  # Without a link, pixels are in the same file.
        elif link.firstChild is not None:
            link.firstChild.data = new(link.firstChild.data)
    holders = [each for each in (root, *elsewhere) if each.hasAttribute("UUID")]
    for holder in holders:
        holder.setAttribute("UUID", new(holder.getAttribute("UUID")))
    return document.toxml("UTF-8").decode() if links or holders else None


def _is_own(link: Any, document: minidom.Document, path: Path) -> bool:
    root: Any = document.documentElement
    named = link.firstChild is not None and link.firstChild.data.strip()
    if root.hasAttribute("UUID"):
        return bool(named == root.getAttribute("UUID"))
    return link.getAttribute("FileName") in ("", path.name)


def _named(parent: Any, name: str) -> list[Any]:
    return list(parent.getElementsByTagNameNS("*", name))


def _number(element: Any, attribute: str, default: int) -> int:
    return int(element.getAttribute(attribute) or default)
