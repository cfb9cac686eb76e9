# The extension module fuseline._native, and the programs beside it. pip builds them,
# through pyproject.toml.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# Before Python 3.12, nanobind reaches the stable ABI only with its library in a package apart.
if(SKBUILD_SABI_VERSION)
  set(nanobind_library BACKEND_MODULE nanobind_backend)
else()
  set(nanobind_library NB_DOMAIN fuseline)
endif()
file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
nanobind_add_module(_native ${sources} NOMINSIZE NB_SUPPRESS_WARNINGS ${nanobind_library})
fuseline_configure(_native)
target_compile_definitions(_native PRIVATE FUSELINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE fuseline_runtime)
# Only the entry point is exported, so nothing here meets another module's protobuf or ONNX.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

fuseline_program(fuseline-programs ../tools/programs.cc)

# dlopen searches this path too, which is how the libraries in NVIDIA's wheels are found.
set(search_path cu13 cublas cuda_nvrtc cudnn)
list(TRANSFORM search_path REPLACE ".+" "$ORIGIN/../nvidia/\\0/lib")
set_target_properties(_native fuseline-programs PROPERTIES INSTALL_RPATH "${search_path}"
                      INSTALL_RPATH_USE_LINK_PATH ON EXCLUDE_FROM_ALL ON)

install(TARGETS _native fuseline-programs DESTINATION fuseline COMPONENT python EXCLUDE_FROM_ALL)
