// The caller's pixels, to and from float32 in the model's unit.
#pragma once

#include <cstdint>

#include "spec.hpp"

namespace toolkit::host {

bool all_finite(const float* values, size_t count);

// Refuses a slice that the model would pass through or spoil.
void check_slice(const Spec& spec, const float* values, size_t count, size_t number);

// The same arithmetic as toolkit/images, so that both write the same stored values.
class Stored {
public:
    explicit Stored(const Encoding& encoding);
    float decode(uint16_t bits) const;
    uint16_t encode(uint16_t source, float denoised) const;

private:
    int32_t value(uint16_t bits) const;
    bool is_padding(int32_t stored) const;

    Encoding encoding_;
    int32_t lowest_, highest_;
};

}  // namespace toolkit::host
