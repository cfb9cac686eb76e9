find_package(OpenMP REQUIRED GLOBAL)
find_package(hwy 1.0 REQUIRED GLOBAL)
# oneDNN's own package file asks for OpenCL's headers, which its CPU engine does not need.
find_library(FUSELINE_DNNL_LIBRARY dnnl REQUIRED)
find_path(FUSELINE_DNNL_INCLUDE_DIR dnnl.hpp REQUIRED)

fuseline_layer(cpu RECURSE DEPENDS fuseline_passes)
target_include_directories(fuseline_cpu SYSTEM PRIVATE ${FUSELINE_DNNL_INCLUDE_DIR})
target_link_libraries(fuseline_cpu PRIVATE OpenMP::OpenMP_CXX hwy::hwy ${FUSELINE_DNNL_LIBRARY})

# Each kernel file compiles itself once for each instruction set, so it must stay a unit of its own.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cc)
set_source_files_properties(${kernels} PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-fno-strict-aliasing"
  SKIP_UNITY_BUILD_INCLUSION ON)
# A chain of ops must round as the ops alone would.
set_property(SOURCE kernels/elementwise.cc APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
