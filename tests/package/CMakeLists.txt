# A project that takes Fuseline in as source. FetchContent does so through add_subdirectory.
cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(fuseline GIT_REPOSITORY file://${CHECKOUT} GIT_TAG ${COMMIT})
FetchContent_MakeAvailable(fuseline)
add_subdirectory(${fuseline_SOURCE_DIR}/examples examples)
