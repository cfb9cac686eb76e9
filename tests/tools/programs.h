// Runs the built programs as a user would, in a scratch folder that holds a small model.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

namespace fuseline {

struct Finished {
  int exit_code;
  std::string out;
  std::string err;
};

// The folder has block.onnx, a triangle block of width 32, with x.npy and mask.npy for N = 3.
class ProgramTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // `command` is for the shell, which finds the programs on its path.
  [[nodiscard]] Finished shell(const std::string& command) const;
  // Expects exit code 1, nothing on stdout, and one error that contains `cause`.
  void expect_refusal(const std::string& command, const std::string& cause) const;

  std::filesystem::path folder;
};

}  // namespace fuseline
