find_package(nlohmann_json REQUIRED)
fuseline_layer(dump DEPENDS fuseline_runtime nlohmann_json::nlohmann_json)
