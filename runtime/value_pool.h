#pragma once

#include <map>
#include <memory>

#include "backends/target.h"
#include "graph/fork.h"
#include "graph/type.h"

namespace fuseline {

// Memory for the values that pass between the stages of calls. A GPU takes longer to allocate and
// free than a small stage runs, so some of its memory is kept. Thread-safe.
class ValuePool : public std::enable_shared_from_this<ValuePool> {
 public:
  // Uninitialised. No work on it may be in flight when its last handle goes, but see below.
  Tensor take(ElementType type, Extents shape, DeviceId device);
  // Work may be in flight on what has been taken so far, as after an error. None of it is reused.
  void distrust();

 private:
  void give_back(Tensor block, std::int64_t generation);

  ForkSafeMutex mutex_;
  std::multimap<std::int64_t, Tensor> idle_;  // By their bytes.
  std::int64_t idle_bytes_ = 0;
  std::int64_t generation_ = 0;
};

}  // namespace fuseline
