#include "npy.hpp"

#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <regex>
#include <stdexcept>
#include <string>

namespace npy {
namespace {

namespace fs = std::filesystem;

const std::string kMagic("\x93NUMPY\x01\x00", 8);
constexpr size_t kMostHeader = 1024;

[[noreturn]] void refuse(const fs::path& path, const std::string& cause) {
    throw std::runtime_error(path.string() + " " + cause +
                             ".\nSave float32 of shape (slices, H, W) with numpy.save.");
}

template <class T>
std::vector<float> read_values(std::ifstream& file, const fs::path& path, const Array& array) {
    const uintmax_t bytes = fs::file_size(path) - static_cast<uintmax_t>(file.tellg());
    double claimed = sizeof(T);
    for (const int64_t size : array.shape) claimed *= static_cast<double>(size);
    if (claimed != static_cast<double>(bytes)) refuse(path, "is not as long as its header says");
    std::vector<T> values(bytes / sizeof(T));
    if (!file.read(reinterpret_cast<char*>(values.data()), std::streamsize(bytes))) {
        refuse(path, "cannot be read");
    }
    if constexpr (std::is_same_v<T, float>) {
        return values;
    } else {
        return {values.begin(), values.end()};
    }
}

// numpy.save keeps a transposed array as it lies in memory.
std::vector<float> from_fortran_order(const Array& array) {
    std::vector<float> values(array.values.size());
    for (size_t i = 0; i < values.size(); ++i) {
        size_t rest = i, place = 0;
        for (const int64_t length : array.shape) {
            place = place * size_t(length) + rest % size_t(length);
            rest /= size_t(length);
        }
        values[place] = array.values[i];
    }
    return values;
}

}  // namespace

Array read(const fs::path& path) {
    if (!fs::is_regular_file(path)) {
        throw std::runtime_error("There is no file " + path.string() + ".\nCheck the path.");
    }
    std::ifstream file(path, std::ios::binary);
    std::string start(kMagic.size() + 2, '\0');
    file.read(start.data(), std::streamsize(start.size()));
    std::string header(uint8_t(start[8]) + 256u * uint8_t(start[9]), '\0');
    file.read(header.data(), std::streamsize(header.size()));
    const std::regex layout(
        R"(^\{'descr': '([^']+)', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\))");
    std::smatch found;
    if (!file || start.substr(0, kMagic.size()) != kMagic || header.size() > kMostHeader ||
        !std::regex_search(header, found, layout)) {
        refuse(path, "is not an .npy file of numbers");
    }
    Array array;
    std::istringstream sizes(found[3]);
    for (int64_t size; sizes >> size; sizes.ignore()) array.shape.push_back(size);
    if (array.shape.size() < 2 || array.shape.size() > 4) {
        refuse(path, "has the shape (" + found[3].str() + ")");
    }
    const std::string type = found[1];
    if (type == "<f4")
        array.values = read_values<float>(file, path, array);
    else if (type == "<f8")
        array.values = read_values<double>(file, path, array);
    else if (type == "<i2")
        array.values = read_values<int16_t>(file, path, array);
    else if (type == "<u2")
        array.values = read_values<uint16_t>(file, path, array);
    else
        refuse(path, "holds the type " + type);
    if (array.values.empty()) refuse(path, "holds no pixels");
    if (found[2] == "True") array.values = from_fortran_order(array);
    return array;
}

void refuse_existing(const fs::path& path) {
    if (fs::exists(fs::symlink_status(path))) {
        throw std::runtime_error(path.string() +
                                 " already exists.\nChoose another output, or remove it first.");
    }
}

void write(const Array& array, const fs::path& path) {
    std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
    for (const int64_t size : array.shape) header += std::to_string(size) + ", ";
    header += "), }";
    header.resize(192 - kMagic.size() - 3, ' ');  // The values start at a multiple of 64.
    header += '\n';

    const fs::path draft = path.parent_path() / (".toolkit-partial-" + std::to_string(getpid()));
    std::ofstream file(draft, std::ios::binary);
    file << kMagic << char(header.size()) << '\0' << header;
    file.write(reinterpret_cast<const char*>(array.values.data()),
               std::streamsize(array.values.size() * sizeof(float)));
    file.close();
    // Claims the name, so that of two racing runs one fails.
    if (std::FILE* claim = file ? std::fopen(path.c_str(), "wx") : nullptr) {
        std::fclose(claim);
        fs::rename(draft, path);
        return;
    }
    std::remove(draft.c_str());
    refuse_existing(path);
    throw std::runtime_error("Cannot write " + path.string() +
                             ".\nCheck that its folder exists and has space.");
}

}  // namespace npy
