// Opens an artifact on its back end, and proves it there.
#pragma once

#include "context.hpp"

namespace toolkit::host {

std::shared_ptr<const Loaded> open_model(const std::filesystem::path& path, const Options& options);

// Runs the stored input, and compares the stored samples of its right output.
void check_probe(const std::shared_ptr<const Loaded>& model);

}  // namespace toolkit::host
