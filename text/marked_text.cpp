#include "text/marked_text.h"

#include <algorithm>

namespace tessera {

MarkedText::MarkedText(std::string bytes, bool marked) : bytes_(std::move(bytes)) {
  if (marked) mark(0, size());
}

bool MarkedText::any_marked(size_t begin, size_t end) const {
  const auto range = first_mark_past(begin);
  return range != marks_.end() && range->begin < end;
}

std::vector<MarkedText::Run> MarkedText::runs() const {
  std::vector<Run> runs;
  size_t done = 0;
  const auto cut = [&](size_t end, bool marked) {
    if (end > done) runs.push_back({std::string_view(bytes_).substr(done, end - done), marked});
    done = end;
  };
  for (const Range& range : marks_) {
    cut(range.begin, false);
    cut(range.end, true);
  }
  cut(size(), false);
  return runs;
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  MarkedText part(bytes_.substr(begin, end - begin));
  for (auto range = first_mark_past(begin); range != marks_.end() && range->begin < end; ++range)
    part.mark(std::max(range->begin, begin) - begin, std::min(range->end, end) - begin);
  return part;
}

void MarkedText::append(std::string_view bytes, bool marked) {
  if (marked) mark(size(), size() + bytes.size());
  bytes_ += bytes;
}

void MarkedText::append(const MarkedText& other) {
  for (const Range& range : other.marks_) mark(size() + range.begin, size() + range.end);
  bytes_ += other.bytes_;
}

void MarkedText::mark(size_t begin, size_t end) {
  if (begin == end) return;
  if (!marks_.empty() && marks_.back().end == begin) {
    marks_.back().end = end;
  } else {
    marks_.push_back({begin, end});
  }
}

std::vector<MarkedText::Range>::const_iterator MarkedText::first_mark_past(size_t position) const {
  return std::partition_point(marks_.begin(), marks_.end(),
                              [&](const Range& range) { return range.end <= position; });
}

}  // namespace tessera
