#include "text/marked_text.h"

#include <algorithm>

namespace tessera {

MarkedText::MarkedText(std::string bytes, bool from_client) : bytes_(std::move(bytes)) {
  if (from_client) add_range(0, size(), Mark::kClient);
}

Mark MarkedText::strongest_mark(size_t begin, size_t end) const {
  Mark strongest = Mark::kNone;
  for (auto range = first_mark_past(begin); range != marks_.end() && range->begin < end; ++range)
    strongest = std::max(strongest, range->mark);
  return strongest;
}

std::vector<MarkedText::Run> MarkedText::runs() const {
  std::vector<Run> runs;
  size_t done = 0;
  const auto cut = [&](size_t end, Mark mark) {
    if (end > done) runs.push_back({std::string_view(bytes_).substr(done, end - done), mark});
    done = end;
  };
  for (const Range& range : marks_) {
    cut(range.begin, Mark::kNone);
    cut(range.end, range.mark);
  }
  cut(size(), Mark::kNone);
  return runs;
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  MarkedText part(bytes_.substr(begin, end - begin));
  for (auto range = first_mark_past(begin); range != marks_.end() && range->begin < end; ++range)
    part.add_range(std::max(range->begin, begin) - begin, std::min(range->end, end) - begin,
                   range->mark);
  return part;
}

void MarkedText::append(std::string_view bytes, Mark mark) {
  add_range(size(), size() + bytes.size(), mark);
  bytes_ += bytes;
}

void MarkedText::append(const MarkedText& other) {
  for (const Range& range : other.marks_)
    add_range(size() + range.begin, size() + range.end, range.mark);
  bytes_ += other.bytes_;
}

void MarkedText::add_range(size_t begin, size_t end, Mark mark) {
  if (begin == end || mark == Mark::kNone) return;
  if (!marks_.empty() && marks_.back().end == begin && marks_.back().mark == mark) {
    marks_.back().end = end;
  } else {
    marks_.push_back({begin, end, mark});
  }
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_mark_past(size_t position) const {
  return std::partition_point(marks_.begin(), marks_.end(),
                              [&](const Range& range) { return range.end <= position; });
}

}  // namespace tessera
