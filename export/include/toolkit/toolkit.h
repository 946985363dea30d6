/* Runs a denoiser that `toolkit export` wrote. See docs/host.md.
 *
 * Ownership: you own every buffer and stream that you pass, and each handle until you close it.
 * A context keeps its model alive, so handles can be closed in any order.
 *
 * Threads: any number may share a model. A context serves one thread at a time.
 */
#ifndef TOOLKIT_H
#define TOOLKIT_H

#include <stdint.h>

#if defined(__GNUC__)
#define TOOLKIT_API __attribute__((visibility("default")))
#else
#define TOOLKIT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct toolkit_model toolkit_model;
typedef struct toolkit_context toolkit_context;

typedef int32_t toolkit_status;
enum {
    TOOLKIT_OK = 0,
    TOOLKIT_BAD_ARGUMENT = 1, /* A null pointer, or a value that means nothing. */
    TOOLKIT_BAD_MODEL = 2,    /* Missing, damaged, altered, or built for another machine. */
    TOOLKIT_BAD_SIZE = 3,     /* The model does not take this shape. */
    TOOLKIT_BAD_PIXELS = 4,   /* NaN or infinite input, or input on another scale. */
    TOOLKIT_BAD_RESULT = 5,   /* NaN or infinite output, or a failed probe. */
    TOOLKIT_UNAVAILABLE = 6,  /* No such back end, driver, device or arithmetic. */
    TOOLKIT_OUT_OF_MEMORY = 7,
    TOOLKIT_FAILED = 8 /* The runtime reported anything else. */
};

enum {
    TOOLKIT_DEVICE_OF_FILE = 0, /* The CPU for an .onnx file, and CUDA for an .engine. */
    TOOLKIT_DEVICE_CPU = 1,
    TOOLKIT_DEVICE_CUDA = 2 /* The GPU that is current when the model is opened. */
};

/* All zeros are the defaults. What you ask for is used or refused, never replaced. */
typedef struct toolkit_options {
    int32_t device;
    int32_t threads; /* For one call on a CPU; 0 takes those that this process may use. */
} toolkit_options;

/* Pixels are contiguous, with `width` the fastest axis. */
typedef struct toolkit_shape {
    int64_t slices, channels, height, width;
} toolkit_shape;

/* How 16-bit pixels are stored, as in their DICOM header. Unused high bits are ignored. */
typedef struct toolkit_encoding {
    double slope, intercept; /* value = stored * slope + intercept */
    int32_t is_signed;       /* PixelRepresentation */
    int32_t bits_stored;     /* 1 to 16 */
    int32_t has_padding;     /* If not 0, stored values from low to high are padding. */
    int32_t padding_low, padding_high;
} toolkit_encoding;

/* What a model is and accepts. The strings live as long as its handle. */
typedef struct toolkit_spec {
    const char* network;
    const char* unit;      /* "HU", or "" for values from 0 to 1 */
    const char* precision; /* The lowest of any layer */
    const char* runtime;   /* Its name, version and device */
    const char* json;      /* The whole Spec; see docs/formats.md */
    double low, high;      /* Pixels outside this range come back unchanged. */
    int64_t channels;
    int64_t height, width; /* 0 where any side from min_side to max_side will do */
    int64_t min_side, max_side;
    int64_t batch; /* Slices that run at once. A call may bring any number. */
    int32_t device;
} toolkit_spec;

/* The cause of this thread's latest failure, and the next step. Valid until its next call. */
TOOLKIT_API const char* toolkit_last_error(void);

/* The back ends of this build, such as "onnxruntime tensorrt_lean". */
TOOLKIT_API const char* toolkit_backends(void);

/* Opens and checks an .onnx file, or an .engine beside its .json. `options` may be null. */
TOOLKIT_API toolkit_status toolkit_model_open(const char* path, const toolkit_options* options,
                                              toolkit_model** model);
TOOLKIT_API toolkit_status toolkit_model_spec(const toolkit_model* model, toolkit_spec* spec);
TOOLKIT_API void toolkit_model_close(toolkit_model* model);

/* A context holds the buffers for one height and width, and remakes them when those change. */
TOOLKIT_API toolkit_status toolkit_context_open(const toolkit_model* model,
                                                toolkit_context** context);
TOOLKIT_API void toolkit_context_close(toolkit_context* context);

/* Denoises host memory in the model's unit. `output` may be `input`. A failure leaves it as it
 * was. */
TOOLKIT_API toolkit_status toolkit_run(toolkit_context* context, const float* input, float* output,
                                       toolkit_shape shape);

/* The same for int16_t or uint16_t. Values saturate, padding is kept, and a real pixel never takes
 * its value. */
TOOLKIT_API toolkit_status toolkit_run_stored(toolkit_context* context, const void* input,
                                              void* output, toolkit_shape shape,
                                              const toolkit_encoding* encoding);

/* Queues device memory on `stream`, a cudaStream_t, and returns without waiting. */
TOOLKIT_API toolkit_status toolkit_enqueue(toolkit_context* context, const float* input,
                                           float* output, toolkit_shape shape, void* stream);

/* Waits for all that was queued, and fails if any of it holds NaN. Call it before you trust a
 * result. */
TOOLKIT_API toolkit_status toolkit_wait(toolkit_context* context);

#ifdef __cplusplus
}
#endif
#endif
