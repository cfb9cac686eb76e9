find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
fuseline_layer(cli DEPENDS fuseline_conformance fuseline_dump CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(fuseline_cli PRIVATE FUSELINE_VERSION="${PROJECT_VERSION}")
