// A graph that a host framework calls with its own arrays. The framework allocates the results and
// the workspace, and lends its stream, its thread count and its profiler.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/executable.h"
#include "python/native/array_api.h"

namespace fuseline::python {

// python/fuseline/torch/_host.py says what each of these does.
struct Host {
  explicit Host(const nanobind::object& host);

  nanobind::type_object array_type;
  ArrayApi api;
  nanobind::dict dtypes;
  nanobind::callable empty;
  nanobind::callable make_dense;
  nanobind::callable threads;
  nanobind::callable is_profiling;
};

// Axis i of a graph's input or output is axis `order[i]` of the framework's array.
using AxisOrder = std::vector<int>;

struct Signature {
  std::vector<AxisOrder> inputs;
  std::vector<std::string> symbols;
  std::vector<AxisOrder> outputs;
};

class Program {
 public:
  // `open_scope(i)` gives the context manager in which a profiler sees the graph's node i.
  Program(const Graph& graph, const PassOptions& options, Host host, Signature signature,
          nanobind::callable open_scope);

  // Takes an array for each input, and then the value of each symbol. An input may be broadcast
  // along the axes that have size 1 in the graph. It is copied unless it is dense in its order.
  nanobind::tuple run(const nanobind::args& arguments);

  [[nodiscard]] const Graph& graph() const { return *graph_; }
  [[nodiscard]] const std::vector<Remark>& remarks() const { return remarks_; }

 private:
  struct Layout;

  std::shared_ptr<const Layout> layout_for(const nanobind::args& arguments);
  [[nodiscard]] nanobind::dlpack::dltensor view_of(nanobind::handle array) const;
  [[nodiscard]] Tensor borrow_input(std::size_t position, nanobind::handle array,
                                    const Extents& extents,
                                    std::vector<nanobind::object>& copies) const;

  Host host_;
  Signature signature_;
  nanobind::callable open_scope_;
  Device device_;
  std::shared_ptr<const Graph> graph_;
  std::vector<Remark> remarks_;
  std::unique_ptr<Executable> executable_;
  std::shared_ptr<const Layout> last_layout_;  // The GIL guards it.
};

}  // namespace fuseline::python
