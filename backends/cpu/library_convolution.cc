// Convolution on oneDNN, in the layouts that it prefers, with reorders through the scratch.
#include <dnnl.hpp>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/convolution.h"
#include "backends/cpu/parallel.h"
#include "ops/source.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

using Layout = dnnl::memory::desc;
constexpr auto kDnnlFloat = dnnl::memory::data_type::f32;

const dnnl::engine& cpu_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

// With the scratch in the caller's hands, one primitive can serve several calls at once.
dnnl::primitive_attr own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Layout dense_layout(const Extents& extents) {
  return {extents, kDnnlFloat, dense_strides(extents)};
}
Layout any_layout(const Layout& layout) {
  return {layout.dims(), kDnnlFloat, dnnl::memory::format_tag::any};
}

// oneDNN's axes are [groups, out, in, taps...] for either kind of convolution.
Layout weights_layout(const Convolution& op, Extents extents) {
  extents[0] /= op.groups;
  extents.insert(extents.begin(), op.groups);
  Extents strides = dense_strides(extents);
  if (op.transposed) {
    std::swap(extents[1], extents[2]);
    std::swap(strides[1], strides[2]);
  }
  if (op.groups == 1) {
    extents.erase(extents.begin());
    strides.erase(strides.begin());
  }
  return {extents, kDnnlFloat, strides};
}

// `Primitive` is oneDNN's convolution or deconvolution.
template <class Primitive>
dnnl::primitive_desc describe_primitive(const Convolution& op, dnnl::algorithm algorithm,
                                        const std::array<Layout, 3>& plain) {
  Extents strides;
  Extents gaps;
  Extents before;
  Extents after;
  for (const Window& window : op.windows) {
    strides.push_back(window.stride);
    gaps.push_back(window.dilation - 1);
    before.push_back(window.pad_before);
    after.push_back(window.pad_after);
  }
  const typename Primitive::desc description(dnnl::prop_kind::forward_inference, algorithm,
                                             any_layout(plain[0]), any_layout(plain[1]),
                                             any_layout(plain[2]), strides, gaps, before, after);
  return typename Primitive::primitive_desc(description, own_scratchpad(), cpu_engine());
}

// A change of layout, into or out of a part of the scratch.
struct Relayout {
  Relayout(const Layout& from_layout, const Layout& to_layout) : from(from_layout), to(to_layout) {
    const dnnl::reorder::primitive_desc description(cpu_engine(), from, cpu_engine(), to,
                                                    own_scratchpad());
    primitive = dnnl::reorder(description);
    scratchpad = description.scratchpad_desc();
  }

  void run(const dnnl::stream& stream, void* source, void* target, void* scratch) const {
    primitive.execute(stream, {{DNNL_ARG_FROM, {from, cpu_engine(), source}},
                               {DNNL_ARG_TO, {to, cpu_engine(), target}},
                               {DNNL_ARG_SCRATCHPAD, {scratchpad, cpu_engine(), scratch}}});
  }

  Layout from;
  Layout to;
  Layout scratchpad;
  dnnl::primitive primitive;
};

// Constant weights in each layout that some size has asked for.
class ReorderedWeights {
 public:
  void* find(const Tensor& weights, const Layout& plain, const Layout& wanted) {
    if (plain == wanted) return weights.data();
    const std::scoped_lock lock(mutex_);
    for (const dnnl::memory& copy : copies_) {
      if (copy.get_desc() == wanted) return copy.get_data_handle();
    }
    dnnl::memory from(plain, cpu_engine(), weights.data());
    dnnl::memory to(wanted, cpu_engine());
    dnnl::reorder(from, to).execute(dnnl::stream(cpu_engine()), from, to);
    return copies_.emplace_back(to).get_data_handle();
  }

 private:
  std::mutex mutex_;
  std::vector<dnnl::memory> copies_;
};

