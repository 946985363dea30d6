// toolkit-run: denoises an .npy file through the public API alone.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <future>
#include <thread>
#include <toolkit/toolkit.hpp>

#ifdef __linux__
#include <sched.h>
#endif

#include "npy.hpp"

namespace {

constexpr const char* kUsage = R"(Usage: toolkit-run MODEL IN.npy OUT.npy [--bench]

  MODEL    An .onnx or .engine file from `toolkit export`
  IN.npy   (H, W), (slices, H, W) or (slices, channels, H, W), in the model's unit
  OUT.npy  A new file: float32 of the same shape
  --bench  Also time the whole input, from host memory to host memory

Back ends: %s
)";
constexpr int64_t kMostLanes = 16, kMostLanePixels = 1 << 22;

using Clock = std::chrono::steady_clock;

double ms_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// A file that was tuned for a CPU is fastest with each core on its own slices. Others need too
// much memory for that.
int64_t lane_count(const toolkit_spec& spec, const toolkit::Shape& shape) {
    if (!std::strstr(spec.json, "\"cache-sized groups\"")) return 1;
    int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
    if (cpu_set_t allowed; !sched_getaffinity(0, sizeof allowed, &allowed)) {
        cores = CPU_COUNT(&allowed);
    }
#endif
    const int64_t fitting = kMostLanePixels / (spec.batch * shape.height * shape.width);
    return std::max<int64_t>(1, std::min({cores, kMostLanes, fitting, shape.slices / spec.batch}));
}

// Each context takes the next batch that is left.
void denoise(std::vector<toolkit::Context>& contexts, int64_t batch, const toolkit::Shape& shape,
             const float* input, float* output) {
    const int64_t area = shape.channels * shape.height * shape.width;
    std::atomic<int64_t> next{0};
    const auto work = [&](toolkit::Context& context) {
        for (int64_t first; (first = next.fetch_add(batch)) < shape.slices;) {
            toolkit::Shape part = shape;
            part.slices = std::min(batch, shape.slices - first);
            try {
                context.run(input + first * area, output + first * area, part);
            } catch (const toolkit::Error& error) {
                next = shape.slices;
                if (!first) throw;
                const std::string where = "Counting from slice " + std::to_string(first) + ": ";
                throw toolkit::Error(error.status(), where + error.what());
            }
        }
    };
    std::vector<std::future<void>> others;
    for (size_t i = 1; i < contexts.size(); ++i) {
        others.push_back(std::async(std::launch::async, work, std::ref(contexts[i])));
    }
    work(contexts[0]);
    for (auto& other : others) other.get();
}

void run(const std::string& model_path, const std::string& in, const std::string& out, bool bench) {
    npy::refuse_existing(out);
    const npy::Array noisy = npy::read(in);
    const std::vector<int64_t>& sizes = noisy.shape;
    const toolkit::Shape shape{sizes.size() > 2 ? sizes[0] : 1, sizes.size() > 3 ? sizes[1] : 1,
                               sizes.end()[-2], sizes.back()};

    const auto opening = Clock::now();
    toolkit::Model model(model_path);
    const int64_t lanes = lane_count(model.spec(), shape);
    if (lanes > 1) model = toolkit::Model(model_path, {TOOLKIT_DEVICE_CPU, 1});
    const double open_ms = ms_since(opening);
    const toolkit_spec spec = model.spec();
    std::vector<toolkit::Context> contexts;
    for (int64_t i = 0; i < lanes; ++i) contexts.emplace_back(model);
    const int64_t step = lanes > 1 ? spec.batch : shape.slices;

    npy::Array clean{sizes, std::vector<float>(noisy.values.size())};
    const auto once = [&] {
        const auto start = Clock::now();
        denoise(contexts, step, shape, noisy.values.data(), clean.values.data());
        return ms_since(start) / static_cast<double>(shape.slices);
    };
    const double first_ms = once();
    npy::write(clean, out);
    std::printf("Wrote %s: %ld slice(s), by %s on %s, in %s.\n", out.c_str(), long{shape.slices},
                spec.network, spec.runtime, spec.precision);
    if (!bench) return;

    std::vector<double> times;
    for (const auto start = Clock::now(); times.size() < 5 || ms_since(start) < 3000;) {
        times.push_back(once());
    }
    std::sort(times.begin(), times.end());
    std::printf(
        "Open %.0f ms. Per slice: first %.3f ms, median %.3f ms, %.3f to %.3f in %zu runs.\n",
        open_ms, first_ms, times[times.size() / 2], times.front(), times.back(), times.size());
}

}  // namespace

int main(int argc, char** argv) {
    std::vector<std::string> paths;
    bool bench = false, help = false, unknown = false;
    for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
        if (word == "--bench")
            bench = true;
        else if (word == "--help" || word == "-h")
            help = true;
        else if (word.rfind("--", 0) == 0)
            unknown = true;
        else
            paths.push_back(word);
    }
    if (help || unknown || paths.size() != 3) {
        std::fprintf(help ? stdout : stderr, kUsage, toolkit_backends());
        return help ? 0 : 2;
    }
    try {
        run(paths[0], paths[1], paths[2], bench);
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "Error: %s\n", error.what());
        return 1;
    }
}
