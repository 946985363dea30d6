# Defines sdk::onnxruntime from Microsoft's archive, conda-forge's package or the system's.
set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "Holds ONNX Runtime's include/ and lib/")
if(ONNXRUNTIME_ROOT)
  set(where PATHS "${ONNXRUNTIME_ROOT}" NO_DEFAULT_PATH)
else()
  set(where "")
endif()
find_path(onnxruntime_headers onnxruntime_cxx_api.h ${where} NO_CACHE
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session
                onnxruntime onnxruntime/core/session)
find_library(onnxruntime_library NAMES onnxruntime libonnxruntime.so.1 ${where} NO_CACHE
  PATH_SUFFIXES lib lib64)

if(onnxruntime_headers AND onnxruntime_library)
  add_library(sdk::onnxruntime SHARED IMPORTED)
  set_target_properties(sdk::onnxruntime PROPERTIES
    IMPORTED_LOCATION "${onnxruntime_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${onnxruntime_headers}")
  # conda-forge's build needs the libstdc++ beside it, which a program must load before the system's.
  cmake_path(REPLACE_FILENAME onnxruntime_library ../conda-meta OUTPUT_VARIABLE conda)
  cmake_path(REPLACE_FILENAME onnxruntime_library libstdc++.so.6 OUTPUT_VARIABLE beside)
  if(EXISTS "${conda}" AND EXISTS "${beside}")
    set(onnxruntime_cxx_library "${beside}")
  endif()
elseif(ONNXRUNTIME_ROOT)
  message(FATAL_ERROR
    "${ONNXRUNTIME_ROOT} lacks include/onnxruntime_cxx_api.h or lib/libonnxruntime.so.\n"
    "Set ONNXRUNTIME_ROOT to an unpacked C++ release.")
endif()
