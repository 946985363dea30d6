# Defines sdk::tensorrt and tensorrt_name, from an SDK or the system's packages.
set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}" CACHE PATH "Holds TensorRT's include/ and lib/")
set(TENSORRT_RUNTIME "" CACHE STRING "full, lean or rtx; by default the first that is there")
if(TENSORRT_ROOT)
  set(where PATHS "${TENSORRT_ROOT}" NO_DEFAULT_PATH)
else()
  set(where "")
endif()
find_path(tensorrt_headers NvInferRuntime.h ${where} PATH_SUFFIXES include NO_CACHE)

if(tensorrt_headers)
  file(STRINGS "${tensorrt_headers}/NvInferVersion.h" rtx REGEX "define TRT_MAJOR_RTX")
  file(STRINGS "${tensorrt_headers}/NvInferVersion.h" major REGEX "define TRT_MAJOR_")
  string(REGEX MATCH "[0-9]+" major "${major}")
  # Headers and library must be of one product and one major version.
  set(runtimes full lean)
  if(rtx)
    set(runtimes rtx)
  endif()
  set(library_full nvinfer)
  set(library_lean nvinfer_lean)
  set(library_rtx tensorrt_rtx)
  foreach(runtime IN LISTS runtimes)
    if(NOT tensorrt_library AND (NOT TENSORRT_RUNTIME OR TENSORRT_RUNTIME STREQUAL runtime))
      find_library(tensorrt_library "lib${library_${runtime}}.so.${major}" ${where} NO_CACHE
        PATH_SUFFIXES lib lib64)
      set(tensorrt_name tensorrt_${runtime})
    endif()
  endforeach()
endif()

if(tensorrt_library)
  find_package(CUDAToolkit 12.8 REQUIRED)
  add_library(sdk::tensorrt SHARED IMPORTED)
  set_target_properties(sdk::tensorrt PROPERTIES
    IMPORTED_LOCATION "${tensorrt_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${tensorrt_headers}"
    INTERFACE_LINK_LIBRARIES CUDA::cudart_static)
elseif(TENSORRT_ROOT OR TENSORRT_RUNTIME)
  message(FATAL_ERROR
    "There is no TensorRT ${TENSORRT_RUNTIME} in '${TENSORRT_ROOT}'.\n"
    "Set TENSORRT_ROOT to a folder with include/NvInferRuntime.h and, of the same major version, "
    "libnvinfer, libnvinfer_lean or libtensorrt_rtx in lib/.")
endif()
