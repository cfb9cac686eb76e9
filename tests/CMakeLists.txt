find_package(GTest REQUIRED)
include(GoogleTest)

# fuseline_tests(FOLDER DEPENDS ...) builds the tests under FOLDER as the program FOLDER_tests.
function(fuseline_tests folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "DEPENDS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  string(REPLACE "/" "_" target ${folder}_tests)
  add_executable(${target} ${sources})
  fuseline_configure(${target})
  # Test bodies are glue; optimising them costs more build time than it saves.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE ${arg_DEPENDS} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST)
endfunction()

add_subdirectory(support)

fuseline_tests(graph DEPENDS fuseline_ops)
fuseline_tests(conformance DEPENDS fuseline_test_support)
fuseline_tests(random DEPENDS fuseline_test_support)
fuseline_tests(tools DEPENDS fuseline_test_support fuseline_example_models)
add_dependencies(tools_tests fuseline graph-dump)
fuseline_tests(backends/session DEPENDS fuseline_test_support fuseline_example_models)
fuseline_tests(backends/cpu DEPENDS fuseline_test_support hwy::hwy)
fuseline_tests(passes DEPENDS fuseline_test_support)
if(FUSELINE_CUDA)
  fuseline_tests(backends/cuda DEPENDS fuseline_test_support)
endif()
