#include "spec.hpp"

#include <openssl/evp.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "fail.hpp"

namespace toolkit::host {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 2;
constexpr int64_t kMostSide = 2048, kMostBatch = 4096, kMostChannels = 1024;
constexpr int64_t kMostBatchValues = int64_t{1} << 28;
constexpr int64_t kMostCallValues = int64_t{1} << 34;
constexpr double kFp32ToleranceHu = 0.05, kSharePerHu = 0.001;

bool has(const Json& object, const char* key) {
    return object.contains(key) && !object.at(key).is_null();
}

std::string optional_text(const Json& object, const char* key) {
    return has(object, key) ? object.at(key).get<std::string>() : "";
}

int64_t count(const Json& value, int64_t most) {
    if (!value.is_number_integer() || value < 1 || value > most) {
        throw std::invalid_argument(text("a size is not a whole number from 1 to ", most));
    }
    return value.get<int64_t>();
}

// Little-endian, like every machine that the runtimes support.
template <class T>
std::vector<T> from_base64(const Json& field, size_t length) {
    const auto& digits = field.get_ref<const std::string&>();
    std::vector<unsigned char> bytes((length * sizeof(T) + 2) / 3 * 3);
    if (digits.size() != bytes.size() / 3 * 4 ||
        EVP_DecodeBlock(bytes.data(), reinterpret_cast<const unsigned char*>(digits.data()),
                        static_cast<int>(digits.size())) != static_cast<int>(bytes.size())) {
        throw std::invalid_argument("its probe is incomplete");
    }
    std::vector<T> values(length);
    std::memcpy(values.data(), bytes.data(), length * sizeof(T));
    return values;
}

Probe parse_probe(const Json& probe) {
    const Json& sizes = probe.at("shape");
    const Shape shape{count(sizes.at(0), kMostBatch), count(sizes.at(1), kMostChannels),
                      count(sizes.at(2), kMostSide), count(sizes.at(3), kMostSide)};
    if (pixel_count(shape) > kMostBatchValues)
        throw std::invalid_argument("its probe is too large");
    return {shape, from_base64<int16_t>(probe.at("tile"), kProbeHeight * kProbeWidth),
            from_base64<float>(probe.at("expected"), kProbeSamples)};
}

void parse_reduction(const Json& reduction, Spec& spec) {
    const Json& budget = reduction.at("budget");
    const Budget asked{budget.at("rms"), budget.at("max"), budget.at("bias")};
    if (spec.precision != "fp32") spec.limits = asked;
    for (const Json& precision : reduction.at("layers")) {
        spec.precisions.insert(precision.get<std::string>());
    }
    const bool timed = has(reduction, "trials") && !reduction.at("trials").empty();
    spec.asked_precision =
        text(" --precision ", timed ? "auto" : spec.precision, " --max-error ", asked.rms);
    if (has(reduction, "probe")) spec.probe = parse_probe(reduction.at("probe"));
}

void parse_fields(const Json& root, Spec& spec) {
    spec.network = root.at("network");
    spec.precision = root.at("precision");
    spec.unit = root.at("unit").is_null() ? "" : root.at("unit").get<std::string>();
    spec.low = root.at("range").at(0);
    spec.high = root.at("range").at(1);
    spec.channels = count(root.at("channels"), kMostChannels);
    spec.min_side = count(root.at("min_side"), kMostSide);
    spec.max_side = count(root.at("max_side"), kMostSide);
    spec.batch = has(root, "batch") ? count(root.at("batch"), kMostBatch) : 1;
    if (has(root, "size")) {
        spec.height = count(root.at("size").at(0), kMostSide);
        spec.width = count(root.at("size").at(1), kMostSide);
    }
    const double tolerance = kFp32ToleranceHu * (spec.unit.empty() ? kSharePerHu : 1);
    spec.limits = {tolerance, tolerance, tolerance};
    spec.sha256 = optional_text(root, "graph_sha256");
    if (has(root, "reduction")) parse_reduction(root.at("reduction"), spec);
    if (has(root, "engine")) {
        const Json& engine = root.at("engine");
        spec.engine =
            Platform{engine.at("library"), engine.at("version"), optional_text(engine, "gpu"),
                     optional_text(engine, "capability"), root.value("lean", false)};
        spec.sha256 = engine.at("plan_sha256");
        spec.probe = parse_probe(engine.at("probe"));
    }
}

std::string shell_word(const std::string& word) {
    std::string quoted = "'";
    bool plain = true;
    for (const char c : word) {
        plain = plain && (std::isalnum(static_cast<unsigned char>(c)) || std::strchr("._-", c));
        quoted += c == '\'' ? "'\\''" : std::string(1, c);
    }
    return plain ? word : quoted + "'";
}

}  // namespace

