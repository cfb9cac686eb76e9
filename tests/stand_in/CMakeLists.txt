# Libraries that answer to the names of NVIDIA's, for tests that load them before Fuseline looks.
function(fuseline_stand_in target name version)
  add_library(${target} SHARED ${ARGN})
  fuseline_configure(${target})
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version} UNITY_BUILD OFF
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
  add_dependencies(backends_cuda_tests ${target})
endfunction()

fuseline_stand_in(stand_in_driver cuda 1 driver.cc inert_functions.cc)
foreach(major 12 13)
  fuseline_stand_in(broken_nvrtc_${major} nvrtc ${major} inert_functions.cc)
  fuseline_stand_in(broken_cublas_${major} cublasLt ${major} inert_functions.cc)
  set_target_properties(broken_nvrtc_${major} broken_cublas_${major} PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/${major})
endforeach()

# As in NVIDIA's wheel, these lie together off the loader's path.
fuseline_stand_in(wheel_nvrtc nvrtc 12 nvrtc_version.cc)
fuseline_stand_in(wheel_builtins nvrtc-builtins 12.99 nvrtc_version.cc)
set_target_properties(wheel_nvrtc wheel_builtins PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in/wheel)
