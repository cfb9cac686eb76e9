#include "tools/dump/drawing.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace fuseline {
namespace {

constexpr std::size_t kLongestLine = 100;
constexpr int kLongestArrow = 20;  // In rows of boxes: about one screen.

// Without `newrank`, arrows between frames may point upward.
constexpr const char* kPreamble = R"(digraph model {
graph [fontname=Helvetica, fontsize=14, labelloc=t, nodesep=0.2, ranksep=0.22, bgcolor=white,
       newrank=true];
node [fontname=Helvetica, fontsize=10, shape=box, height=0.2, margin="0.1,0.04",
      style="filled,rounded", color="#5b6673"];
edge [color="#5b6673", arrowsize=0.6];
)";

// JSON's writer mends bad UTF-8.
std::string label_line(std::string text) {
  if (text.size() > kLongestLine) text = text.substr(0, kLongestLine) + "...";
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  const std::string quoted =
      nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return absl::StrReplaceAll(quoted.substr(1, quoted.size() - 2), {{"&", "&amp;"}});
}

std::string label_attribute(Drawing::Lines lines) {
  for (std::string& line : lines) line = label_line(line);
  return absl::StrCat("label=\"", absl::StrJoin(lines, "\\n"), "\"");
}

}  // namespace

Drawing::Drawing(std::string title) : title_(std::move(title)), text_(kPreamble) {}

int Drawing::add_box(const Lines& lines, const Fill& fill) {
  const int box = static_cast<int>(names_.size());
  names_.emplace_back();
  absl::StrAppend(&text_, "n", box, " [", label_attribute(lines), ", ", use_fill(fill), "];\n");
  return box;
}

void Drawing::open_frame(const Lines& title, const Fill& fill) {
  absl::StrAppend(&text_, "subgraph cluster_", frames_++, " {\n", label_attribute(title),
                  R"(; labeljust=l; fontsize=11; style="filled,rounded"; color="#b08a3e"; )",
                  use_fill(fill), ";\n");
}

// An arrow inside a frame would pull both of its ends in, so all come last.
std::string Drawing::finish() && {
  const std::set<Arrow> cut = arrows_to_cut();
  int numbered = 0;
  for (const auto& [from, to] : arrows_) {
    if (!cut.contains({from, to})) {
      write_arrow(from, to);
      continue;
    }
    if (names_[from].empty()) {
      names_[from] = absl::StrCat("#", ++numbered);
      write_arrow(from, add_tag(names_[from]));
    }
    write_arrow(add_tag(names_[from]), to);
  }
  return text_ + heading() + "}\n";
}

std::vector<int> Drawing::heights() const {
  std::vector<int> height(names_.size());
  for (const auto& [from, to] : std::views::reverse(arrows_)) {
    height[from] = std::max(height[from], height[to] + 1);
  }
  return height;
}

// A long arrow stays if a part of the drawing hangs by it alone: that part then moves close.
std::set<Drawing::Arrow> Drawing::arrows_to_cut() const {
  const std::vector<int> height = heights();
  const auto length = [&](const Arrow& arrow) {
    return height[arrow.first] - height[arrow.second];
  };
  std::vector shortest_first(arrows_.begin(), arrows_.end());
  std::ranges::sort(shortest_first, {}, [&](const Arrow& a) { return std::pair(length(a), a); });

  std::vector<int> parents(names_.size());  // A union-find of the parts joined so far.
  std::iota(parents.begin(), parents.end(), 0);
  const auto part_of = [&](int box) {
    while (parents[box] != box) box = parents[box] = parents[parents[box]];
    return box;
  };
  std::set<Arrow> cut;
  for (const Arrow& arrow : shortest_first) {
    const int upper = part_of(arrow.first);
    const int lower = part_of(arrow.second);
    if (upper == lower && length(arrow) > kLongestArrow) cut.insert(arrow);
    parents[lower] = upper;
  }
  return cut;
}

int Drawing::add_tag(const std::string& name) {
  constexpr Fill kTagFill = {"#dcf0dc", "ends of a long arrow"};
  return add_box({name}, kTagFill);
}

std::string Drawing::use_fill(const Fill& fill) {
  if (std::ranges::count(legend_, fill) == 0) legend_.push_back(fill);
  return absl::StrCat("fillcolor=\"", fill.colour, "\"");
}

// The title, above the legend.
std::string Drawing::heading() const {
  std::string keys;
  for (const Fill& fill : legend_) {
    absl::StrAppend(&keys, R"(<td border="1" color="#5b6673" bgcolor=")", fill.colour,
                    R"("><font point-size="9">)", fill.meaning, "</font></td>");
  }
  return absl::StrCat(R"(label=<<table border="0" cellspacing="4"><tr><td colspan=")",
                      legend_.size(), R"(">)",
                      absl::StrReplaceAll(title_, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}}),
                      "</td></tr><tr>", keys, "</tr></table>>;\n");
}

void Drawing::write_arrow(int from, int to) {
  absl::StrAppend(&text_, "n", from, " -> n", to, ";\n");
}

}  // namespace fuseline
