#include "passes/pass.h"

#include <algorithm>

namespace fuseline {

void PassContext::remark(const Node& node, std::string text) {
  Remark remark = {node.name().empty() ? node.op().name() : node.name(), std::move(text)};
  if (std::ranges::find(remarks, remark) == remarks.end()) remarks.push_back(std::move(remark));
}

}  // namespace fuseline
