// Protobuf would copy each weight into a string, and hold them all until the whole model has been
// read. So one pass over the encoding first moves each tensor's data to the memory where it stays.
#pragma once

#include <google/protobuf/io/zero_copy_stream.h>

#include <optional>
#include <string>
#include <vector>

#include "fuseline/tensor.h"

namespace fuseline {

struct SplitModel {
  // An encoded ModelProto. The `raw_data` of each tensor is a position in `data`, in decimal.
  std::string outline;
  std::vector<Tensor> data;  // Vectors of bytes.
};

// Reads a ModelProto of `bytes` bytes. Unset if the input is not whole protobuf.
std::optional<SplitModel> split_model(google::protobuf::io::ZeroCopyInputStream& input, int bytes);

}  // namespace fuseline
