// A string that remembers which of its bytes a client wrote.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {

// Which added tokens a byte may be a part of, from the weakest mark to the strongest.
enum class Mark : uint8_t {
  kNone,     // Any.
  kClient,   // Any but a control token.
  kLiteral,  // None.
};

// Marks follow the bytes through a chat template, however it cuts and joins them.
class MarkedText {
 public:
  struct Run {
    std::string_view bytes;
    Mark mark;
  };

  MarkedText() = default;
  explicit MarkedText(std::string bytes, bool from_client = false);

  const std::string& str() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }

  Mark strongest_mark(size_t begin, size_t end) const;
  // The whole text, cut wherever a mark begins or ends.
  std::vector<Run> runs() const;
  MarkedText slice(size_t begin, size_t end) const;

  void append(std::string_view bytes, Mark mark = Mark::kNone);
  void append(const MarkedText& other);

 private:
  struct Range {
    size_t begin;
    size_t end;
    Mark mark;
  };

  void add_range(size_t begin, size_t end, Mark mark);
  std::vector<Range>::const_iterator first_mark_past(size_t position) const;

  std::string bytes_;
  std::vector<Range> marks_;  // Sorted, and none is empty or touches one of the same mark.
};

}  // namespace tessera
