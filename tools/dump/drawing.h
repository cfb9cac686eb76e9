// Boxes, frames and arrows, written in Graphviz's language. It knows nothing of graphs of ops.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

namespace fuseline {

class Drawing {
 public:
  // Any text: names from a model need no escaping.
  using Lines = std::vector<std::string>;

  // The legend lists each that is used.
  struct Fill {
    const char* colour;
    const char* meaning;

    bool operator==(const Fill&) const = default;
  };

  explicit Drawing(std::string title);

  // Returns the box's number.
  int add_box(const Lines& lines, const Fill& fill);
  // `from` was added before `to`. An arrow that would be too long to follow is cut, and its two
  // ends get the same tag.
  void add_arrow(int from, int to) { arrows_.emplace(from, to); }
  // Its tags then show `name` instead of a number.
  void name_box(int box, std::string name) { names_.at(box) = std::move(name); }

  // A frame holds what is added until it is closed.
  void open_frame(const Lines& title, const Fill& fill);
  void close_frame() { text_ += "}\n"; }

  std::string finish() &&;

 private:
  using Arrow = std::pair<int, int>;

  // For each box, the most arrows on a way from it to the bottom.
  [[nodiscard]] std::vector<int> heights() const;
  [[nodiscard]] std::set<Arrow> arrows_to_cut() const;
  int add_tag(const std::string& name);
  void write_arrow(int from, int to);
  std::string use_fill(const Fill& fill);
  [[nodiscard]] std::string heading() const;

  std::string title_;
  std::vector<Fill> legend_;
  std::string text_;
  std::vector<std::string> names_;  // By box; empty for most.
  int frames_ = 0;
  std::set<Arrow> arrows_;
};

}  // namespace fuseline
