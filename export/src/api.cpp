// The C ABI: checks pointers, and turns every exception into a code and a message.
#include <cstdio>

#include "fail.hpp"
#include "model.hpp"

using namespace toolkit::host;

struct toolkit_model {
    std::shared_ptr<const Loaded> loaded;
};

struct toolkit_context {
    Runner runner;
};

namespace {

// Fixed, so that reporting a lack of memory takes none.
thread_local char last_error[8192];

toolkit_status report(toolkit_status status, const char* message) noexcept {
    std::snprintf(last_error, sizeof last_error, "%s", message);
    return status;
}

template <class Work>
toolkit_status guarded(Work work) noexcept {
    try {
        work();
        return TOOLKIT_OK;
    } catch (const toolkit::Error& error) {
        return report(error.status(), error.what());
    } catch (const std::bad_alloc&) {
        return report(TOOLKIT_OUT_OF_MEMORY, "Memory ran out.\nGive fewer slices in one call.");
    } catch (const std::exception& error) {
        return report(TOOLKIT_FAILED, error.what());
    } catch (...) {
        return report(TOOLKIT_FAILED, "The runtime failed, and gave no reason.");
    }
}

template <class T>
T* given(T* pointer, const char* name) {
    if (!pointer) fail(TOOLKIT_BAD_ARGUMENT, "`", name, "` is null.\nPass a valid pointer.");
    return pointer;
}

}  // namespace

const char* toolkit_last_error() { return last_error; }

const char* toolkit_backends() { return TOOLKIT_BACKENDS; }

toolkit_status toolkit_model_open(const char* path, const toolkit_options* options,
                                  toolkit_model** model) {
    return guarded([&] {
        *given(model, "model") = nullptr;
        const toolkit_options chosen = options ? *options : toolkit_options{};
        *model = new toolkit_model{open_model(given(path, "path"), chosen)};
    });
}

toolkit_status toolkit_model_spec(const toolkit_model* model, toolkit_spec* spec) {
    return guarded([&] {
        const Loaded& loaded = *given(model, "model")->loaded;
        const Spec& own = loaded.spec;
        *given(spec, "spec") = {own.network.c_str(),
                                own.unit.c_str(),
                                own.precision.c_str(),
                                loaded.runtime.c_str(),
                                own.json.c_str(),
                                own.low,
                                own.high,
                                own.channels,
                                own.height,
                                own.width,
                                own.min_side,
                                own.max_side,
                                own.batch,
                                own.engine ? TOOLKIT_DEVICE_CUDA : TOOLKIT_DEVICE_CPU};
    });
}

void toolkit_model_close(toolkit_model* model) { delete model; }

toolkit_status toolkit_context_open(const toolkit_model* model, toolkit_context** context) {
    return guarded([&] {
        *given(context, "context") = nullptr;
        *context = new toolkit_context{Runner(given(model, "model")->loaded)};
    });
}

void toolkit_context_close(toolkit_context* context) { delete context; }

toolkit_status toolkit_run(toolkit_context* context, const float* input, float* output,
                           toolkit_shape shape) {
    return guarded([&] {
        given(context, "context")
            ->runner.run(given(input, "input"), given(output, "output"), shape);
    });
}

toolkit_status toolkit_run_stored(toolkit_context* context, const void* input, void* output,
                                  toolkit_shape shape, const toolkit_encoding* encoding) {
    return guarded([&] {
        Runner& runner = given(context, "context")->runner;
        runner.run(static_cast<const uint16_t*>(given(input, "input")),
                   static_cast<uint16_t*>(given(output, "output")), shape,
                   *given(encoding, "encoding"));
    });
}

toolkit_status toolkit_enqueue(toolkit_context* context, const float* input, float* output,
                               toolkit_shape shape, void* stream) {
    return guarded([&] {
        Runner& runner = given(context, "context")->runner;
        runner.enqueue(given(input, "input"), given(output, "output"), shape, stream);
    });
}

toolkit_status toolkit_wait(toolkit_context* context) {
    return guarded([&] { given(context, "context")->runner.wait(); });
}