Spec parse_spec(std::string_view json, const std::string& origin, const std::string& name) {
    Spec spec;
    spec.name = name;
    spec.json = json;
    const auto damaged = [&](const std::exception& error) {
        fail(TOOLKIT_BAD_MODEL, "The Spec in ", origin, " is damaged: ", error.what(),
             ".\nCopy or export the model again.");
    };
    try {
        const Json root = Json::parse(json);
        if (const int64_t version = count(root.at("version"), INT32_MAX);
            version > kFormatVersion) {
            fail(TOOLKIT_BAD_MODEL, origin, " has format version ", version,
                 ", but this host reads up to ", kFormatVersion, ".\nUpgrade the host library.");
        }
        parse_fields(root, spec);
    } catch (const Json::exception& error) {
        damaged(error);
    } catch (const std::invalid_argument& error) {
        damaged(error);
    }
    return spec;
}

void check_shape(const Spec& spec, const Shape& shape) {
    const auto [slices, channels, height, width] = shape;
    if (channels != spec.channels) {
        fail(TOOLKIT_BAD_SIZE, spec.name, " takes ", spec.channels, " channel(s), not ", channels,
             ".\nGive the shape as slices, channels, height, width.");
    }
    if (spec.height && (height != spec.height || width != spec.width)) {
        fail(TOOLKIT_BAD_SIZE, spec.name, " was built for ", spec.height, "x", spec.width,
             ", but the image is ", height, "x", width,
             ".\nExport it again from its checkpoint with --res ", height, "x", width,
             ", or without --res to take any size.");
    }
    const auto [shorter, longer] = std::minmax(height, width);
    if (shorter < spec.min_side || longer > spec.max_side) {
        fail(TOOLKIT_BAD_SIZE, spec.name, " takes sides from ", spec.min_side, " to ",
             spec.max_side, " pixels, not ", height, "x", width, ".\n",
             shorter < spec.min_side              ? "Pad the image."
             : spec.engine && longer <= kMostSide ? "Export it again with that --res."
                                                  : "Crop the image.");
    }
    const int64_t most = kMostCallValues / (channels * height * width);
    if (slices < 0 || slices > most) {
        fail(TOOLKIT_BAD_SIZE, "A call takes 0 to ", most, " slices of this size, not ", slices,
             ".\nCheck the shape, or split the call.");
    }
}

void check_engine(const Spec& spec, const Platform& here) {
    const Platform& built = spec.engine.value();
    if (built.library != here.library || built.version != here.version) {
        fail(TOOLKIT_BAD_MODEL, spec.name, " was built with ", built.library, " ", built.version,
             ", but ", here.library, " ", here.version, " is installed.\n", rebuild_step(spec));
    }
    if (!built.capability.empty() && built.capability != here.capability) {
        fail(TOOLKIT_BAD_MODEL, spec.name, " was built for compute capability ", built.capability,
             " (", built.gpu, "), but this GPU has ", here.capability, " (", here.gpu, ").\n",
             rebuild_step(spec));
    }
    if (here.lean && !built.lean) {
        fail(TOOLKIT_BAD_MODEL, spec.name,
             " needs the full TensorRT, but this host has the lean runtime.\n", rebuild_step(spec),
             " --lean");
    }
}

std::string rebuild_step(const Spec& spec) {
    return text(
        "To rebuild it here, move it and its .json away, then run: toolkit export MODEL -o ",
        shell_word(spec.name), spec.height ? text(" --res ", spec.height, "x", spec.width) : "",
        spec.batch > 1 ? text(" --batch ", spec.batch) : "", spec.asked_precision,
        spec.engine && spec.engine->lean ? " --lean" : "");
}

}  // namespace toolkit::host
