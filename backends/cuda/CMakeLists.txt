find_package(Threads REQUIRED)
find_library(FUSELINE_XXHASH xxhash REQUIRED)
find_path(FUSELINE_CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)

fuseline_layer(cuda RECURSE DEPENDS fuseline_passes)

# The headers that kernels include travel inside the library, for NVRTC.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS *.cuh)
list(APPEND kernel_headers ${PROJECT_SOURCE_DIR}/ops/region_bins.h
     ${PROJECT_SOURCE_DIR}/ops/scalar_functions.h)
add_custom_command(
  OUTPUT embedded_headers.cc
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DHEADERS=${kernel_headers}"
          -DOUTPUT=embedded_headers.cc -P ${CMAKE_CURRENT_SOURCE_DIR}/driver/embed_headers.cmake
  DEPENDS ${kernel_headers} driver/embed_headers.cmake
  VERBATIM)
target_sources(fuseline_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cc)

# CUDA's libraries are opened on first use, so only their headers are needed here.
target_include_directories(fuseline_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                           ${FUSELINE_CUDNN_INCLUDE})
set_source_files_properties(driver/shared_library.cc PROPERTIES COMPILE_DEFINITIONS
                            FUSELINE_TOOLKIT_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
target_link_libraries(fuseline_cuda PRIVATE ${FUSELINE_XXHASH} Threads::Threads ${CMAKE_DL_LIBS})
