#include "tests/tools/programs.h"

#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cstdlib>

#include "examples/models.h"
#include "serialization/arrays/arrays.h"
#include "serialization/files/files.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

void ProgramTest::SetUp() {
  std::string name = testing::TempDir() + "/fuseline modèle XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder = name;
  ASSERT_TRUE(value_or_throw(examples::triangle_block(32, 32)).save(folder / "block.onnx").ok());
  write_npy(folder / "x.npy", random_tensor(ElementType::kFloat32, {1, 3, 3, 32}, 1));
  write_npy(folder / "mask.npy", random_tensor(ElementType::kFloat32, {1, 3, 3}, 2));
}

void ProgramTest::TearDown() { std::filesystem::remove_all(folder); }

Finished ProgramTest::shell(const std::string& command) const {
  const std::filesystem::path programs = std::filesystem::canonical("/proc/self/exe").parent_path();
  const std::string line = absl::StrCat("cd '", folder.string(), "' && PATH='", programs.string(),
                                        "':$PATH && { ", command, "; } >stdout 2>stderr");
  const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor)
  return {WEXITSTATUS(status), read_file(folder / "stdout"), read_file(folder / "stderr")};
}

void ProgramTest::expect_refusal(const std::string& command, const std::string& cause) const {
  const Finished finished = shell(command);
  SCOPED_TRACE(command);
  EXPECT_EQ(finished.exit_code, 1);
  EXPECT_EQ(finished.out, "");
  EXPECT_THAT(finished.err, testing::HasSubstr(cause));
  EXPECT_NE(finished.err.find("error: "), std::string::npos);
  EXPECT_EQ(finished.err.find("error: "), finished.err.rfind("error: "));
}

}  // namespace fuseline
