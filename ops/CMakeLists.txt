fuseline_layer(ops DEPENDS fuseline_graph)
