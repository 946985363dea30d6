#include "cuda.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "fail.hpp"
#include "finite_ptx.hpp"

namespace toolkit::host::cuda {
namespace {

constexpr unsigned kThreads = 256;

}  // namespace

void require(cudaError_t result, const char* action) {
    if (result == cudaSuccess) return;
    cudaGetLastError();
    fail(result == cudaErrorMemoryAllocation ? TOOLKIT_OUT_OF_MEMORY : TOOLKIT_FAILED,
         "CUDA could not ", action, ": ", cudaGetErrorString(result),
         ".\nCheck the GPU's free memory with nvidia-smi.");
}

int current_device() {
    int count = 0, device = 0;
    if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess || !count) {
        fail(TOOLKIT_UNAVAILABLE, "There is no usable NVIDIA driver or GPU (",
             cudaGetErrorString(result), ").\nInstall a driver for CUDA ", CUDART_VERSION / 1000,
             ", or export an .onnx file for the CPU.");
    }
    require(cudaGetDevice(&device), "find the current GPU");
    return device;
}

Platform describe(int device) {
    cudaDeviceProp properties{};
    require(cudaGetDeviceProperties(&properties, device), "describe the GPU");
    Platform platform;
    platform.gpu = properties.name;
    platform.capability = text(properties.major, ".", properties.minor);
    return platform;
}

OnDevice::OnDevice(int device) : device_(device) {
    require(cudaGetDevice(&before_), "find the current GPU");
    require(cudaSetDevice(device), "choose the GPU");
}

OnDevice::~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
}

Memory memory(size_t bytes) {
    void* made = nullptr;
    require(cudaMalloc(&made, bytes), "allocate device memory");
    return Memory(static_cast<float*>(made));
}

Pinned pinned(size_t values) {
    void* made = nullptr;
    require(cudaMallocHost(&made, values * sizeof(float)), "pin memory");
    return Pinned(static_cast<float*>(made));
}

Stream stream() {
    cudaStream_t made = nullptr;
    require(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "create a stream");
    return Stream(made);
}

Event event() {
    cudaEvent_t made = nullptr;
    require(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "create an event");
    return Event(made);
}

void copy(float* target, const float* source, size_t values, cudaStream_t stream) {
    require(cudaMemcpyAsync(target, source, values * sizeof(float), cudaMemcpyDefault, stream),
            "copy pixels");
}

void check_on_device(const void* pointer, int device) {
    cudaPointerAttributes found{};
    require(cudaPointerGetAttributes(&found, pointer), "inspect a pointer");
    const bool here = found.type == cudaMemoryTypeDevice && found.device == device;
    if (!here && found.type != cudaMemoryTypeManaged) {
        fail(TOOLKIT_BAD_ARGUMENT, "A buffer is not on GPU ", device,
             ", which holds the model.\nCopy it there, or call toolkit_run on host memory.");
    }
}

FiniteCheck::FiniteCheck(cudaStream_t stream) : stream_(stream), flag_(pinned(2 + kThreads)) {
    cudaLibrary_t loaded = nullptr;
    require(cudaLibraryLoadData(&loaded, kFinitePtx, nullptr, nullptr, 0, nullptr, nullptr, 0),
            "load the check for NaN");
    library_.reset(loaded);
    require(cudaLibraryGetKernel(&kernel_, loaded, "find_nonfinite"), "find the check for NaN");
    std::fill_n(flag_.get(), 2 + kThreads, 0.f);
    using Limits = std::numeric_limits<float>;
    float* sample = flag_.get() + 1;
    for (const auto& [last, finite] : {std::pair{1.f, true}, std::pair{Limits::quiet_NaN(), false},
                                       std::pair{-Limits::infinity(), false}}) {
        sample[kThreads] = last;
        enqueue(sample, 1 + kThreads);
        if (passed() != finite) {
            fail(TOOLKIT_FAILED, "The check for NaN does not work on this GPU.\nCall toolkit_run.");
        }
    }
}

void FiniteCheck::enqueue(const float* values, size_t count) {
    float* flag = flag_.get();
    void* arguments[] = {&values, &count, &flag};
    const dim3 blocks(static_cast<unsigned>((count + kThreads - 1) / kThreads));
    require(cudaLaunchKernel(kernel_, blocks, dim3(kThreads), arguments, 0, stream_),
            "check for NaN");
}

bool FiniteCheck::passed() {
    require(cudaStreamSynchronize(stream_), "finish the work");
    return std::exchange(*flag_, 0.f) == 0;
}

}  // namespace toolkit::host::cuda
