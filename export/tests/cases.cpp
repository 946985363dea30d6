// What only a caller of the library can test. test_cpp_host.py makes the files, and runs
//   toolkit-test CASE ARGUMENT...
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <future>
#include <map>
#include <random>

#include "model.hpp"

extern "C" toolkit_status denoise_from_c(const char* path, float* pixels, int64_t side);

#define EXPECT(condition) \
    if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

namespace {

using namespace toolkit;
using Arguments = std::vector<std::string>;

std::vector<float> noise(const Shape& shape, unsigned seed = 0) {
    std::vector<float> pixels(host::pixel_count(shape));
    std::mt19937 random(seed);
    for (float& pixel : pixels) pixel = static_cast<float>(random() % 200);
    return pixels;
}

std::vector<float> denoised(Context& context, std::vector<float> pixels, const Shape& shape) {
    context.run(pixels.data(), pixels.data(), shape);
    return pixels;
}

bool says(const char* words) { return std::strstr(toolkit_last_error(), words); }

bool fails(toolkit_status status, const char* words, const std::function<void()>& work) {
    try {
        work();
    } catch (const Error& error) {
        return error.status() == status && std::strstr(error.what(), words);
    }
    return false;
}

// Prints the status and the message.
void open(const Arguments& arguments) {
    toolkit_model* model = nullptr;
    const toolkit_status status = toolkit_model_open(arguments.at(0).c_str(), nullptr, &model);
    EXPECT((status == TOOLKIT_OK) == (model != nullptr));
    std::printf("%d %s", status, toolkit_last_error());
    toolkit_model_close(model);
}

void spec(const Arguments& arguments) {
    const Model model(arguments.at(0));
    const toolkit_spec found = model.spec();
    EXPECT(found.device == TOOLKIT_DEVICE_CPU && std::strstr(found.runtime, "onnxruntime"));
    std::printf("%s %s %s %g %g %ld %ld %ld %ld %ld %ld\n%s", found.network, found.unit,
                found.precision, found.low, found.high, found.channels, found.height, found.width,
                found.min_side, found.max_side, found.batch, found.json);
}

void nulls(const Arguments& arguments) {
    const char* path = arguments.at(0).c_str();
    const Model model(path);
    const Shape shape{1, 1, 16, 16};
    const Encoding encoding{1, 0, 1, 16, 0, 0, 0};
    float pixels[256] = {};
    toolkit_model* opened = nullptr;
    toolkit_context* context = nullptr;
    toolkit_spec found;
    const auto refused = [](toolkit_status status, const char* name) {
        return status == TOOLKIT_BAD_ARGUMENT && says(name) && says("is null");
    };
    EXPECT(refused(toolkit_model_open(nullptr, nullptr, &opened), "`path`"));
    EXPECT(refused(toolkit_model_open(path, nullptr, nullptr), "`model`"));
    EXPECT(refused(toolkit_model_spec(nullptr, &found), "`model`"));
    EXPECT(refused(toolkit_model_spec(model.handle(), nullptr), "`spec`"));
    EXPECT(refused(toolkit_context_open(nullptr, &context), "`model`"));
    EXPECT(refused(toolkit_context_open(model.handle(), nullptr), "`context`"));
    check(toolkit_context_open(model.handle(), &context));
    EXPECT(refused(toolkit_run(nullptr, pixels, pixels, shape), "`context`"));
    EXPECT(refused(toolkit_run(context, nullptr, pixels, shape), "`input`"));
    EXPECT(refused(toolkit_run(context, pixels, nullptr, shape), "`output`"));
    EXPECT(refused(toolkit_run_stored(nullptr, pixels, pixels, shape, &encoding), "`context`"));
    EXPECT(refused(toolkit_run_stored(context, nullptr, pixels, shape, &encoding), "`input`"));
    EXPECT(refused(toolkit_run_stored(context, pixels, nullptr, shape, &encoding), "`output`"));
    EXPECT(refused(toolkit_run_stored(context, pixels, pixels, shape, nullptr), "`encoding`"));
    EXPECT(refused(toolkit_enqueue(nullptr, pixels, pixels, shape, nullptr), "`context`"));
    EXPECT(refused(toolkit_enqueue(context, nullptr, pixels, shape, nullptr), "`input`"));
    EXPECT(refused(toolkit_wait(nullptr), "`context`"));
    toolkit_context_close(context);
    toolkit_context_close(nullptr);
    toolkit_model_close(nullptr);
}

void bad_arguments(const Arguments& arguments) {
    const std::string& path = arguments.at(0);
    EXPECT(fails(TOOLKIT_BAD_ARGUMENT, "Device 7", [&] { Model(path, {7, 0}); }));
    EXPECT(fails(TOOLKIT_BAD_ARGUMENT, "-1 threads", [&] { Model(path, {0, -1}); }));
    EXPECT(fails(TOOLKIT_UNAVAILABLE, "a GPU", [&] { Model(path, {TOOLKIT_DEVICE_CUDA, 0}); }));
    Context context{Model(path)};
    float pixels[256] = {};
    int16_t stored[256] = {};
    const Shape shape{1, 1, 16, 16};
    EXPECT(fails(TOOLKIT_UNAVAILABLE, "no device memory",
                 [&] { context.enqueue(pixels, pixels, shape, nullptr); }));
    for (const Encoding& encoding :
         {Encoding{}, Encoding{NAN, 0, 0, 12, 0, 0, 0}, Encoding{1, 0, 0, 17, 0, 0, 0}}) {
        EXPECT(fails(TOOLKIT_BAD_ARGUMENT, "describe no pixels",
                     [&] { context.run(stored, stored, shape, encoding); }));
    }
}

// No pixel is touched, so one is enough.
void sizes(const Arguments& arguments) {
    Context any{Model(arguments.at(0))}, fixed{Model(arguments.at(1))};
    float pixel = 0;
    const auto refuses = [&](Context& context, const Shape& shape, const char* words) {
        return fails(TOOLKIT_BAD_SIZE, words, [&] { context.run(&pixel, &pixel, shape); });
    };
    EXPECT(refuses(fixed, {1, 1, 56, 40}, "built for 40x56, but the image is 56x40"));
    EXPECT(refuses(any, {1, 3, 32, 32}, "1 channel(s), not 3"));
    EXPECT(refuses(any, {1, 1, 15, 32}, "Pad the image"));
    EXPECT(refuses(any, {1, 1, -32, 32}, "not -32x32"));
    EXPECT(refuses(any, {1, 1, INT64_MAX, INT64_MAX}, "Crop the image"));
    EXPECT(refuses(any, {-1, 1, 32, 32}, "not -1"));
    EXPECT(refuses(any, {INT64_MAX, 1, 32, 32}, "split the call"));
    any.run(&pixel, &pixel, {0, 1, 32, 32});
}

// The model fails on a pixel of 2048.5 HU.
void not_finite(const Arguments& arguments) {
    Context context{Model(arguments.at(0))};
    const Shape shape{5, 1, 16, 16};
    std::vector<float> pixels = noise(shape), output(pixels.size(), 7);
    const std::vector<float> untouched = output;
    const auto run = [&] { context.run(pixels.data(), output.data(), shape); };
    pixels.back() = 2048.5;
    EXPECT(fails(TOOLKIT_BAD_RESULT, "NaN or infinite values for slice 4", run));
    pixels.back() = 0;
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
        pixels[3 * 256] = bad;
        EXPECT(fails(TOOLKIT_BAD_PIXELS, "Slice 3 of the input", run));
    }
    EXPECT(output == untouched);
    pixels[3 * 256] = 0;
    run();
    EXPECT(output == pixels);
}

