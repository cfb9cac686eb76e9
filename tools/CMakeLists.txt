add_subdirectory(conformance)
add_subdirectory(dump)
add_subdirectory(cli)

# The examples' models, for the demo and the tests.
add_library(fuseline_example_models STATIC ../examples/models.cc)
fuseline_configure(fuseline_example_models)
target_link_libraries(fuseline_example_models PUBLIC fuseline_runtime)

# fuseline_program(NAME SOURCE) builds bin/NAME.
function(fuseline_program name source)
  add_executable(${name} ${source})
  fuseline_configure(${name})
  target_link_libraries(${name} PRIVATE fuseline_cli)
endfunction()

fuseline_program(fuseline fuseline.cc)
fuseline_program(graph-dump graph_dump.cc)
fuseline_program(fuseline-demo demo.cc)
target_link_libraries(fuseline-demo PRIVATE fuseline_example_models)

# tests/package builds the examples as users do; here they are only for lint to see.
add_executable(triangle-example EXCLUDE_FROM_ALL ../examples/triangle.cc)
target_link_libraries(triangle-example PRIVATE fuseline_example_models)
add_executable(streaming-example EXCLUDE_FROM_ALL ../examples/streaming.cc)
target_link_libraries(streaming-example PRIVATE fuseline_example_models)

# The examples of record functions time plain loops, which get the compiler's best.
foreach(example find_pattern kv_store)
  add_executable(${example} ../examples/${example}/main.cc)
  fuseline_configure(${example})
  target_compile_options(${example} PRIVATE $<$<CONFIG:Release>:-O3>)
  target_link_libraries(${example} PRIVATE fuseline_records)
endforeach()

install(TARGETS fuseline graph-dump)
