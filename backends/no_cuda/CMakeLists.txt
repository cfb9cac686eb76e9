fuseline_layer(no_cuda DEPENDS fuseline_passes)
target_sources(fuseline_no_cuda PRIVATE ../cuda/pipeline.cc ../cuda/window/limits.cc)
