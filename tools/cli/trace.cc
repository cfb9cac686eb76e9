#include "tools/cli/trace.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace fuseline::cli {
namespace {

class TraceEvents {
 public:
  using Json = nlohmann::ordered_json;

  void name(const char* what, int track, const std::string& name) {
    events_.push_back(
        {{"ph", "M"}, {"name", what}, {"pid", 1}, {"tid", track}, {"args", {{"name", name}}}});
  }

  // Viewers drop a span that overlaps another, as rounding or a GPU's own clock could make it do.
  // So each starts after the last has ended.
  void add(int track, const std::string& name, Span span, Json details = Json::object()) {
    constexpr double kGapUs = 0.01;
    span.start_us = std::max(span.start_us, end_us_ + kGapUs);
    end_us_ = span.start_us + span.us;
    events_.push_back({{"ph", "X"},
                       {"name", name},
                       {"pid", 1},
                       {"tid", track},
                       {"ts", span.start_us},
                       {"dur", span.us},
                       {"args", std::move(details)}});
  }

  [[nodiscard]] std::string text() const {
    return Json{{"traceEvents", events_}}.dump(-1, ' ', false, Json::error_handler_t::replace) +
           "\n";
  }

 private:
  Json events_ = Json::array();
  double end_us_ = 0;
};

}  // namespace

std::string trace_json(const std::string& title, const Phases& phases,
                       const std::vector<NodeProfile>& nodes) {
  constexpr int kSessionTrack = 1;
  constexpr int kNodeTrack = 2;
  TraceEvents events;
  events.name("process_name", kSessionTrack, title);
  events.name("thread_name", kSessionTrack, "session");
  events.name("thread_name", kNodeTrack, "nodes, each timed on its own");
  for (const auto& [name, span] : phases) {
    events.add(kSessionTrack, name, {span.start_us - phases.front().second.start_us, span.us});
  }
  for (const NodeProfile& node : nodes) {
    events.add(kNodeTrack, node.node, {0, node.median_us},
               {{"actions", node.actions}, {"bytes", node.bytes}, {"flops", node.flops}});
  }
  return events.text();
}

}  // namespace fuseline::cli
