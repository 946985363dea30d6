#include "model.hpp"

#include <algorithm>
#include <cmath>

#include "fail.hpp"

namespace toolkit::host {
namespace {

constexpr int kMostThreads = 1024;
// What a model without a unit sees as 0 and 1 in a probe.
constexpr float kBlackHu = -1024, kWhiteHu = 1400;

std::unique_ptr<Backend> open_backend(const Artifact& artifact, const Options& options) {
    const Spec& spec = artifact.spec;
    if (options.device == (spec.engine ? TOOLKIT_DEVICE_CPU : TOOLKIT_DEVICE_CUDA)) {
        fail(TOOLKIT_UNAVAILABLE, spec.name, " cannot run on ", spec.engine ? "a CPU" : "a GPU",
             " in this host.\nExport ", spec.engine ? "an .onnx file" : "an .engine", " for that.");
    }
#ifdef TOOLKIT_WITH_TENSORRT
    if (spec.engine) return open_tensorrt(artifact);
#endif
#ifdef TOOLKIT_WITH_ONNXRUNTIME
    if (!spec.engine) return open_onnxruntime(artifact, options.threads);
#endif
    fail(TOOLKIT_UNAVAILABLE, spec.name, " needs ", spec.engine ? "TensorRT" : "ONNX Runtime",
         ", but this host was built only with ", TOOLKIT_BACKENDS, ".\nBuild it again with ",
         spec.engine ? "TENSORRT_ROOT" : "ONNXRUNTIME_ROOT", " set.");
}

std::vector<float> probe_input(const Spec& spec, const Probe& probe) {
    std::vector<float> pixels(pixel_count(probe.shape));
    const auto width = static_cast<size_t>(probe.shape.width);
    for (size_t i = 0; i < pixels.size(); ++i) {
        const float hu =
            probe.tile[i / width % kProbeHeight * kProbeWidth + i % width % kProbeWidth];
        const float share = std::clamp((hu - kBlackHu) / (kWhiteHu - kBlackHu), 0.f, 1.f);
        pixels[i] = spec.unit.empty() ? share : hu;
    }
    return pixels;
}

}  // namespace

std::shared_ptr<const Loaded> open_model(const std::filesystem::path& path,
                                         const Options& options) {
    if (options.device < TOOLKIT_DEVICE_OF_FILE || options.device > TOOLKIT_DEVICE_CUDA ||
        options.threads < 0 || options.threads > kMostThreads) {
        fail(TOOLKIT_BAD_ARGUMENT, "Device ", options.device, " with ", options.threads,
             " threads means nothing.\nStart from zeroed options, and take at most ", kMostThreads,
             " threads.");
    }
    const Artifact artifact = read_artifact(path);
    const auto model = std::make_shared<Loaded>();
    model->spec = artifact.spec;
    model->backend = open_backend(artifact, options);
    model->runtime = model->backend->describe();
    if (model->spec.probe) check_probe(model);
    return model;
}

void check_probe(const std::shared_ptr<const Loaded>& model) {
    const Spec& spec = model->spec;
    const Probe& probe = spec.probe.value();
    std::vector<float> pixels = probe_input(spec, probe);
    Runner(model).run(pixels.data(), pixels.data(), probe.shape);

    double sum = 0, squares = 0, largest = 0;
    for (size_t i = 0; i < probe.expected.size(); ++i) {
        const float found = pixels[i * (pixels.size() - 1) / (probe.expected.size() - 1)];
        const double error = double{found} - probe.expected[i];
        sum += error;
        squares += error * error;
        largest = std::max(largest, std::abs(error));
    }
    const double rms = std::sqrt(squares / kProbeSamples), bias = sum / kProbeSamples;
    const Budget& limit = spec.limits;
    if (rms <= limit.rms && largest <= limit.max && std::abs(bias) <= limit.bias) return;
    const std::string unit = spec.unit.empty() ? "of the range" : spec.unit;
    fail(TOOLKIT_BAD_RESULT, spec.name, " failed verification on its stored probe, on ",
         model->runtime, ": it gives errors up to ", largest, " ", unit, " (RMS ", rms, ", bias ",
         bias, "), and the limit is ", limit.max, " (RMS ", limit.rms, ", bias ", limit.bias,
         ").\nDo not use it here. Export it again on this machine, or in fp32.");
}

}  // namespace toolkit::host
