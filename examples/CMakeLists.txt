# A project of its own, against an installed Fuseline or one that a parent project has added.
cmake_minimum_required(VERSION 3.25)
project(fuseline_examples LANGUAGES CXX)

if(NOT TARGET fuseline::fuseline)
  find_package(fuseline 0.1 REQUIRED)
endif()

add_executable(triangle-example triangle.cc models.cc)
target_link_libraries(triangle-example PRIVATE fuseline::fuseline)

add_executable(streaming-example streaming.cc)
target_link_libraries(streaming-example PRIVATE fuseline::fuseline)

add_executable(denoise denoise/main.cc)
target_link_libraries(denoise PRIVATE fuseline::fuseline)

foreach(example find_pattern kv_store)
  add_executable(${example} ${example}/main.cc)
  target_link_libraries(${example} PRIVATE fuseline::fuseline)
endforeach()
