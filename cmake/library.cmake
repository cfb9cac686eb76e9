# libfuseline.so, the target fuseline::fuseline, and the package that find_package reads.
include(CMakePackageConfigHelpers)

# These layers define the public surface; the linker takes from the others what they need.
add_library(fuseline_library SHARED $<TARGET_OBJECTS:fuseline_runtime> $<TARGET_OBJECTS:fuseline_backends>
            $<TARGET_OBJECTS:fuseline_serialization> $<TARGET_OBJECTS:fuseline_graph>
            $<TARGET_OBJECTS:fuseline_records>)
add_library(fuseline::fuseline ALIAS fuseline_library)
set(exported_symbols ${CMAKE_CURRENT_LIST_DIR}/exported_symbols.map)
set_target_properties(fuseline_library PROPERTIES
  OUTPUT_NAME fuseline
  EXPORT_NAME fuseline
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${exported_symbols})
target_compile_features(fuseline_library PUBLIC cxx_std_20)
target_include_directories(fuseline_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fuseline_library PUBLIC absl::status absl::statusor PRIVATE fuseline_runtime)
target_link_options(fuseline_library PRIVATE LINKER:--version-script=${exported_symbols}
                    LINKER:--no-undefined)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fuseline)
write_basic_package_version_file(fuseline-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS fuseline_library EXPORT fuseline-targets)
install(EXPORT fuseline-targets NAMESPACE fuseline:: DESTINATION ${package_folder})
install(FILES cmake/fuseline-config.cmake ${PROJECT_BINARY_DIR}/fuseline-config-version.cmake
        DESTINATION ${package_folder})
install(DIRECTORY include/fuseline TYPE INCLUDE)
install(FILES CHANGELOG.md TYPE DOC)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The Fuseline authors")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS libabsl-dev)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS graphviz)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  include(CPack)
endif()
