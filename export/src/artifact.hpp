// Reads an ONNX file or an engine, if it is still the one that was verified.
#pragma once

#include <filesystem>
#include <string>

#include "spec.hpp"

namespace toolkit::host {

struct Artifact {
    Spec spec;
    std::string content;
};

Artifact read_artifact(const std::filesystem::path& path);

}  // namespace toolkit::host
