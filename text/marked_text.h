// A string that remembers which of its bytes a client wrote.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {

// Marks follow the bytes through a chat template, however it cuts and joins them. The tokenizer
// then makes no control token of a spelling that has a marked byte.
class MarkedText {
 public:
  struct Run {
    std::string_view bytes;
    bool marked;
  };

  MarkedText() = default;
  explicit MarkedText(std::string bytes, bool marked = false);

  const std::string& str() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }

  bool any_marked(size_t begin, size_t end) const;
  // The whole text, cut wherever a mark begins or ends.
  std::vector<Run> runs() const;
  MarkedText slice(size_t begin, size_t end) const;

  void append(std::string_view bytes, bool marked = false);
  void append(const MarkedText& other);

 private:
  struct Range {
    size_t begin;
    size_t end;
  };

  void mark(size_t begin, size_t end);
  std::vector<Range>::const_iterator first_mark_past(size_t position) const;

  std::string bytes_;
  std::vector<Range> marks_;  // Sorted, and none is empty or touches another.
};

}  // namespace tessera