void threads(const Arguments& arguments) {
    const Model model(arguments.at(0));
    const auto work = [&](unsigned seed) {
        Context context(model);
        std::vector<std::vector<float>> results;
        for (int64_t round = 0; round < 6; ++round) {
            const Shape shape{1 + round % 3, 1, 24 + 8 * seed, 33 + round % 2};
            results.push_back(denoised(context, noise(shape, seed), shape));
            // Each thread reads its own message.
            const int64_t channels = 2 + seed;
            EXPECT(fails(TOOLKIT_BAD_SIZE, ("not " + std::to_string(channels)).c_str(),
                         [&] { denoised(context, {0}, {1, channels, 32, 32}); }));
        }
        return results;
    };
    std::vector<std::future<std::vector<std::vector<float>>>> together;
    for (unsigned seed = 0; seed < 4; ++seed) {
        together.push_back(std::async(std::launch::async, work, seed));
    }
    for (auto& thread : together) thread.wait();
    for (unsigned seed = 0; seed < 4; ++seed) EXPECT(together[seed].get() == work(seed));
}

void from_c(const Arguments& arguments) {
    const Shape shape{1, 1, 32, 32};
    Context context{Model(arguments.at(0))};
    std::vector<float> pixels = noise(shape);
    EXPECT(denoise_from_c(arguments.at(0).c_str(), pixels.data(), 32) == TOOLKIT_OK);
    EXPECT(pixels != noise(shape) && pixels == denoised(context, noise(shape), shape));
    EXPECT(denoise_from_c("missing.onnx", pixels.data(), 32) == TOOLKIT_BAD_MODEL);
}

