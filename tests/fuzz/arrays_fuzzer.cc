// Reads any bytes as an array file: .npy, .npz or .pb. What is read must survive being written.
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "graph/type.h"
#include "serialization/arrays/arrays.h"
#include "serialization/arrays/npy.h"
#include "tests/fuzz/fuzz_target.h"

namespace fuseline {
namespace {

// Its name is "array", so that a .pb file can name itself as its external data.
class ScratchFile {
 public:
  ScratchFile() {
    std::string name = std::filesystem::temp_directory_path() / "fuseline-fuzz-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) internal_error("cannot make ", name);
    path_ = std::filesystem::path(name) / "array";
  }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { std::filesystem::remove_all(path_.parent_path()); }

  [[nodiscard]] const std::filesystem::path& holding(std::string_view contents) const {
    std::filesystem::remove(path_);
    std::ofstream(path_, std::ios::binary) << contents;
    return path_;
  }

 private:
  std::filesystem::path path_;
};

void read_and_write(std::string_view bytes) {
  static const ScratchFile file;
  const Tensor array = read_array(file.holding(bytes));
  if (array.type() == ElementType::kBFloat16) return;
  const std::string_view data(static_cast<const char*>(array.data()), array.size_bytes());
  const Tensor again = parse_npy(npy_preamble(array).append(data));
  if (type_of(again) != type_of(array) ||
      std::memcmp(again.data(), array.data(), array.size_bytes()) != 0) {
    internal_error("the array changed when it was written");
  }
  converted(array, is_real(array.type()) ? ElementType::kFloat16 : ElementType::kInt16);
}

}  // namespace
}  // namespace fuseline

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  fuseline::succeed_or_refuse([&] { fuseline::read_and_write({data, size}); });
  return 0;
}
