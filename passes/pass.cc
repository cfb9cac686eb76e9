#include "passes/pass.h"

namespace fuseline {

void PassContext::remark(const Node& node, std::string text) {
  Remark remark = {node.name().empty() ? node.op().name() : node.name(), std::move(text)};
  if (recorded.insert(remark).second) remarks.push_back(std::move(remark));
}

}  // namespace fuseline