// MODEL SIDE SLOPE INTERCEPT SIGNED BITS LOW HIGH, from the standard input to the standard output.
void stored(const Arguments& arguments) {
    const auto number = [&](size_t i) { return std::stoi(arguments.at(i)); };
    const Shape shape{1, 1, number(1), number(1)};
    const Encoding encoding{std::stod(arguments.at(2)),
                            std::stod(arguments.at(3)),
                            number(4),
                            number(5),
                            1,
                            number(6),
                            number(7)};
    std::vector<uint16_t> pixels(host::pixel_count(shape));
    EXPECT(std::fread(pixels.data(), 2, pixels.size(), stdin) == pixels.size());
    Context(Model(arguments.at(0))).run(pixels.data(), pixels.data(), shape, encoding);
    std::fwrite(pixels.data(), 2, pixels.size(), stdout);
}

// ENGINE LIBRARY VERSION GPU CAPABILITY lean|full: prints what such a machine would say.
void engine_on(const Arguments& arguments) try {
    const host::Platform here{arguments.at(1), arguments.at(2), arguments.at(3), arguments.at(4),
                              arguments.at(5) == "lean"};
    host::check_engine(host::read_artifact(arguments.at(0)).spec, here);
} catch (const Error& error) {
    std::printf("%d %s", error.status(), error.what());
}

// ENGINE ONNX: the engine's probe, answered by an ONNX file in its place.
void probe_on(const Arguments& arguments) try {
    const auto model = std::make_shared<host::Loaded>();
    model->spec = host::read_artifact(arguments.at(0)).spec;
    model->backend = host::open_onnxruntime(host::read_artifact(arguments.at(1)), 1);
    host::check_probe(model);
} catch (const Error& error) {
    std::printf("%d %s", error.status(), error.what());
}

}  // namespace

int main(int argc, char** argv) try {
    const std::map<std::string, void (*)(const Arguments&)> cases{
        {"open", open},         {"spec", spec},          {"nulls", nulls},
        {"sizes", sizes},       {"threads", threads},    {"bad_arguments", bad_arguments},
        {"from_c", from_c},     {"stored", stored},      {"not_finite", not_finite},
        {"probe_on", probe_on}, {"engine_on", engine_on}};
    EXPECT(argc > 1);
    cases.at(argv[1])({argv + 2, argv + argc});
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
