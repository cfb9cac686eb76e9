fuseline_layer(test_support DEPENDS fuseline_conformance GTest::gtest)
target_compile_options(fuseline_test_support PRIVATE -O0)
target_compile_definitions(fuseline_test_support PRIVATE FUSELINE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
