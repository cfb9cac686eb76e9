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
add_subdirectory(fuzz)

fuseline_tests(graph DEPENDS fuseline_ops)
fuseline_tests(conformance DEPENDS fuseline_test_support)
fuseline_tests(serialization DEPENDS fuseline_test_support fuseline_onnx_schema)
target_compile_definitions(serialization_tests PRIVATE FUSELINE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
fuseline_tests(onnx_suite DEPENDS fuseline_test_support)
target_compile_definitions(onnx_suite_tests PRIVATE
                           FUSELINE_NEWER_ONNX_CASES="${PROJECT_BINARY_DIR}/onnx_node_cases")
fuseline_tests(random DEPENDS fuseline_test_support)
fuseline_tests(tools DEPENDS fuseline_test_support fuseline_dump fuseline_example_models)
add_dependencies(tools_tests fuseline graph-dump)
fuseline_tests(runtime DEPENDS fuseline_test_support fuseline_example_models)
fuseline_tests(backends/cpu DEPENDS fuseline_test_support hwy::hwy OpenMP::OpenMP_CXX)
fuseline_tests(passes DEPENDS fuseline_test_support)
fuseline_tests(records DEPENDS fuseline_test_support fuseline_records)
if(FUSELINE_CUDA)
  fuseline_tests(backends/cuda DEPENDS fuseline_test_support fuseline_example_models)
  target_include_directories(backends_cuda_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  add_subdirectory(stand_in)
endif()

add_test(NAME Records.BranchingOnATracedValuePointsToSelect
         COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
                 ${CMAKE_CURRENT_SOURCE_DIR}/records/branch_on_traced_value.cpp)
set_tests_properties(Records.BranchingOnATracedValuePointsToSelect PROPERTIES
                     PASS_REGULAR_EXPRESSION "use fuseline::records::select")
# The examples check every record against the plain function.
foreach(example find_pattern kv_store)
  add_test(NAME RecordExamples.${example} COMMAND ${example} 1000)
endforeach()
