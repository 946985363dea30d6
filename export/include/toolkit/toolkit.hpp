// toolkit.h with owned handles, and exceptions in the place of codes.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "toolkit/toolkit.h"

namespace toolkit {

using Shape = toolkit_shape;
using Encoding = toolkit_encoding;
using Options = toolkit_options;

class Error : public std::runtime_error {
public:
    Error(toolkit_status status, const std::string& message)
        : std::runtime_error(message), status_(status) {}
    toolkit_status status() const noexcept { return status_; }

private:
    toolkit_status status_;
};

inline void check(toolkit_status status) {
    if (status != TOOLKIT_OK) throw Error(status, toolkit_last_error());
}

// Threads may share it, each through its own Context.
class Model {
public:
    explicit Model(const std::string& path, const Options& options = {}) {
        toolkit_model* opened = nullptr;
        check(toolkit_model_open(path.c_str(), &options, &opened));
        handle_.reset(opened);
    }

    toolkit_spec spec() const {
        toolkit_spec found{};
        check(toolkit_model_spec(handle(), &found));
        return found;
    }

    const toolkit_model* handle() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<toolkit_model, void (*)(toolkit_model*)> handle_{nullptr, toolkit_model_close};
};

// It may outlive its Model.
class Context {
public:
    explicit Context(const Model& model) {
        toolkit_context* opened = nullptr;
        check(toolkit_context_open(model.handle(), &opened));
        handle_.reset(opened);
    }

    void run(const float* input, float* output, const Shape& shape) {
        check(toolkit_run(handle_.get(), input, output, shape));
    }

    // `encoding.is_signed` decides how the bits are read, whichever type holds them.
    void run(const int16_t* input, int16_t* output, const Shape& shape, const Encoding& encoding) {
        check(toolkit_run_stored(handle_.get(), input, output, shape, &encoding));
    }

    void run(const uint16_t* input, uint16_t* output, const Shape& shape,
             const Encoding& encoding) {
        check(toolkit_run_stored(handle_.get(), input, output, shape, &encoding));
    }

    void enqueue(const float* input, float* output, const Shape& shape, void* stream) {
        check(toolkit_enqueue(handle_.get(), input, output, shape, stream));
    }

    void wait() { check(toolkit_wait(handle_.get())); }

private:
    std::unique_ptr<toolkit_context, void (*)(toolkit_context*)> handle_{nullptr,
                                                                         toolkit_context_close};
};

}  // namespace toolkit
