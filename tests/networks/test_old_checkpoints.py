import argparse

import numpy as np
import pytest
import torch

from toolkit import ToolkitError
from toolkit.networks.loading import checkpoint


def save(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_a_checkpoint_from_before_pytorch_1_6_gives_its_tensors(tmp_path):
    whole = torch.randn(4, 6)
    tensors = torch.nn.BatchNorm2d(3).state_dict() | {"view": whole.T[1:], "whole": whole}
    tensors |= {"half": whole.bfloat16(), "parameter": torch.nn.Parameter(whole + 1)}
    beside = {"psnr": np.float64(30), "options": argparse.Namespace(width=3)}
    stored = checkpoint.read(save({"model": tensors} | beside, tmp_path / "old.pth"))
    torch.testing.assert_close(dict(stored.tensors), dict(tensors), rtol=0, atol=0)


def test_code_and_a_cut_file_are_refused(tmp_path):
    with pytest.raises(ToolkitError, match=r"it needs .*print"):
        checkpoint.read(
            save({"model": {"weight": torch.ones(8)}, "call": print}, tmp_path / "c.pth")
        )
    with pytest.raises(ToolkitError, match="no state dict"):
        checkpoint.read(save(torch.nn.Conv2d(1, 1, 1), tmp_path / "module.pth"))
    path = save({"weight": torch.ones(8)}, tmp_path / "cut.pth")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ToolkitError, match="ends early"):
        checkpoint.read(path)
