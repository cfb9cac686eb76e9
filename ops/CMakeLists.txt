fuseline_layer(ops RECURSE DEPENDS fuseline_graph)
# A fused multiply-add could put an overlap on the other side of its threshold.
set_property(SOURCE suppression.cc APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
