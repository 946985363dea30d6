// Times the host against a bare call of its runtime, in turns:  toolkit-overhead MODEL.onnx RUNS
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <toolkit/toolkit.hpp>

namespace {

constexpr int64_t kSide = 512;

template <class Work>
double time_ms(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const auto taken = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::milli>(taken).count();
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 3 || std::stoi(argv[2]) < 1) {
        throw std::runtime_error("Usage: toolkit-overhead MODEL.onnx RUNS");
    }
    std::vector<float> input(kSide * kSide), output(input.size());
    std::mt19937 random;
    std::normal_distribution<float> tissue(40, 30);
    std::generate(input.begin(), input.end(), [&] { return tissue(random); });
    const std::vector<int16_t> stored(input.begin(), input.end());
    std::vector<int16_t> stored_output(stored.size());

    toolkit::Context context{toolkit::Model(argv[1])};

    const Ort::Env environment;
    Ort::SessionOptions options;
    // Its idle threads would otherwise slow the host's turn.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    Ort::Session session(environment, argv[1], options);
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    const int64_t shape[] = {1, 1, kSide, kSide};
    const auto source = Ort::Value::CreateTensor(memory, input.data(), input.size(), shape, 4);
    auto target = Ort::Value::CreateTensor(memory, output.data(), output.size(), shape, 4);
    const char *in = "image", *out = "denoised";

    std::vector<double> bare, floats, integers;
    for (int run = -2; run < std::stoi(argv[2]); ++run) {
        if (run == 0) bare = floats = integers = {};
        bare.push_back(time_ms([&] { session.Run({}, &in, &source, 1, &out, &target, 1); }));
        floats.push_back(
            time_ms([&] { context.run(input.data(), output.data(), {1, 1, kSide, kSide}); }));
        integers.push_back(time_ms([&] {
            const toolkit::Encoding encoding{1, 0, 1, 16, 1, -2000, -2000};
            context.run(stored.data(), stored_output.data(), {1, 1, kSide, kSide}, encoding);
        }));
    }
    const double base = median(bare);
    std::printf("bare %.3f ms; float32 %.3f ms (%+.1f%%); 16-bit %.3f ms (%+.1f%%)\n", base,
                median(floats), 100 * (median(floats) / base - 1), median(integers),
                100 * (median(integers) / base - 1));
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
