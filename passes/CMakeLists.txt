fuseline_layer(passes DEPENDS fuseline_ops)
