// What a runtime provides. Everything that two of them share is in context.cpp.
#pragma once

#include <memory>
#include <string>

#include "artifact.hpp"

namespace toolkit::host {

// Runs batches of one shape, for one thread. While one slot is at work the other can be filled.
class Worker {
public:
    static constexpr size_t kSlots = 2;

    virtual ~Worker() = default;
    // Both wait for what the slot last ran.
    virtual float* input(size_t slot) = 0;
    virtual const float* output(size_t slot) = 0;
    virtual void submit(size_t slot) = 0;

    // For device memory.
    virtual void enqueue(const float* /*input*/, float* /*output*/, size_t /*values*/,
                         void* /*stream*/) {}
    // Whether all that was enqueued since the last call is finite.
    virtual bool wait() { return true; }
};

// A loaded model, which outlives its workers.
class Backend {
public:
    virtual ~Backend() = default;
    virtual std::string describe() const = 0;
    virtual std::unique_ptr<Worker> start(const Shape& batch) = 0;
};

// Each exists only in a build that found its SDK.
std::unique_ptr<Backend> open_onnxruntime(const Artifact& artifact, int threads);
std::unique_ptr<Backend> open_tensorrt(const Artifact& artifact);

}  // namespace toolkit::host
