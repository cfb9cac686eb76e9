fuseline_layer(backends DEPENDS fuseline_passes)
target_sources(fuseline_backends PRIVATE reference/backend.cc)
if(TARGET fuseline_serialization)
  target_link_libraries(fuseline_backends PUBLIC fuseline_serialization)
endif()

file(GLOB backend_lists CONFIGURE_DEPENDS */CMakeLists.txt)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
  add_subdirectory(cpu)
  target_link_libraries(fuseline_backends PUBLIC fuseline_cpu)
  set_property(SOURCE device.cc APPEND PROPERTY COMPILE_DEFINITIONS FUSELINE_HAS_CPU)
endif()

add_subdirectory(no_cuda)
if(FUSELINE_CUDA)
  add_subdirectory(cuda)
endif()
target_link_libraries(fuseline_backends PUBLIC
                      $<IF:$<BOOL:${FUSELINE_CUDA}>,fuseline_cuda,fuseline_no_cuda>)
