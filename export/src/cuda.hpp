// Owned CUDA resources, and checked calls. This has never run on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "spec.hpp"

namespace toolkit::host::cuda {

void require(cudaError_t result, const char* action);

// The current GPU. It fails without a driver, where TensorRT would crash.
int current_device();
Platform describe(int device);

// Makes a GPU current in this thread, for as long as it lives.
class OnDevice {
public:
    explicit OnDevice(int device);
    OnDevice(const OnDevice&) = delete;
    OnDevice& operator=(const OnDevice&) = delete;
    ~OnDevice();

private:
    int device_, before_ = 0;
};

template <auto Free>
struct Freeing {
    template <class T>
    void operator()(T* resource) const {
        Free(resource);
    }
};

template <class Handle, auto Free>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Freeing<Free>>;

using Memory = Owned<float*, cudaFree>;
using Pinned = Owned<float*, cudaFreeHost>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Memory memory(size_t bytes);
Pinned pinned(size_t values);
Stream stream();
Event event();

void copy(float* target, const float* source, size_t values, cudaStream_t stream);

// Refuses memory that `device` would not be able to read.
void check_on_device(const void* pointer, int device);

// Finds NaN and infinity on a stream. It first proves that it tells good values from bad.
class FiniteCheck {
public:
    explicit FiniteCheck(cudaStream_t stream);
    void enqueue(const float* values, size_t count);
    // Waits for the stream. Were all values finite since the last call?
    bool passed();

private:
    cudaStream_t stream_;
    Owned<cudaLibrary_t, cudaLibraryUnload> library_;
    cudaKernel_t kernel_ = nullptr;
    Pinned flag_;
};

}  // namespace toolkit::host::cuda
