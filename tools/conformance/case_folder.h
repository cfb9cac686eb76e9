// Cases laid out as in ONNX's test suite: a folder with model.onnx and test_data_set_K/, each of
// which holds input_I.pb and output_I.pb.
#pragma once

#include <filesystem>
#include <vector>

#include "fuseline/model.h"
#include "tools/conformance/harness.h"

namespace fuseline {

inline constexpr const char* kCaseModel = "model.onnx";

// `folder` if it is a case, and otherwise the cases at any depth under it, sorted.
std::vector<std::filesystem::path> find_cases(const std::filesystem::path& folder);

// A data set has a file for each of the model's inputs, for any of its optional ones, and for each
// or none of its outputs.
std::vector<DataSet> read_data_sets(const std::filesystem::path& folder, const Model& model);

}  // namespace fuseline
