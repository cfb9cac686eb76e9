fuseline_layer(passes RECURSE DEPENDS fuseline_ops)
