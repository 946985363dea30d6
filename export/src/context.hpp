// Batches and checks the calls of one thread, on any back end.
#pragma once

#include <memory>
#include <vector>

#include "backend.hpp"

namespace toolkit::host {

struct Loaded {
    Spec spec;
    std::string runtime;
    std::unique_ptr<Backend> backend;
};

class Runner {
public:
    explicit Runner(std::shared_ptr<const Loaded> model) : model_(std::move(model)) {}

    void run(const float* input, float* output, const Shape& shape);
    void run(const uint16_t* input, uint16_t* output, const Shape& shape, const Encoding& encoding);
    void enqueue(const float* input, float* output, const Shape& shape, void* stream);
    void wait();

private:
    template <class Pixel, class Decode, class Encode>
    void denoise(const Pixel* input, Pixel* output, const Shape& shape, Decode decode,
                 Encode encode);
    Worker& worker_for(const Shape& shape);

    std::shared_ptr<const Loaded> model_;
    std::unique_ptr<Worker> worker_;
    Shape batch_{};
};

}  // namespace toolkit::host
