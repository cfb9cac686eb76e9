// The memory of the calls in flight. It is kept between calls, so a repeated one allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>

#include "graph/fork.h"

namespace fuseline::cpu {

// Pages from the system.
class Workspace {
 public:
  // Throws kResourceExhausted if they cannot be had.
  explicit Workspace(std::int64_t bytes);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  // Gives back the memory past a page boundary. It is had again by using it.
  void release_from(std::int64_t offset) const;

 private:
  std::byte* data_;
  std::int64_t bytes_;
};

class WorkspacePool {
 public:
  // The most memory that idle workspaces hold together.
  static constexpr std::int64_t kIdleBytes = 256 << 20;

  // A workspace that no other call is using.
  class Lease {
   public:
    Lease(WorkspacePool& pool, std::int64_t bytes);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    [[nodiscard]] std::byte* data() const { return held_.front().data(); }

   private:
    WorkspacePool& pool_;
    std::int64_t bytes_;
    std::list<Workspace> held_;  // One, which moves between lists without an allocation.
  };

  // The pool of all executables. It ends with the last of them.
  static std::shared_ptr<WorkspacePool> shared();

 private:
  ForkSafeMutex mutex_;
  std::list<Workspace> idle_;  // The most recently used first.
};

}  // namespace fuseline::cpu
