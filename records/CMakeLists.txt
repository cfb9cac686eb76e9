fuseline_layer(records DEPENDS fuseline_runtime)
# Packing and checking records are loops that only -O3 vectorises.
set_source_files_properties(codec.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
