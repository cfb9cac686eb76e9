fuseline_layer(ops RECURSE DEPENDS fuseline_graph)
