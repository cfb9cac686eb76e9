// Typed record functions: a generic C++ function over integers, run exactly over many records.
//
//     auto function = records::compile([](auto price, auto count) { return price * count; },
//                                      Argument<std::int32_t>("price", 0, 1'000'000),
//                                      Argument<std::uint8_t>("count"));
//     auto batch = function->batch({.device = Device::kCuda});
//     absl::StatusOr<std::vector<std::int32_t>> totals = batch->run(orders);
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "fuseline/session.h"
#include "fuseline/traced.h"

namespace fuseline::records {

/// An argument's type, its name, and the range that every record keeps to.
template <class T>
class Argument {
 public:
  /// With the whole range of each leaf, which is an integer or a bool in `T`.
  explicit Argument(std::string name) { layout_.name = std::move(name); }

  /// The bounds are inclusive. Each is an integer, for all of `T`'s leaves, or else a `T`.
  template <class Low = T, class High = T>
  Argument(std::string name, const Low& low, const High& high) : Argument(std::move(name)) {
    const auto append_to = [](std::vector<detail::Integer>& bounds) {
      return [&](auto bound, const auto&) { bounds.push_back(detail::integer_of(bound)); };
    };
    detail::for_each_leaf(low, append_to(layout_.low));
    detail::for_each_leaf(high, append_to(layout_.high));
  }

 private:
  template <class Result, class... Arguments>
  friend class Function;
  detail::PartLayout layout_;
};

/// A compiled function on one device. Its members may be called from several threads at once.
template <class Result, class... Arguments>
class Batch {
 public:
  using Record = std::tuple<Arguments...>;

  /// Checks the records as `encode` does, and returns the function's result for each.
  [[nodiscard]] absl::StatusOr<std::vector<Result>> run(std::span<const Record> records) const {
    return collect(records.size(),
                   [&](std::span<Result> results) { return run(records, results); });
  }

  /// The same, into the caller's array. On an error, some of it may have been written.
  [[nodiscard]] absl::Status run(std::span<const Record> records, std::span<Result> results) const {
    if (results.size() != records.size()) {
      return absl::InvalidArgumentError("there must be room for one result for each record");
    }
    return runner_.run(records.data(), records.size(), results.data());
  }

  /// The model's inputs, on the host. An error names the first record and field out of range.
  [[nodiscard]] absl::StatusOr<Tensors> encode(std::span<const Record> records) const {
    return runner_.encode(records.data(), records.size());
  }

  /// The results in the model's outputs, which may be on either device.
  [[nodiscard]] absl::StatusOr<std::vector<Result>> decode(const Tensors& outputs) const {
    const bool has_rows = !outputs.empty() && !outputs.begin()->second.shape().empty();
    return collect(has_rows ? outputs.begin()->second.shape()[0] : 0,
                   [&](std::span<Result> results) {
                     return runner_.decode(outputs, results.size(), results.data());
                   });
  }

  /// Runs encoded records, as for data that stays on the GPU.
  [[nodiscard]] const Session& session() const { return runner_.session(); }

  /// Compares the graph with the function on `count` seeded records that favour the ends of their
  /// ranges, or on all records if there are no more than that. Returns how many it checked, or the
  /// first difference as an error.
  [[nodiscard]] absl::StatusOr<std::int64_t> verify(std::int64_t count,
                                                    std::uint64_t seed = 0) const {
    return runner_.verify(count, seed);
  }

 private:
  template <class, class...>
  friend class Function;
  explicit Batch(detail::Runner runner) : runner_(std::move(runner)) {}

  template <class Fill>
  static absl::StatusOr<std::vector<Result>> collect(std::size_t count, Fill fill) {
    if constexpr (std::same_as<Result, bool>) {
      // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::vector<bool> has no array to fill.
      const auto flags = std::make_unique<bool[]>(count);
      if (absl::Status status = fill({flags.get(), count}); !status.ok()) return status;
      return std::vector<bool>(flags.get(), flags.get() + count);
    } else {
      std::vector<Result> results(count);
      if (absl::Status status = fill(results); !status.ok()) return status;
      return results;
    }
  }

