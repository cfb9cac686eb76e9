cmake_minimum_required(VERSION 3.25)
project(fuseline VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "An ONNX inference runtime that fuses a model into a few kernels")

find_package(CUDAToolkit 12.4 QUIET)
option(FUSELINE_CUDA "Build the CUDA back end" ${CUDAToolkit_FOUND})
option(FUSELINE_TOOLS "Build the programs" ${PROJECT_IS_TOP_LEVEL})
option(FUSELINE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FUSELINE_FUZZERS "Link the fuzz targets with Clang's libFuzzer" OFF)
option(FUSELINE_PYTHON "Offer the Python extension, which pip builds" OFF)
option(FUSELINE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_package(absl REQUIRED GLOBAL)
include(GNUInstallDirs)
include(cmake/layers.cmake)

add_subdirectory(graph)
add_subdirectory(ops)
add_subdirectory(passes)
add_subdirectory(serialization)
add_subdirectory(backends)
add_subdirectory(records)
include(cmake/library.cmake)

if(FUSELINE_TOOLS OR FUSELINE_TESTS OR FUSELINE_PYTHON)
  add_subdirectory(tools)
endif()

if(FUSELINE_PYTHON)
  add_subdirectory(python)
endif()

if(FUSELINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
