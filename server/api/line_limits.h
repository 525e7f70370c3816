// llama-server's limits for completing code, which end a reply between lines.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace tessera {

class LineLimits {
 public:
  using Time = std::chrono::steady_clock::time_point;

  LineLimits() = default;
  // A later line must have `indent` blanks, and none starts after `time`. 0 turns either off.
  LineLimits(int indent, std::chrono::milliseconds time) : indent_(indent), time_(time) {}

  // Whether the reply ends within `text`, its next piece, which is then cut there.
  bool cut(std::string& text, Time now) {
    if (!start_) start_ = now;
    const bool late = time_.count() > 0 && now - *start_ > time_;
    for (size_t i = 0; i < text.size(); ++i) {
      const char c = text[i];
      const bool blank = c == ' ' || c == '\t' || c == '\r';
      if (c == '\n' ? late : !blank && 0 <= blanks_ && blanks_ < indent_) {
        text.resize(c == '\n' ? i + 1 : i);
        return true;
      }
      blanks_ = c == '\n' ? 0 : blank && blanks_ >= 0 ? blanks_ + 1 : -1;
    }
    return false;
  }

 private:
  int indent_ = 0;
  std::chrono::milliseconds time_{};
  std::optional<Time> start_;
  int blanks_ = -1;  // With which this line has begun, or -1 once it has more.
};

}  // namespace tessera
