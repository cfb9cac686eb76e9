#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "graph/host_tensor.h"
#include "serialization/model_source.h"

namespace fuseline {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// The message of the Error that `body` throws.
template <class Body>
std::string failure_of(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// A new empty folder for the current test. Its name has a space and an accent.
inline std::filesystem::path fresh_folder() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / "fuseline modèles" /
                                 absl::StrCat(test.test_suite_name(), ".", test.name());
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  return folder;
}

inline Tensor floats(Extents shape, const std::vector<double>& values) {
  return tensor_of_reals(ElementType::kFloat32, std::move(shape), values);
}

inline Tensor int64s(Extents shape, const Extents& values) {
  return tensor_of_integers(ElementType::kInt64, std::move(shape), values);
}

inline OnnxPort float_port(std::string name, std::vector<OnnxSize> shape) {
  return {std::move(name), ElementType::kFloat32, std::move(shape)};
}

inline OnnxAttribute graph_attribute(OnnxGraph graph) {
  return std::make_shared<const OnnxGraph>(std::move(graph));
}

inline Model model_of(OnnxGraph graph) {
  return ModelAccess::create({.graph = std::move(graph), .opsets = {{"", 21}}});
}

}  // namespace fuseline
