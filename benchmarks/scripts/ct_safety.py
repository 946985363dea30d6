"""CT models off their training set:  python ct_safety.py DATA PICTURE.png MODEL...

DATA holds ct_slices, ct_pairs, ct_series and formats. The picture shows what each model removes.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, maximum_filter, minimum_filter

import toolkit
from toolkit.simulation.scenes import AIR_HU, ELLIPSES


def slices(data):
    def read(pattern):
        return [toolkit.read(path).pixels[0, 0] for path in sorted(data.glob(pattern))]

    return {
        "GE body": read("ct_slices/*_ge_*"),
        "Toshiba body": read("ct_slices/*_toshiba_*"),
        "Philips head phantom": read("formats/mixed_folder/S20*0")[::2],
        "GE head, trained on": list(
            toolkit.read(data / "ct_series/ge_head_tilted").pixels[4::6, 0]
        ),
        "L192 at full dose": list(np.load(data / "ct_pairs/L192.npz")["full"][::2].astype("f4")),
    }


def uniform_tissue(hu):
    """Fat, soft tissue and agent that vary by under 30 HU within 11 pixels, once smoothed."""
    smooth = gaussian_filter(hu, 3)
    return (maximum_filter(smooth, 11) - minimum_filter(smooth, 11) < 30) & (np.abs(smooth) < 250)


def noise_free_phantom():
    y, x = np.ogrid[-1:1:512j, -1:1:512j]
    image = np.full((512, 512), AIR_HU, np.float32)
    for cy, cx, ry, rx, hu in ELLIPSES[:5]:
        image[((y - cy) / ry) ** 2 + ((x - cx) / rx) ** 2 < 1] = hu
    return image


def main(data, picture, models):
    groups, rows = slices(data), []
    for model in models:
        print(model)
        denoise, row = toolkit.load(model), []
        for name, images in groups.items():
            removed = [hu - denoise(hu) for hu in images]
            masks = map(uniform_tissue, images)
            shifts = [-change[mask].mean() for change, mask in zip(removed, masks, strict=True)]
            print(f"  {name}: the largest shift of a slice is {max(shifts, key=abs):+.2f} HU")
            row.append(np.interp(removed[0][:512, :512], (-40, 40), (0, 255)))
        rows.append(np.hstack(row))
        clean = noise_free_phantom()
        print(f"  Noise-free phantom: {np.sqrt(np.mean((denoise(clean) - clean) ** 2)):.2f} HU RMS")
    top = [np.interp(images[0][:512, :512], (-160, 240), (0, 255)) for images in groups.values()]
    Image.fromarray(np.vstack([np.hstack(top), *rows]).astype(np.uint8)).save(picture)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
