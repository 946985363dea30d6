// TensorRT 10.16 and 11, full or lean, and TensorRT-RTX. This has never run on a GPU.
#include <NvInferRuntime.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "backend.hpp"
#include "cuda.hpp"
#include "fail.hpp"

namespace toolkit::host {
namespace {

#ifdef TRT_MAJOR_RTX
constexpr const char* kLibrary = "tensorrt_rtx";
#else
constexpr const char* kLibrary = "tensorrt";
#endif

class Logger final : public nvinfer1::ILogger {
public:
    // TensorRT keeps the first logger that it is given, and may call it until the process ends.
    static Logger& instance() {
        static Logger* const only = new Logger;
        return *only;
    }

    void log(Severity severity, const char* message) noexcept override {
        const std::lock_guard lock(mutex_);
        if (severity <= Severity::kERROR) error_ = message;
    }

    std::string take_error() {
        const std::lock_guard lock(mutex_);
        return error_.empty() ? "it gave no reason" : std::exchange(error_, "");
    }

private:
    std::mutex mutex_;
    std::string error_;
};

void require(bool succeeded, const char* action) {
    if (succeeded) return;
    fail(TOOLKIT_FAILED, "TensorRT could not ", action, ": ", Logger::instance().take_error(),
         "\nCheck the GPU's free memory, or rebuild the engine on this machine.");
}

// All work goes through two fixed buffers on one stream, so one CUDA graph serves every call.
class TrtWorker final : public Worker {
public:
    // `device` is current.
    TrtWorker(nvinfer1::ICudaEngine& engine, int device, const Shape& batch)
        : device_(device),
          values_(pixel_count(batch)),
          area_(values_ / static_cast<size_t>(batch.slices)) {
        cuda::require(cudaMemsetAsync(source_.get(), 0, values_ * sizeof(float), stream_.get()),
                      "clear the input");
        create_context(engine);
        bind(batch);
        if (const size_t bytes = context_->updateDeviceMemorySizeForShapes()) {
            scratch_ = cuda::memory(bytes);
            context_->setDeviceMemoryV2(scratch_.get(), static_cast<int64_t>(bytes));
        }
        run_once();
#ifndef TRT_MAJOR_RTX
        capture();
#endif
    }

    ~TrtWorker() override { cudaStreamSynchronize(stream_.get()); }

    float* input(size_t slot) override { return finished(slot).input.get(); }
    const float* output(size_t slot) override { return finished(slot).output.get(); }

    void submit(size_t slot) override {
        const cuda::OnDevice on(device_);
        Slot& staged = slots_[slot].value();
        cuda::copy(source_.get(), staged.input.get(), values_, stream_.get());
        launch();
        cuda::copy(staged.output.get(), target_.get(), values_, stream_.get());
        cuda::require(cudaEventRecord(staged.done.get(), stream_.get()), "record an event");
    }

    void enqueue(const float* input, float* output, size_t values, void* stream) override {
        const cuda::OnDevice on(device_);
        cuda::check_on_device(input, device_);
        cuda::check_on_device(output, device_);
        if (!finite_) finite_.emplace(stream_.get());
        order(static_cast<cudaStream_t>(stream), stream_.get());
        for (size_t start = 0; start < values; start += values_) {
            const size_t count = std::min(values_, values - start);
            cuda::copy(source_.get(), input + start, count, stream_.get());
            for (size_t spare = count; spare < values_; spare += area_) {
                cuda::copy(source_.get() + spare, input + values - area_, area_, stream_.get());
            }
            launch();
            finite_->enqueue(target_.get(), count);
            cuda::copy(output + start, target_.get(), count, stream_.get());
        }
        order(stream_.get(), static_cast<cudaStream_t>(stream));
    }

    bool wait() override { return !finite_ || finite_->passed(); }

private:
    struct Slot {
        cuda::Pinned input, output;
        cuda::Event done;
    };

    // Left to itself, TensorRT takes the memory that the profile's largest shape needs.
    void create_context(nvinfer1::ICudaEngine& engine) {
        using namespace nvinfer1;
        config_.reset(engine.createRuntimeConfig());
        require(config_ != nullptr, "create a runtime configuration");
        config_->setExecutionContextAllocationStrategy(
            ExecutionContextAllocationStrategy::kUSER_MANAGED);
#ifdef TRT_MAJOR_RTX
        // Otherwise the kernels that passed the probe would later be swapped for others.
        config_->setDynamicShapesKernelSpecializationStrategy(
            DynamicShapesKernelSpecializationStrategy::kEAGER);
        // It compiles on first use, and knows when its kernels are ready to capture.
        config_->setCudaGraphStrategy(CudaGraphStrategy::kWHOLE_GRAPH_CAPTURE);
#endif
        context_.reset(engine.createExecutionContext(config_.get()));
        require(context_ != nullptr, "create an execution context");
    }

