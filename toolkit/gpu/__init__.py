"""What every GPU runtime shares: CUDA's driver, transfers and the caller's arrays.

None of it has run on a GPU.
"""
