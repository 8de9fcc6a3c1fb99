# Builds each example whose library is found. Name the libraries' folders in CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.18)
project(imlvit_mask CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(onnxruntime CONFIG QUIET)
if(onnxruntime_FOUND)
  # conda-forge's package keeps the headers below the folder that its CMake target names.
  find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
  add_executable(imlvit_mask onnxruntime_main.cpp)
  target_include_directories(imlvit_mask SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
  # The library may need the newer C++ runtime that is installed beside it.
  target_link_directories(imlvit_mask PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
  target_link_libraries(imlvit_mask PRIVATE onnxruntime::onnxruntime)
else()
  message(STATUS "ONNX Runtime was not found, so imlvit_mask is left out")
endif()

find_path(TENSORRT_HEADERS NvInferRuntime.h)
find_library(TENSORRT_LIBRARY NAMES nvinfer nvinfer_11 nvinfer_10 tensorrt_rtx)
find_package(CUDAToolkit QUIET)
find_package(nlohmann_json 3 QUIET)
if(TENSORRT_HEADERS AND TENSORRT_LIBRARY AND CUDAToolkit_FOUND AND nlohmann_json_FOUND)
  add_executable(imlvit_mask_tensorrt tensorrt_main.cpp)
  target_include_directories(imlvit_mask_tensorrt SYSTEM PRIVATE ${TENSORRT_HEADERS})
  target_link_libraries(imlvit_mask_tensorrt PRIVATE ${TENSORRT_LIBRARY} CUDA::cudart nlohmann_json::nlohmann_json)
else()
  message(STATUS "TensorRT, the CUDA toolkit or nlohmann_json was not found, so imlvit_mask_tensorrt is left out")
endif()

if(NOT TARGET imlvit_mask AND NOT TARGET imlvit_mask_tensorrt)
  message(FATAL_ERROR "There is nothing to build. Add ONNX Runtime's or TensorRT's folder to CMAKE_PREFIX_PATH.")
endif()
