/* The header is C, and a C program gets codes in the place of exceptions. */
#include "toolkit/toolkit.h"

toolkit_status denoise_from_c(const char* path, float* pixels, int64_t side) {
    const toolkit_shape shape = {1, 1, side, side};
    toolkit_model* model = 0;
    toolkit_context* context = 0;
    toolkit_status status = toolkit_model_open(path, 0, &model);
    if (status == TOOLKIT_OK) status = toolkit_context_open(model, &context);
    toolkit_model_close(model);
    if (status == TOOLKIT_OK) status = toolkit_run(context, pixels, pixels, shape);
    toolkit_context_close(context);
    return status;
}
