cmake_minimum_required(VERSION 3.18)
project(imlvit_mask CXX)

find_package(onnxruntime CONFIG REQUIRED)
# conda-forge's package keeps the headers below the folder that its CMake target names.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

add_executable(imlvit_mask main.cpp)
target_compile_features(imlvit_mask PRIVATE cxx_std_17)
target_include_directories(imlvit_mask PRIVATE ${ONNXRUNTIME_HEADERS})
# The library may need the newer C++ runtime that is installed beside it.
target_link_directories(imlvit_mask PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
target_link_libraries(imlvit_mask PRIVATE onnxruntime::onnxruntime)
