fuseline_layer(no_cuda DEPENDS fuseline_passes)
