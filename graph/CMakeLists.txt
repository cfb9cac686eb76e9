fuseline_layer(graph DEPENDS absl::flat_hash_map absl::flat_hash_set absl::inlined_vector
               absl::status absl::statusor absl::strings absl::str_format)
target_include_directories(fuseline_graph PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
