// NumPy's .npy files, as far as toolkit-run needs them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace npy {

// In C order.
struct Array {
    std::vector<int64_t> shape;
    std::vector<float> values;
};

// Takes float32, float64, int16 and uint16, with 2 to 4 axes.
Array read(const std::filesystem::path& path);

void refuse_existing(const std::filesystem::path& path);

// The file appears whole or not at all, and never replaces another.
void write(const Array& array, const std::filesystem::path& path);

}  // namespace npy
