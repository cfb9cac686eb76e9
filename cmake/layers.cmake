# Settings that every target of the project shares.
function(fuseline_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                         -Wno-sign-compare $<$<BOOL:${FUSELINE_WERROR}>:-Werror>)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # A unity build takes each target whole, so that a clash of names never depends on batching.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# fuseline_layer(NAME [RECURSE] DEPENDS ...) makes the current folder the library fuseline_NAME.
function(fuseline_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "RECURSE" "" "DEPENDS")
  if(arg_RECURSE)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  else()
    file(GLOB sources CONFIGURE_DEPENDS *.cc)
  endif()
  add_library(fuseline_${name} STATIC ${sources})
  fuseline_configure(fuseline_${name})
  # The layers also make up the shared library, whose inner symbols nothing can replace.
  set_target_properties(fuseline_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(fuseline_${name} PRIVATE -fno-semantic-interposition)
  target_link_libraries(fuseline_${name} PUBLIC ${arg_DEPENDS})
endfunction()
