#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#include "weights/file.h"
#include "weights/hub/hub.h"

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBarCells = 16;
constexpr size_t kNameCells =
    22;  // With the rest, 80 columns: a line that wraps cannot be redrawn.

class ProgressBar {
 public:
  void operator()(const DownloadProgress& progress) {
    const Clock::time_point now = Clock::now();
    if (progress.file != file_ || progress.done < first_byte_) {
      file_ = progress.file;
      first_byte_ = progress.done;
      started_ = drawn_ = now;
    }
    const bool finished = progress.done == progress.total;
    if (!finished && now - drawn_ < std::chrono::milliseconds(terminal_ ? 100 : 5000)) return;
    drawn_ = now;

    const double share = static_cast<double>(progress.done) / static_cast<double>(progress.total);
    const std::string amounts =
        fmt::format("{:3}% of {}{}", static_cast<int>(100 * share), format_bytes(progress.total),
                    speed(progress.done - first_byte_, now - started_));
    if (terminal_) {
      // The cursor goes back to the margin, so that a message replaces an unfinished bar.
      fmt::print(stderr, "\033[K{:{}} [{:{}}] {}{}",
                 file_.substr(file_.size() - std::min(file_.size(), kNameCells)), kNameCells,
                 std::string(static_cast<size_t>(share * kBarCells), '='), kBarCells, amounts,
                 finished ? '\n' : '\r');
    } else {
      fmt::print(stderr, "downloading {}: {}\n", file_, amounts);
    }
  }

 private:
  static std::string speed(uint64_t bytes, std::chrono::duration<double> elapsed) {
    if (elapsed.count() < 0.1) return "";
    const auto rate = static_cast<uint64_t>(static_cast<double>(bytes) / elapsed.count());
    return fmt::format(", {}/s", format_bytes(rate));
  }

  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::string file_;
  uint64_t first_byte_ = 0;
  Clock::time_point started_, drawn_;
};

}  // namespace

ProgressCallback progress_bar() { return ProgressBar(); }

}  // namespace tessera
