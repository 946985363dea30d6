#include "pixels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "fail.hpp"

namespace toolkit::host {

// By its bits, so that the check survives a parent project's -ffast-math.
bool all_finite(const float* values, size_t count) {
    constexpr uint32_t kExponent = 0x7f800000;
    uint32_t found = 0;
    for (size_t i = 0; i < count; ++i) {
        uint32_t bits;
        std::memcpy(&bits, values + i, sizeof bits);
        found |= (bits & kExponent) == kExponent;
    }
    return !found;
}

void check_slice(const Spec& spec, const float* values, size_t count, size_t number) {
    if (!all_finite(values, count)) {
        fail(TOOLKIT_BAD_PIXELS, "Slice ", number, " of the input holds NaN or infinite values.\n",
             "Replace them, for example with -2000, which counts as padding.");
    }
    if (!spec.unit.empty()) return;
    // Values beyond the range pass through, so 0 to 255 would come back as it went in.
    const auto beyond = std::count_if(values, values + count, [&](float value) {
        return value > spec.high + 1 || (value < spec.low - 1 && value >= kPaddingBelow);
    });
    if (100 * static_cast<size_t>(beyond) > count) {
        const auto [low, high] = std::minmax_element(values, values + count);
        fail(TOOLKIT_BAD_PIXELS, spec.name, " takes values from 0 to 1, but slice ", number,
             " goes from ", *low, " to ", *high, ".\nScale it first.");
    }
}

Stored::Stored(const Encoding& encoding) : encoding_(encoding) {
    const int32_t bits = encoding.bits_stored;
    const auto rescale = static_cast<float>(encoding.slope + encoding.intercept);
    if (encoding.slope == 0 || !all_finite(&rescale, 1) || bits < 1 || bits > 16) {
        fail(TOOLKIT_BAD_ARGUMENT, "A slope of ", encoding.slope, " and an intercept of ",
             encoding.intercept, " in ", bits, " bits describe no pixels.\n",
             "Copy RescaleSlope, RescaleIntercept and BitsStored from the header.");
    }
    lowest_ = encoding.is_signed ? -(1 << (bits - 1)) : 0;
    highest_ = lowest_ + (1 << bits) - 1;
    // Scanners often store a negative padding value under the unsigned VR.
    const auto as_stored = [&](int32_t end) -> int32_t {
        return encoding.is_signed ? int32_t{int16_t(end)} : int32_t{uint16_t(end)};
    };
    const int32_t one = as_stored(encoding.padding_low), other = as_stored(encoding.padding_high);
    encoding_.padding_low = std::min(one, other);
    encoding_.padding_high = std::max(one, other);
}

float Stored::decode(uint16_t bits) const {
    const int32_t stored = value(bits);
    if (is_padding(stored)) return 2 * kPaddingBelow;
    return static_cast<float>(stored * encoding_.slope + encoding_.intercept);
}

uint16_t Stored::encode(uint16_t source, float denoised) const {
    const int32_t before = value(source);
    if (is_padding(before)) return source;
    const double change = std::nearbyint((denoised - decode(source)) / encoding_.slope);
    auto after = static_cast<int32_t>(std::clamp<double>(before + change, lowest_, highest_));
    if (is_padding(after)) {
        const bool above = before > encoding_.padding_high;
        after = above ? encoding_.padding_high + 1 : encoding_.padding_low - 1;
    }
    return static_cast<uint16_t>(after);
}

int32_t Stored::value(uint16_t bits) const {
    const int32_t span = highest_ - lowest_ + 1, masked = bits & (span - 1);
    return masked > highest_ ? masked - span : masked;
}

bool Stored::is_padding(int32_t stored) const {
    return encoding_.has_padding && stored >= encoding_.padding_low &&
           stored <= encoding_.padding_high;
}

}  // namespace toolkit::host
