#include "scheduler/channel.h"

#include <utility>

#include "scheduler/engine.h"

namespace tessera {

Channel::Channel(int choices, CancelSignal signal)
    : cancelled_(choices), signal_(std::move(signal)), ended_(choices), open_choices_(choices) {}

void Channel::push(Update update) {
  {
    const std::lock_guard lock(mutex_);
    if (const Update& added = updates_.emplace_back(std::move(update)); added.outcome) {
      ended_[added.choice] = true;
      --open_choices_;
    }
  }
  arrived_.notify_all();
}

// Only the engine's thread writes `ended_`.
void Channel::fail(const std::string& error) {
  for (int choice = 0; choice < choices(); ++choice)
    if (!ended_[choice]) push({.choice = choice, .outcome = Outcome{Finish::kError, error}});
}

std::vector<Update> Channel::wait(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  arrived_.wait_for(lock, timeout, [&] { return !updates_.empty() || open_choices_ == 0; });
  return std::exchange(updates_, {});
}

bool Channel::done() const {
  const std::lock_guard lock(mutex_);
  return open_choices_ == 0 && updates_.empty();
}

void Channel::cancel(int choice) {
  cancelled_.at(choice) = true;
  *signal_ = true;
}

Stream::Stream(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

Stream::~Stream() {
  if (channel_ && !done()) cancel();
}

std::vector<Update> Stream::wait(std::chrono::milliseconds timeout) {
  return channel_->wait(timeout);
}

bool Stream::done() const { return channel_->done(); }

void Stream::cancel(int choice) { channel_->cancel(choice); }

void Stream::cancel() {
  for (int choice = 0; choice < channel_->choices(); ++choice) cancel(choice);
}

}  // namespace tessera
