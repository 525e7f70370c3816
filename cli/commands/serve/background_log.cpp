// spdlog's async_logger does not serve here: it joins its thread at exit, which a full pipe blocks
// for good, and a crash or a second signal loses the lines that it has queued.
#include "cli/commands/serve/background_log.h"

#include <fmt/format.h>
#include <poll.h>
#include <spdlog/details/os.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

namespace tessera::cli {
namespace {

constexpr size_t kMaxQueuedLines = 4096;
constexpr std::chrono::milliseconds kLineTimeout{50};
constexpr std::chrono::seconds kExitTimeout{2};

// Not through stdio: exit() would wait for the lock that a blocked fwrite() holds.
void write_to_stderr(std::string_view text) {
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  while (!text.empty()) {
    const ssize_t written = write(output.fd, text.data(), text.size());
    if (written >= 0)
      text.remove_prefix(written);
    else if (errno == EAGAIN || errno == EINTR)
      poll(&output, 1, -1);
    else
      return;
  }
}

const char* colour_of(spdlog::level::level_enum level) {
  if (level < spdlog::level::warn) return "\033[32m";
  return level == spdlog::level::warn ? "\033[1;33m" : "\033[1;31m";
}

}  // namespace

class BackgroundLog::Sink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  [[noreturn]] void write_lines() {
    std::unique_lock lock(queue_mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const size_t dropped = std::exchange(dropped_, 0);
      const std::string line = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (dropped > 0)
        write_to_stderr(fmt::format("tessera: dropped {} lines that nobody read\n", dropped));
      write_to_stderr(line);
      lock.lock();
      idle_ = queue_.empty();
      changed_.notify_all();
    }
  }

  void wait_until_idle(std::chrono::milliseconds timeout) {
    std::unique_lock lock(queue_mutex_);
    changed_.wait_for(lock, timeout, [this] { return idle_; });
  }

 private:
  // While the reader keeps up, a line is out when its call returns. Once the reader is behind,
  // nobody waits for it.
  void sink_it_(const spdlog::details::log_msg& message) override {
    if (enqueue(format(message))) wait_until_idle(kLineTimeout);
  }
  void flush_() override {}

  std::string format(const spdlog::details::log_msg& message) {
    spdlog::memory_buf_t buffer;
    formatter_->format(message, buffer);
    std::string line(buffer.data(), buffer.size());
    if (coloured_)
      line.insert(message.color_range_end, "\033[m")
          .insert(message.color_range_start, colour_of(message.level));
    return line;
  }

  // Returns whether the writer thread was idle.
  bool enqueue(std::string line) {
    const std::scoped_lock lock(queue_mutex_);
    queue_.push_back(std::move(line));
    if (queue_.size() > kMaxQueuedLines) {
      queue_.pop_front();
      ++dropped_;
    }
    changed_.notify_all();
    return std::exchange(idle_, false);
  }

  const bool coloured_ = isatty(STDERR_FILENO) != 0 && spdlog::details::os::is_color_terminal();
  std::mutex queue_mutex_;
  std::condition_variable changed_;
  std::deque<std::string> queue_;
  size_t dropped_ = 0;
  bool idle_ = true;  // Every line so far has been written or dropped.
};

BackgroundLog::BackgroundLog(const LogOptions& options) : sink_(std::make_shared<Sink>()) {
  std::signal(SIGPIPE, SIG_IGN);  // The reader may also leave.
  std::thread([sink = sink_] { sink->write_lines(); }).detach();
  const auto logger = std::make_shared<spdlog::logger>("serve", sink_);
  if (!options.file.empty())
    logger->sinks().push_back(std::make_shared<spdlog::sinks::basic_file_sink_mt>(options.file));
  spdlog::initialize_logger(logger);  // It takes the pattern that main() has set.
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::off, spdlog::level::err,
                                                   spdlog::level::warn, spdlog::level::info,
                                                   spdlog::level::debug};
  logger->set_level(kLevels[std::clamp(options.verbosity, 0, 4)]);
  logger->flush_on(spdlog::level::trace);
  spdlog::set_default_logger(logger);
}

BackgroundLog::~BackgroundLog() { sink_->wait_until_idle(kExitTimeout); }

}  // namespace tessera::cli
