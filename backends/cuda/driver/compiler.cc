#include "backends/cuda/driver/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/driver/embedded_headers.h"
#include "backends/cuda/driver/toolkit.h"

namespace fuseline::cuda {
namespace {

struct Nvrtc {
  const SharedLibrary& library = nvrtc_library();
  FUSELINE_IMPORT(nvrtcCompileProgram);
  FUSELINE_IMPORT(nvrtcCreateProgram);
  FUSELINE_IMPORT(nvrtcDestroyProgram);
  FUSELINE_IMPORT(nvrtcGetCUBIN);
  FUSELINE_IMPORT(nvrtcGetCUBINSize);
  FUSELINE_IMPORT(nvrtcGetErrorString);
  FUSELINE_IMPORT(nvrtcGetNumSupportedArchs);
  FUSELINE_IMPORT(nvrtcGetPTX);
  FUSELINE_IMPORT(nvrtcGetPTXSize);
  FUSELINE_IMPORT(nvrtcGetProgramLog);
  FUSELINE_IMPORT(nvrtcGetProgramLogSize);
  FUSELINE_IMPORT(nvrtcGetSupportedArchs);
  FUSELINE_IMPORT(nvrtcVersion);
};

const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

void check_nvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) internal_error("NVRTC: ", nvrtc().nvrtcGetErrorString(result));
}

// 1209 for 12.9.
int nvrtc_version() {
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtc().nvrtcVersion(&major, &minor));
  return major * 100 + minor;
}

// "sm_86" for machine code. A card that NVRTC does not know gets the newest PTX that it can run,
// such as "compute_120", and the driver compiles that.
std::string architecture_for(const Target& target) {
  int count = 0;
  check_nvrtc(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check_nvrtc(nvrtc().nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int capability) { return capability > target.compute_capability; });
  if (known.empty()) unsupported("NVRTC does not compile for sm_", target.compute_capability);
  const int newest = std::ranges::max(known);
  if (newest != target.compute_capability || target.is_stand_in)
    return absl::StrCat("compute_", newest);
  return absl::StrCat("sm_", newest, newest == 90 ? "a" : "");
}

std::vector<std::string> nvrtc_flags(const Target& target) {
  std::vector<std::string> flags = {"--gpu-architecture=" + architecture_for(target), "--std=c++20",
                                    "--device-as-default-execution-space", "--ptxas-options=-v"};
  // A hit in NVRTC's own cache would come without ptxas's report.
  if (nvrtc_version() >= 1209) flags.emplace_back("--no-cache");
  return flags;
}

nvrtcProgram create_nvrtc_program(const Kernel& kernel) {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const EmbeddedHeader& header : embedded_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  check_nvrtc(
      nvrtc().nvrtcCreateProgram(&program, kernel.source.c_str(), (kernel.entry + ".cu").c_str(),
                                 static_cast<int>(paths.size()), texts.data(), paths.data()));
  return program;
}

template <class GetSize, class Get>
std::string read_nvrtc_output(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check_nvrtc(get_size(program, &size));
  std::string bytes(size, '\0');
  check_nvrtc(get(program, bytes.data()));
  return bytes;
}

CompiledKernel compile_at_relief(const Kernel& kernel, const Target& target, int relief) {
  const Nvrtc& api = nvrtc();
  nvrtcProgram program = create_nvrtc_program(kernel);
  const absl::Cleanup destroy = [&] { api.nvrtcDestroyProgram(&program); };

  std::vector<std::string> flags = nvrtc_flags(target);
  flags.push_back(absl::StrCat("-DFUSELINE_RELIEF=", relief));
  if (relief > 1) flags.emplace_back("--ptxas-options=--register-usage-level=0");
  std::vector<const char*> arguments;
  arguments.reserve(flags.size());
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());
  const nvrtcResult result =
      api.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());

  std::string log = read_nvrtc_output(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  if (!log.empty()) log.pop_back();  // The terminator.
  if (result != NVRTC_SUCCESS) internal_error("kernel ", kernel.entry, " did not compile:\n", log);
  return {architecture_for(target).starts_with("sm_")
              ? read_nvrtc_output(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
              : read_nvrtc_output(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX),
          std::move(log)};
}

}  // namespace

int CompiledKernel::spilled_bytes() const {
  constexpr const char* kMarker = " bytes spill stores";
  int total = 0;
  for (auto end = log.find(kMarker); end != std::string::npos; end = log.find(kMarker, end + 1)) {
    const auto start = log.rfind(' ', end - 1) + 1;
    if (int bytes = 0; absl::SimpleAtoi(log.substr(start, end - start), &bytes)) total += bytes;
  }
  return total;
}

CompiledKernel compile(const Kernel& kernel, const Target& target) {
  CompiledKernel best = compile_at_relief(kernel, target, 0);
  for (int relief = 1; relief <= kernel.reliefs && best.spilled_bytes() > 0; ++relief) {
    CompiledKernel next = compile_at_relief(kernel, target, relief);
    if (next.spilled_bytes() < best.spilled_bytes()) best = std::move(next);
  }
  return best;
}

std::string compiler_identity(const Target& target) {
  std::string identity =
      absl::StrCat("nvrtc ", nvrtc_version(), " ", absl::StrJoin(nvrtc_flags(target), " "), "\n");
  for (const EmbeddedHeader& header : embedded_headers()) {
    absl::StrAppend(&identity, header.path, "\n", header.text);
  }
  return identity;
}

}  // namespace fuseline::cuda
