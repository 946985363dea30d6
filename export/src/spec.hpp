// The parts of a Spec that a host needs. See docs/formats.md.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "toolkit/toolkit.hpp"

namespace toolkit::host {

constexpr const char* kInput = "image";
constexpr const char* kOutput = "denoised";
constexpr float kPaddingBelow = -1400;
constexpr int64_t kProbeHeight = 61, kProbeWidth = 67, kProbeSamples = 8191;

struct Budget {
    double rms, max, bias;
};

struct Probe {
    Shape shape;
    std::vector<int16_t> tile;
    std::vector<float> expected;
};

// What built an engine, or what is here to run it. Unknown parts are empty.
struct Platform {
    std::string library, version, gpu, capability;
    bool lean = false;
};

struct Spec {
    std::string name, json;
    std::string network, unit, precision;
    double low = 0, high = 0;
    int64_t channels = 0, height = 0, width = 0, min_side = 0, max_side = 0, batch = 0;
    std::set<std::string> precisions;  // Besides fp32.
    Budget limits{};
    std::string asked_precision;  // The options that gave it.
    std::string sha256;           // Of the plan, or else of the graph.
    std::optional<Platform> engine;
    std::optional<Probe> probe;
};

// `origin` names the file that holds `json`, and `name` the model.
Spec parse_spec(std::string_view json, const std::string& origin, const std::string& name);

void check_shape(const Spec& spec, const Shape& shape);

// Refuses a plan that was made for another TensorRT or another kind of GPU.
void check_engine(const Spec& spec, const Platform& here);

std::string rebuild_step(const Spec& spec);

inline size_t pixel_count(const Shape& shape) {
    return static_cast<size_t>(shape.slices * shape.channels * shape.height * shape.width);
}

}  // namespace toolkit::host