class LibraryConvolution {
 public:
  LibraryConvolution(const Node& node, const Sizes& sizes, ReorderedWeights& cache, int threads)
      : threads_(threads) {
    const LibraryThreads library(threads);
    const Convolution& op = *node.as<Convolution>();
    const std::array plain = {dense_layout(evaluate(node.operand(0)->shape(), sizes)),
                              weights_layout(op, evaluate(node.operand(1)->shape(), sizes)),
                              dense_layout(evaluate(node.result()->shape(), sizes))};
    const dnnl::primitive_desc description =
        op.transposed ? describe_primitive<dnnl::deconvolution_forward>(
                            op, dnnl::algorithm::deconvolution_direct, plain)
                      : describe_primitive<dnnl::convolution_forward>(
                            op, dnnl::algorithm::convolution_direct, plain);
    primitive_ = dnnl::primitive(description);
    implementation_ = description.impl_info_str();
    layouts_ = {description.src_desc(0), description.weights_desc(0), description.dst_desc(0)};
    scratchpad_ = description.scratchpad_desc();
    if (const Tensor* constant = constant_of(node.operand(1))) {
      weights_ = cache.find(*constant, plain[kWeights], layouts_[kWeights]);
    }

    std::size_t scratchpad_bytes = scratchpad_.get_size();
    for (const int i : {kInput, kWeights, kResult}) {
      if (layouts_[i] == plain[i] || (i == kWeights && weights_ != nullptr)) continue;
      const Relayout& relayout = i == kResult ? relayouts_[i].emplace(layouts_[i], plain[i])
                                              : relayouts_[i].emplace(plain[i], layouts_[i]);
      offsets_[i] = scratch_.add(static_cast<std::int64_t>(layouts_[i].get_size()));
      scratchpad_bytes = std::max(scratchpad_bytes, relayout.scratchpad.get_size());
    }
    scratchpad_at_ = scratch_.add(static_cast<std::int64_t>(scratchpad_bytes));
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return scratch_.bytes(); }
  [[nodiscard]] const std::string& implementation() const { return implementation_; }

  void operator()(const Frame& frame) const {
    const LibraryThreads library(threads_);
    thread_local const dnnl::stream stream(cpu_engine());
    void* scratchpad = frame.scratch + scratchpad_at_;
    const std::array<void*, 3> plain = {
        frame.operand(0), weights_ != nullptr ? weights_ : frame.operand(1), frame.result()};
    std::array<void*, 3> data = plain;
    for (const int i : {kInput, kWeights, kResult}) {
      const std::optional<Relayout>& relayout = relayouts_[i];
      if (!relayout) continue;
      data[i] = frame.scratch + offsets_[i];
      if (i != kResult) relayout->run(stream, plain[i], data[i], scratchpad);
    }
    primitive_.execute(stream,
                       {{DNNL_ARG_SRC, {layouts_[kInput], cpu_engine(), data[kInput]}},
                        {DNNL_ARG_WEIGHTS, {layouts_[kWeights], cpu_engine(), data[kWeights]}},
                        {DNNL_ARG_DST, {layouts_[kResult], cpu_engine(), data[kResult]}},
                        {DNNL_ARG_SCRATCHPAD, {scratchpad_, cpu_engine(), scratchpad}}});
    if (const std::optional<Relayout>& relayout = relayouts_[kResult]) {
      relayout->run(stream, data[kResult], plain[kResult], scratchpad);
    }
  }

 private:
  static constexpr int kInput = 0;
  static constexpr int kWeights = 1;
  static constexpr int kResult = 2;

  int threads_;
  dnnl::primitive primitive_;
  std::string implementation_;
  std::array<Layout, 3> layouts_;
  std::array<std::optional<Relayout>, 3> relayouts_;
  std::array<std::int64_t, 3> offsets_ = {};
  void* weights_ = nullptr;  // If they are constant.
  Layout scratchpad_;
  std::int64_t scratchpad_at_ = 0;
  ScratchLayout scratch_;
};

}  // namespace

Lowering lower_library_convolution(const Node& node) {
  return [&node, cache = std::make_shared<ReorderedWeights>()](const Sizes& sizes, int threads) {
    const Extents weights = evaluate(node.operand(1)->shape(), sizes);
    const Value* windows = node.as<Convolution>()->transposed ? node.operand(0) : node.result();
    const auto per_window = static_cast<double>(element_count(std::span(weights).subspan(1)));
    const int wanted = threads_for(
        (per_window + 4 * kElementWork) * element_count(evaluate(windows->shape(), sizes)),
        threads);
    try {
      const LibraryConvolution convolution(node, sizes, *cache, wanted);
      return Step{"dnnl convolution",
                  absl::StrCat(convolution.implementation(), " threads=", wanted),
                  convolution.scratch_bytes(), convolution};
    } catch (const dnnl::error& error) {
      if (error.status == dnnl_out_of_memory) exhausted("out of host memory: ", error.what());
      return Step();  // oneDNN has no kernel for these sizes.
    }
  };
}

}  // namespace fuseline::cpu