    void bind(const Shape& batch) {
        const nvinfer1::Dims shape{4, {batch.slices, batch.channels, batch.height, batch.width}};
        require(context_->setInputShape(kInput, shape), "take this shape");
        require(context_->setTensorAddress(kInput, source_.get()), "bind the input");
        require(context_->setTensorAddress(kOutput, target_.get()), "bind the output");
        // A larger output would be written past the end of its buffer.
        const nvinfer1::Dims made = context_->getTensorShape(kOutput);
        require(made.nbDims == 4 && std::equal(shape.d, shape.d + 4, made.d), "keep the shape");
    }

    // An engine that cannot be captured runs the same kernels, launched one by one.
    void capture() {
        cuda::require(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
                      "begin a graph");
        const bool enqueued = context_->enqueueV3(stream_.get());
        cudaGraph_t recorded = nullptr;
        const bool ended = cudaStreamEndCapture(stream_.get(), &recorded) == cudaSuccess;
        const cuda::Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
        cudaGraphExec_t made = nullptr;
        if (enqueued && ended && cudaGraphInstantiate(&made, recorded, 0) == cudaSuccess) {
            graph_.reset(made);
        } else {
            cudaGetLastError();
        }
        run_once();
    }

    void launch() {
        if (graph_) {
            cuda::require(cudaGraphLaunch(graph_.get(), stream_.get()), "run the engine");
        } else {
            require(context_->enqueueV3(stream_.get()), "run the engine");
        }
    }

    void run_once() {
        launch();
        cuda::require(cudaStreamSynchronize(stream_.get()), "run the engine");
    }

    void order(cudaStream_t first, cudaStream_t second) {
        cuda::require(cudaEventRecord(handover_.get(), first), "use the stream");
        cuda::require(cudaStreamWaitEvent(second, handover_.get()), "use the stream");
    }

    Slot& finished(size_t index) {
        const cuda::OnDevice on(device_);
        std::optional<Slot>& slot = slots_[index];
        if (!slot) slot = Slot{cuda::pinned(values_), cuda::pinned(values_), cuda::event()};
        cuda::require(cudaEventSynchronize(slot->done.get()), "run the engine");
        return *slot;
    }

    int device_;
    size_t values_, area_;
    // Released from the last to the first: each may use those above it until its end.
    cuda::Stream stream_ = cuda::stream();
    cuda::Event handover_ = cuda::event();
    cuda::Memory source_ = cuda::memory(values_ * sizeof(float));
    cuda::Memory target_ = cuda::memory(values_ * sizeof(float));
    cuda::Memory scratch_;
    std::array<std::optional<Slot>, kSlots> slots_;
    std::optional<cuda::FiniteCheck> finite_;
    std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
    std::unique_ptr<nvinfer1::IExecutionContext> context_;
    cuda::Graph graph_;
};

class TrtBackend final : public Backend {
public:
    explicit TrtBackend(const Artifact& artifact) {
        here_.library = kLibrary;
        here_.version = text(getInferLibMajorVersion(), ".", getInferLibMinorVersion(), ".",
                             getInferLibPatchVersion(), ".", getInferLibBuildVersion());
        here_.lean = TOOLKIT_TENSORRT_LEAN;
        check_engine(artifact.spec, here_);
        runtime_.reset(nvinfer1::createInferRuntime(Logger::instance()));
        require(runtime_ != nullptr, "start");
        // Our plugin is PTX inside the plan, so there is nothing to register and no host code.
        const std::string& plan = artifact.content;
        engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
        require(engine_ != nullptr, "load the engine");
    }

    std::string describe() const override {
        return text(here_.library, " ", here_.version, " (", here_.gpu, ")");
    }

    std::unique_ptr<Worker> start(const Shape& batch) override {
        const std::lock_guard lock(starting_);
        const cuda::OnDevice on(device_);
        return std::make_unique<TrtWorker>(*engine_, device_, batch);
    }

private:
    int device_ = cuda::current_device();
    Platform here_ = cuda::describe(device_);
    std::mutex starting_;
    std::unique_ptr<nvinfer1::IRuntime> runtime_;
    std::unique_ptr<nvinfer1::ICudaEngine> engine_;
};

}  // namespace

std::unique_ptr<Backend> open_tensorrt(const Artifact& artifact) {
    return std::make_unique<TrtBackend>(artifact);
}

}  // namespace toolkit::host
