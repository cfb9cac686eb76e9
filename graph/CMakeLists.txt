fuseline_layer(graph DEPENDS absl::status absl::statusor absl::strings absl::str_format)
target_include_directories(fuseline_graph PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
