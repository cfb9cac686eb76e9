// Convolution on oneDNN, in the layouts that it prefers. A thread takes a piece at a time, which is
// some images or a band of one image's rows, and reorders it through its own scratch.
#include <dnnl.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/onednn.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/window/convolution.h"
#include "backends/cpu/window/convolution_cut.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/shared_copy.h"
#include "ops/source.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

using Layout = dnnl::memory::desc;
constexpr auto kDnnlFloat = dnnl::memory::data_type::f32;

const dnnl::engine& cpu_engine() {
  static const dnnl::engine engine = [] {
    // Plans hold their own primitives. oneDNN's cache need only span the like layers of one model,
    // but by default it would keep hundreds of megabytes after the plans have gone.
    constexpr int kDefaultCapacity = 1024;
    if (dnnl::get_primitive_cache_capacity() == kDefaultCapacity) {
      dnnl::set_primitive_cache_capacity(64);
    }
    return dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return engine;
}

// With the scratch in the caller's hands, one primitive can serve several calls at once.
dnnl::primitive_attr own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

// A part of a tensor, as it lies.
struct Strided {
  Extents extents;
  Extents strides = dense_strides(extents);

  [[nodiscard]] Layout layout() const { return {extents, kDnnlFloat, strides}; }
};

Layout any_layout(const Layout& layout) {
#if DNNL_VERSION_MAJOR >= 3
  const Extents extents = layout.get_dims();
#else
  const Extents extents = layout.dims();
#endif
  return {extents, kDnnlFloat, dnnl::memory::format_tag::any};
}

// oneDNN's axes are [groups, out, in, taps...] for either kind of convolution.
Strided library_weights(const Convolution& op, Extents extents) {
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
  return {extents, strides};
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
#if DNNL_VERSION_MAJOR >= 3
  return typename Primitive::primitive_desc(
      cpu_engine(), dnnl::prop_kind::forward_inference, algorithm, any_layout(plain[0]),
      any_layout(plain[1]), any_layout(plain[2]), strides, gaps, before, after, own_scratchpad());
#else
  const typename Primitive::desc description(dnnl::prop_kind::forward_inference, algorithm,
                                             any_layout(plain[0]), any_layout(plain[1]),
                                             any_layout(plain[2]), strides, gaps, before, after);
  return typename Primitive::primitive_desc(description, own_scratchpad(), cpu_engine());
#endif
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
  void* find(float* weights, const Layout& plain, const Layout& wanted) {
    if (plain == wanted) return weights;
    const std::scoped_lock lock(mutex_);
    std::vector<std::pair<Layout, Tensor>>& copies = copies_[weights];
    for (const auto& [layout, copy] : copies) {
      if (layout == wanted) return copy.data();
    }
    const Tensor copy =
        host_tensor(ElementType::kUInt8, {static_cast<std::int64_t>(wanted.get_size())});
    dnnl::memory from(plain, cpu_engine(), weights);
    dnnl::memory to(wanted, cpu_engine(), copy.data());
    dnnl::reorder(from, to).execute(dnnl::stream(cpu_engine()), from, to);
    return copies.emplace_back(wanted, shared_copy(copy)).second.data();
  }

 private:
  std::mutex mutex_;
  std::map<const float*, std::vector<std::pair<Layout, Tensor>>> copies_;
};

constexpr int kInput = 0;
constexpr int kWeights = 1;
constexpr int kResult = 2;

// Convolves pieces of one shape with one slice of the weights at a time.
class PieceKernel {
 public:
  PieceKernel(const Convolution& op, const std::array<Layout, 3>& plain,
              bool has_constant_weights) {
    const dnnl::primitive_desc description =
        op.transposed ? describe_primitive<dnnl::deconvolution_forward>(
                            op, dnnl::algorithm::deconvolution_direct, plain)
                      : describe_primitive<dnnl::convolution_forward>(
                            op, dnnl::algorithm::convolution_direct, plain);
    primitive_ = dnnl::primitive(description);
    implementation_ = description.impl_info_str();
    layouts_ = {description.src_desc(0), description.weights_desc(0), description.dst_desc(0)};
    scratchpad_ = description.scratchpad_desc();

    std::size_t scratchpad_bytes = scratchpad_.get_size();
    for (const int i : {kInput, kWeights, kResult}) {
      if (layouts_[i] == plain[i] || (i == kWeights && has_constant_weights)) continue;
      const Relayout& relayout = i == kResult ? relayouts_[i].emplace(layouts_[i], plain[i])
                                              : relayouts_[i].emplace(plain[i], layouts_[i]);
      offsets_[i] = scratch_.add(static_cast<std::int64_t>(layouts_[i].get_size()));
      scratchpad_bytes = std::max(scratchpad_bytes, relayout.scratchpad.get_size());
    }
    scratchpad_at_ = scratch_.add(static_cast<std::int64_t>(scratchpad_bytes));
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return scratch_.bytes(); }
  [[nodiscard]] const std::string& implementation() const { return implementation_; }
  [[nodiscard]] const Layout& weights_layout() const { return layouts_[kWeights]; }

  // Constant weights come in `weights_layout`. Unless `is_new_input`, the scratch still holds it.
  void run(const std::array<void*, 3>& plain, bool is_new_input, std::byte* scratch) const {
    const LibraryScope library;
    thread_local const dnnl::stream stream(cpu_engine());
    void* scratchpad = scratch + scratchpad_at_;
    std::array<void*, 3> data = plain;
    for (const int i : {kInput, kWeights, kResult}) {
      const std::optional<Relayout>& relayout = relayouts_[i];
      if (!relayout) continue;
      data[i] = scratch + offsets_[i];
      if (i == kWeights || (i == kInput && is_new_input)) {
        relayout->run(stream, plain[i], data[i], scratchpad);
      }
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
  dnnl::primitive primitive_;
  std::string implementation_;
  std::array<Layout, 3> layouts_;
  std::array<std::optional<Relayout>, 3> relayouts_;
  std::array<std::int64_t, 3> offsets_ = {};
  Layout scratchpad_;
  std::int64_t scratchpad_at_ = 0;
  ScratchLayout scratch_;
};

class LibraryConvolution {
 public:
  LibraryConvolution(const Node& node, const Sizes& sizes, ReorderedWeights& cache, int available)
      : op_(*node.as<Convolution>()),
        constant_(constant_of(node.operand(1))),
        tensors_{Strided{evaluate(node.operand(0)->shape(), sizes)},
                 library_weights(op_, evaluate(node.operand(1)->shape(), sizes)),
                 Strided{evaluate(node.result()->shape(), sizes)}},
        cut_(op_, tensors_[kInput].extents, evaluate(node.operand(1)->shape(), sizes),
             tensors_[kResult].extents, available) {
    tensors_[kWeights].extents[0] /= cut_.slices();
    tensors_[kResult].extents[1] /= cut_.slices();
    const LibraryScope library;
    for (std::int64_t i = 0; i < cut_.pieces(); ++i) {
      const ConvolutionPiece::Shape shape = cut_.piece(i).shape;
      if (!kernels_.contains(shape)) add_kernel(shape, cache);
    }
  }

  [[nodiscard]] std::int64_t scratch_bytes() const { return cut_.threads() * thread_bytes_; }
  [[nodiscard]] std::int64_t held_bytes() const {
    // The code of up to four primitives, which takes far more for AVX-512.
    const bool is_wide =
        kernels_.begin()->second.kernel.implementation().find("avx512") != std::string::npos;
    return (is_wide ? 768 << 10 : 128 << 10) * std::ssize(kernels_);
  }
  [[nodiscard]] std::string detail() const {
    return absl::StrCat(kernels_.begin()->second.kernel.implementation(), " pieces=", cut_.pieces(),
                        " threads=", cut_.threads());
  }

  void operator()(const Frame& frame) const {
    parallel_for(cut_.threads(), cut_.pieces(),
                 [&](int thread, std::int64_t first, std::int64_t last) {
                   for (std::int64_t i = first; i < last; ++i) {
                     run_piece(cut_.piece(i), frame, frame.scratch + thread * thread_bytes_);
                   }
                 });
  }

 private:
  struct BoundKernel {
    PieceKernel kernel;
    std::vector<void*> weights;  // For each slice, if they are constant.
  };

  // In the elements of the weights or of the result.
  [[nodiscard]] std::int64_t slice_start(int tensor, std::int64_t slice) const {
    const int axis = tensor == kWeights ? 0 : 1;
    return slice * tensors_[tensor].extents[axis] * tensors_[tensor].strides[axis];
  }

  void add_kernel(const ConvolutionPiece::Shape& shape, ReorderedWeights& cache) {
    Convolution op = op_;
    op.windows[0].pad_before = shape.pad_before;
    op.windows[0].pad_after = shape.pad_after;
    const auto part = [&](Strided tensor, std::int64_t rows) {
      tensor.extents[0] = shape.images;
      tensor.extents[2] = rows;
      return tensor.layout();
    };
    const std::array plain = {part(tensors_[kInput], shape.input_rows), tensors_[kWeights].layout(),
                              part(tensors_[kResult], shape.result_rows)};
    BoundKernel bound = {PieceKernel(op, plain, constant_ != nullptr), {}};
    for (std::int64_t slice = 0; constant_ != nullptr && slice < cut_.slices(); ++slice) {
      bound.weights.push_back(cache.find(&constant_->values<float>()[slice_start(kWeights, slice)],
                                         plain[kWeights], bound.kernel.weights_layout()));
    }
    thread_bytes_ = std::max(thread_bytes_, bound.kernel.scratch_bytes());
    kernels_.emplace(shape, std::move(bound));
  }

  void run_piece(const ConvolutionPiece& piece, const Frame& frame, std::byte* scratch) const {
    const auto start = [&](int tensor, std::int64_t row) {
      return piece.image * tensors_[tensor].strides[0] + row * tensors_[tensor].strides[2];
    };
    const auto& [kernel, weights] = kernels_.at(piece.shape);
    for (std::int64_t slice = piece.first_slice; slice < piece.last_slice; ++slice) {
      poll_interrupt();
      kernel.run(
          {frame.operand<float>(0) + start(kInput, piece.input_row),
           constant_ != nullptr ? weights[slice]
                                : frame.operand<float>(1) + slice_start(kWeights, slice),
           frame.result<float>() + start(kResult, piece.result_row) + slice_start(kResult, slice)},
          slice == piece.first_slice, scratch);
    }
  }

  const Convolution& op_;
  const Tensor* constant_;
  std::array<Strided, 3> tensors_;  // With the result channels of one slice.
  ConvolutionCut cut_;
  std::map<ConvolutionPiece::Shape, BoundKernel> kernels_;
  std::int64_t thread_bytes_ = 0;
};

}  // namespace

Lowering lower_library_convolution(const Node& node) {
  return [&node, cache = std::make_shared<ReorderedWeights>()](const Sizes& sizes, int threads) {
    try {
      const LibraryConvolution convolution(node, sizes, *cache, threads);
      return Step{"dnnl convolution", convolution.detail(), convolution.scratch_bytes(),
                  convolution, convolution.held_bytes()};
    } catch (const dnnl::error& error) {
      if (error.status == dnnl_out_of_memory) exhausted("out of host memory: ", error.what());
      return Step();  // oneDNN has no kernel for these sizes.
    }
  };
}

}  // namespace fuseline::cpu
