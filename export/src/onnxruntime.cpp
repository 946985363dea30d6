// ONNX Runtime, on the CPU.
#include <onnxruntime_cxx_api.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "backend.hpp"
#include "fail.hpp"

namespace toolkit::host {
namespace {

// It is read when the runtime starts. Set as the library loads, it races with no other thread.
[[maybe_unused]] const int kTelemetryOff = setenv("ORT_DISABLE_TELEMETRY", "1", 1);

// Left to itself, the runtime pins a thread to each core of the machine, allowed or not.
int allowed_threads() {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
        CPU_COUNT(&allowed) < sysconf(_SC_NPROCESSORS_ONLN)) {
        return CPU_COUNT(&allowed);
    }
#endif
    return 0;
}

class OrtWorker final : public Worker {
public:
    OrtWorker(Ort::Session& session, const Shape& batch) : session_(session), batch_(batch) {}

    float* input(size_t) override { return sized(input_); }
    const float* output(size_t slot) override { return outputs_[slot].data(); }

    void submit(size_t slot) override try {
        const Ort::Value source = tensor(input_);
        Ort::Value target = tensor(outputs_[slot]);
        session_.Run(Ort::RunOptions{nullptr}, &kInput, &source, 1, &kOutput, &target, 1);
    } catch (const Ort::Exception& error) {
        fail(TOOLKIT_FAILED, "ONNX Runtime cannot run the graph at ", batch_.height, "x",
             batch_.width, ": ", error.what(), "\nExport it for that size with --res.");
    }

private:
    float* sized(std::vector<float>& buffer) const {
        buffer.resize(pixel_count(batch_));
        return buffer.data();
    }

    Ort::Value tensor(std::vector<float>& buffer) const {
        const int64_t sizes[] = {batch_.slices, batch_.channels, batch_.height, batch_.width};
        return Ort::Value::CreateTensor(memory_, sized(buffer), pixel_count(batch_), sizes, 4);
    }

    Ort::Session& session_;
    Shape batch_;
    Ort::MemoryInfo memory_ = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    std::vector<float> input_;
    std::array<std::vector<float>, kSlots> outputs_;
};

class OrtBackend final : public Backend {
public:
    OrtBackend(const std::string& graph, int threads) {
        environment_.DisableTelemetryEvents();
        Ort::SessionOptions options;
        options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // What matters is thrown.
        options.SetIntraOpNumThreads(threads ? threads : allowed_threads());
        // Idle threads that spin would take the cores from the rest of the program.
        options.AddConfigEntry("session.force_spinning_stop", "1");
        // The second call would add one block for all tensors to what the first has taken.
        options.DisableMemPattern();
        session_ = Ort::Session(environment_, graph.data(), graph.size(), options);
    }

    std::string describe() const override {
        return text("onnxruntime ", Ort::GetVersionString(), " (cpu)");
    }

    std::unique_ptr<Worker> start(const Shape& batch) override {
        return std::make_unique<OrtWorker>(session_, batch);
    }

private:
    Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR, "toolkit"};
    Ort::Session session_{nullptr};
};

}  // namespace

std::unique_ptr<Backend> open_onnxruntime(const Artifact& artifact, int threads) {
    const Spec& spec = artifact.spec;
    if (!OrtGetApiBase()->GetApi(ORT_API_VERSION)) {
        fail(TOOLKIT_UNAVAILABLE, "This host was built for ONNX Runtime 1.", ORT_API_VERSION,
             ", but ", OrtGetApiBase()->GetVersionString(),
             " was loaded.\nCheck the library path.");
    }
    for (const std::string& precision : spec.precisions) {
        if (precision == "int8") continue;
        fail(TOOLKIT_UNAVAILABLE, spec.name, " has ", precision,
             " layers, which ONNX Runtime does not compute on a CPU.\n"
             "Export it in fp32 or int8, or as an engine.");
    }
    try {
        return std::make_unique<OrtBackend>(artifact.content, threads);
    } catch (const Ort::Exception& error) {
        fail(TOOLKIT_FAILED, "ONNX Runtime ", Ort::GetVersionString(), " cannot load ", spec.name,
             ": ", error.what(), "\nBuild the host with a later release of it.");
    }
}

}  // namespace toolkit::host
