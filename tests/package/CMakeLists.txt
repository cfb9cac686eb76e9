# A project that takes Fuseline in as source. FetchContent does so through add_subdirectory.
cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(fuseline SOURCE_DIR ${CHECKOUT})
FetchContent_MakeAvailable(fuseline)
add_subdirectory(${CHECKOUT}/examples examples)
