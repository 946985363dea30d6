#include "context.hpp"

#include <algorithm>

#include "fail.hpp"
#include "pixels.hpp"

namespace toolkit::host {

void Runner::run(const float* input, float* output, const Shape& shape) {
    denoise(
        input, output, shape, [](float value) { return value; },
        [](float, float denoised) { return denoised; });
}

void Runner::run(const uint16_t* input, uint16_t* output, const Shape& shape,
                 const Encoding& encoding) {
    const Stored stored(encoding);
    denoise(
        input, output, shape, [&](uint16_t bits) { return stored.decode(bits); },
        [&](uint16_t source, float denoised) { return stored.encode(source, denoised); });
}

void Runner::enqueue(const float* input, float* output, const Shape& shape, void* stream) {
    if (!model_->spec.engine) {
        fail(TOOLKIT_UNAVAILABLE, model_->spec.name,
             " runs on the CPU, and takes no device memory.\nOpen an engine, or call toolkit_run.");
    }
    check_shape(model_->spec, shape);
    if (shape.slices) worker_for(shape).enqueue(input, output, pixel_count(shape), stream);
}

void Runner::wait() {
    if (worker_ && !worker_->wait()) {
        fail(TOOLKIT_BAD_RESULT, "A result of ", model_->spec.name,
             " on the GPU holds NaN or infinite values.\nReplace any in the input, for example "
             "with -2000. If it has none, do not use this model on such images.");
    }
}

template <class Pixel, class Decode, class Encode>
void Runner::denoise(const Pixel* input, Pixel* output, const Shape& shape, Decode decode,
                     Encode encode) {
    const Spec& spec = model_->spec;
    check_shape(spec, shape);
    if (!shape.slices) return;
    Worker& worker = worker_for(shape);
    const auto slices = static_cast<size_t>(shape.slices), step = static_cast<size_t>(spec.batch);
    const size_t area = pixel_count(shape) / slices, batches = (slices + step - 1) / step;

    const auto submit = [&](size_t batch) {
        float* staged = worker.input(batch % Worker::kSlots);
        for (size_t i = 0; i < step; ++i, staged += area) {
            // A fixed batch is filled up with copies of the last slice.
            const size_t number = std::min(batch * step + i, slices - 1);
            std::transform(input + number * area, input + (number + 1) * area, staged, decode);
            check_slice(spec, staged, area, number);
        }
        worker.submit(batch % Worker::kSlots);
    };

    // The caller's memory is not written until the last slice has passed.
    std::vector<Pixel> held((batches - 1) * step * area);
    submit(0);
    for (size_t batch = 0; batch < batches; ++batch) {
        const bool last = batch + 1 == batches;
        if (!last) submit(batch + 1);
        const float* result = worker.output(batch % Worker::kSlots);
        const size_t first = batch * step, count = std::min(step, slices - first);
        for (size_t i = 0; i < count; ++i) {
            if (all_finite(result + i * area, area)) continue;
            fail(TOOLKIT_BAD_RESULT, spec.name, " gave NaN or infinite values for slice ",
                 first + i,
                 ".\nDo not use this model on such images; check its weights and range.");
        }
        const Pixel* source = input + first * area;
        Pixel* target = (last ? output : held.data()) + first * area;
        std::transform(source, source + count * area, result, target, encode);
    }
    std::copy(held.begin(), held.end(), output);
}

Worker& Runner::worker_for(const Shape& shape) {
    if (!worker_ || shape.height != batch_.height || shape.width != batch_.width) {
        wait();
        worker_.reset();
        batch_ = {model_->spec.batch, shape.channels, shape.height, shape.width};
        worker_ = model_->backend->start(batch_);
    }
    return *worker_;
}

}  // namespace toolkit::host