  detail::Runner runner_;
};

/// A function and its graph, from `compile`. Immutable, and cheap to copy.
template <class Result, class... Arguments>
class Function {
 public:
  using Record = std::tuple<Arguments...>;

  /// Prepares the function for one device. `options.outputs` must be empty.
  [[nodiscard]] absl::StatusOr<Batch<Result, Arguments...>> batch(
      const SessionOptions& options = {}) const {
    absl::StatusOr<detail::Runner> runner = detail::Runner::create(compiled_, options);
    if (!runner.ok()) return runner.status();
    return Batch<Result, Arguments...>(*std::move(runner));
  }

  /// Standard ONNX, with a [records, leaves] tensor for each array or integer.
  [[nodiscard]] const Model& model() const { return compiled_.model; }
  /// The same function run by `model`, such as its own, saved and loaded again.
  [[nodiscard]] Function with_model(Model model) const {
    Function function = *this;
    function.compiled_.model = std::move(model);
    return function;
  }

  /// The operations that the results depend on, and the longest chain of them.
  [[nodiscard]] int live_operations() const { return compiled_.live_operations; }
  [[nodiscard]] int depth() const { return compiled_.depth; }

 private:
  template <class Generic, class... Types>
  friend auto compile(const Generic& function, const Argument<Types>&... arguments);
  explicit Function(detail::Compiled compiled) : compiled_(std::move(compiled)) {}

  template <class Generic>
  static absl::StatusOr<Function> create(const Generic& function,
                                         const Argument<Arguments>&... arguments) {
    absl::StatusOr<detail::Compiled> compiled = detail::compile(
        define(function, {arguments.layout_...}), [&](std::span<const detail::Term> terms) {
          const auto record =
              detail::from_terms<detail::Lift<Record>>([&, i = 0]() mutable { return terms[i++]; });
          return detail::terms_of(std::apply(function, record));
        });
    if (!compiled.ok()) return compiled.status();
    return Function(*std::move(compiled));
  }

  template <class Part>
  static void locate_leaves(const void* whole, const Part& part, detail::PartLayout& layout) {
    const auto locate = [&]<class T>(const T& leaf, const std::string& name) {
      const std::size_t offset =
          reinterpret_cast<const char*>(&leaf) - static_cast<const char*>(whole);
      layout.leaves.push_back({name, element_type_of<T>(), offset});
    };
    detail::for_each_leaf(part, locate, layout.name);
  }

  template <class Generic>
  static detail::Definition define(const Generic& function,
                                   std::vector<detail::PartLayout> arguments) {
    const auto plain = [function](std::span<const std::uint64_t> leaves) {
      Record record{};
      std::size_t next = 0;
      detail::for_each_leaf(
          record, [&]<class T>(T& leaf, const auto&) { leaf = static_cast<T>(leaves[next++]); });
      const Result result = std::apply(function, std::as_const(record));
      std::vector<std::uint64_t> results;
      detail::for_each_leaf(result, [&](auto leaf, const auto&) {
        results.push_back(detail::integer_of(leaf).bits);
      });
      return results;
    };
    detail::Definition definition = {
        std::move(arguments), {"result", {}, {}, {}}, sizeof(Record), sizeof(Result), plain};
    const Record record{};
    const Result result{};
    auto layout = definition.arguments.begin();
    std::apply([&](const auto&... parts) { (locate_leaves(&record, parts, *layout++), ...); },
               record);
    locate_leaves(&result, result, definition.result);
    return definition;
  }

  detail::Compiled compiled_;
};

/// Calls `function` once with traced arguments, and makes a graph of what it does. Refuses, naming
/// it, an operation that may overflow, divide by zero or index out of bounds within the ranges.
/// Returns an `absl::StatusOr<Function<Result, Arguments...>>`, which keeps a copy of `function`.
template <class Generic, class... Arguments>
auto compile(const Generic& function, const Argument<Arguments>&... arguments) {
  using Result = std::decay_t<std::invoke_result_t<const Generic&, const Arguments&...>>;
  return Function<Result, Arguments...>::create(function, arguments...);
}

}  // namespace fuseline::records
