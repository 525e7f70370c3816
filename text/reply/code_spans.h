// Follows Markdown's backticks. A call between them is more likely an example than a slip.
#pragma once

#include <string_view>

namespace tessera::reply {

class CodeSpans {
 public:
  void read(std::string_view text) {
    for (const char c : text) {
      if (c != '`') opener_ = opener_after_run();
      run_ = c == '`' ? run_ + 1 : 0;
    }
  }

  bool inside() const { return opener_after_run() > 0; }

 private:
  // A span or a fenced block ends at a run of backticks as long as the one that opened it.
  int opener_after_run() const {
    if (opener_ == 0) return run_;
    return run_ == opener_ ? 0 : opener_;
  }

  int opener_ = 0;
  int run_ = 0;
};

}  // namespace tessera::reply
