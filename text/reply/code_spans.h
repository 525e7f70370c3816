// Follows Markdown's code spans and fenced blocks. A call in one is more likely an example than a
// slip.
#pragma once

#include <cstddef>
#include <string_view>

namespace tessera::reply {

class CodeSpans {
 public:
  void read(std::string_view text) {
    for (const char c : text) {
      if (c != run_.mark) {
        opener_ = opener_after_run();
        run_ = {c, 0};
      }
      ++run_.size;
      if (c == '\n' && opener_.size < kFenceSize) opener_ = {};  // A stray backtick.
    }
  }

  bool inside() const { return opener_after_run().size > 0; }

 private:
  struct Run {
    char mark = 0;
    size_t size = 0;

    bool operator==(const Run&) const = default;
  };

  static constexpr size_t kFenceSize = 3;

  // A span or a block ends at a run like the one that opened it.
  Run opener_after_run() const {
    if (opener_.size > 0) return run_ == opener_ ? Run() : opener_;
    return run_.mark == '`' || (run_.mark == '~' && run_.size >= kFenceSize) ? run_ : Run();
  }

  Run opener_;
  Run run_;
};

}  // namespace tessera::reply
