"""Lays the test data out for the quality suites: python arrange_data.py DATA OUTPUT

The committed results come from this layout. L192 is only ever tested on.
"""

import sys
from pathlib import Path

import numpy as np

from toolkit.datasets.discovery import find_cases
from toolkit.datasets.patients import centre

TEST_SLICES, GREY_SIDE = 4, 256
TRAINING = ("L067", "L096", "L143")
# For each modality without a unit: the images to train on, and those to test on.
GREY = {"mri": ("mri/tcga_lihc_haste", "mri/MR_Gd.nii.gz")}
GREY["microscopy"] = ("microscopy/transfluor", "microscopy/human_ht29")


def save(path, **arrays):
    if len(arrays["full"]):
        if path.parent.name == "test":
            spread = np.unique(np.linspace(0, len(arrays["full"]) - 1, TEST_SLICES).round())
            arrays = {key: np.asarray(each)[spread.astype(int)] for key, each in arrays.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)


def has_lung(slices):
    return (centre(slices, 256) < -600).mean((1, 2)) > 0.15


def arrange_ct(data, output):
    for name in (*TRAINING, "L192"):
        file = f"{'train' if name in TRAINING else 'test'}/{name}.npz"
        pairs = np.load(data / "ct_pairs" / f"{name}.npz")
        lung, soft = has_lung(pairs["full"]), np.char.startswith(pairs["kernel"], "B")
        for dataset, chosen in {"abdomen": ~lung, "soft-3mm": soft, "sharp-3mm": ~soft}.items():
            keys = ("low", "full", "pixel_mm")
            save(output / dataset / file, **{key: pairs[key][chosen] for key in keys})
        save(output / "chest" / file, full=pairs["full"][lung], pixel_mm=pairs["pixel_mm"][lung])
        grey = np.interp(centre(pairs["full"][soft], GREY_SIDE), (-1000, 1000), (0, 1))
        save(output / "ct" / file, full=grey)
    scan = np.load(data / "ct_full_dose" / "L096.npz")
    lung = has_lung(scan["full"])
    save(output / "chest/train/L096_scan.npz", **{k: scan[k][lung] for k in ("full", "pixel_mm")})


def greys(path):
    slices = [case.read(i).full for case in find_cases(path, None) for i in range(case.count)]
    slices = [centre(each, GREY_SIDE) for each in slices]
    slices = [each for each in slices if each.mean() > 0.02]
    return [each for each in slices if each.shape == slices[0].shape]


def main(data, output):
    arrange_ct(data, output)
    radiographs = greys(data / "xray")
    sides = {"xray": (radiographs[:-TEST_SLICES], radiographs[-TEST_SLICES:])}
    sides |= {name: [greys(data / place) for place in places] for name, places in GREY.items()}
    for name, (train, test) in sides.items():
        save(output / name / "train/images.npz", full=train)
        save(output / name / "test/images.npz", full=test)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
