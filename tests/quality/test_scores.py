import numpy as np
import pytest
from skimage import metrics

import toolkit
from toolkit.quality.metrics import score
from toolkit.simulation.scenes import phantom


@pytest.mark.parametrize("window", [(-300, 300), (0, 80), (-1000, 1000)])
def test_scores_equal_scikit_images(window):
    image, truth = phantom((2, 1, 61, 90))[:, 0].astype(float)
    a, b, span = image.clip(*window) - window[0], truth.clip(*window) - window[0], np.ptp(window)
    scores = score(image, truth, window)
    assert scores.psnr_db == pytest.approx(metrics.peak_signal_noise_ratio(b, a, data_range=span))
    assert scores.ssim == pytest.approx(metrics.structural_similarity(a, b, data_range=span))
    assert scores.rmse_hu == pytest.approx(metrics.mean_squared_error(a, b) ** 0.5)


@pytest.mark.parametrize(("window", "psnr_db"), [((-160, 240), 32.04), ((-1024, 3072), 52.25)])
def test_the_window_is_the_data_range(tmp_path, identity, window, psnr_db):
    np.savez(tmp_path / "p.npz", low=np.full((2, 16, 16), 10), full=np.zeros((2, 16, 16)))
    rows = toolkit.evaluate(
        identity["model"], tmp_path, window=window, range=identity["range"], runtime="torch"
    )
    assert [(row.patient, row.slices) for row in rows] == [("p", 2)] * 2
    assert [round(row.scores.psnr_db, 2) for row in rows] == [psnr_db] * 2
