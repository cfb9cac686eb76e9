// A graph that a host framework calls with its own arrays. The framework allocates the results and
// the workspace, and lends its stream, its thread count and its profiler.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/executable.h"
#include "python/native/array_api.h"
#include "python/native/variants.h"

namespace fuseline::python {

// python/fuseline/torch/_host.py says what each of these does.
struct Host {
  explicit Host(const nanobind::object& host);

  nanobind::type_object array_type;
  nanobind::type_object weight_type;
  ArrayApi api;
  nanobind::dict dtypes;
  nanobind::object byte_dtype;
  nanobind::callable empty;
  nanobind::object allocate;
  nanobind::object free;
  nanobind::callable make_dense;
  nanobind::callable threads;
  nanobind::callable is_profiling;
  nanobind::callable is_capturing;
  nanobind::object out_of_memory;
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
  // The same for the arrays at the ends of `paths`, which nobody has checked yet. A path is a dict,
  // or None for `variables`, and then keys. Gives this program, the arrays, the symbols' values and
  // the results. It does nothing and gives None, unless they are plain arrays laid out as in the
  // last call, the work can be enqueued whatever they hold, and no capture is under way.
  nanobind::object run_if_alike(const nanobind::tuple& paths, nanobind::handle variables);

  [[nodiscard]] const Graph& graph() const { return *variants_.whole().graph; }
  [[nodiscard]] const std::vector<Remark>& remarks() const { return variants_.whole().remarks; }

 private:
  struct Layout;

  std::shared_ptr<const Layout> layout_for(const nanobind::args& arguments);
  [[nodiscard]] nanobind::dlpack::dltensor view_of(nanobind::handle array) const;
  [[nodiscard]] bool fits(std::size_t position, const nanobind::dlpack::dltensor& view,
                          const Extents& extents) const;
  nanobind::tuple run_on(const Layout& layout, std::span<const Tensor> inputs);
  void run_within_memory(const Layout& layout, const Call& call);
  [[nodiscard]] Tensor borrow_input(std::size_t position, nanobind::handle array,
                                    const Extents& extents,
                                    std::vector<nanobind::object>& copies) const;

  Host host_;
  Signature signature_;
  nanobind::callable open_scope_;
  Device device_;
  int gpu_index_;
  // The GIL guards these.
  Variants variants_;
  std::shared_ptr<const Layout> last_layout_;
  std::shared_ptr<const Layout> last_run_layout_;
  bool last_run_took_any_data_ = false;
};

}  // namespace fuseline::python
