#include "server/http/intake.h"

#include <string>

#include "server/api_error.h"
#include "server/limits.h"

namespace tessera {
namespace {

ApiError queue_full(size_t count, const std::string& things) {
  return {429, std::to_string(count) + " " + things + " are running or waiting.", "", "queue_full"};
}

}  // namespace

Intake::Place::Place(Intake& intake) : intake_(intake) {
  const std::scoped_lock lock(intake_.mutex_);
  if (intake_.draining_) throw shutting_down();
  if (intake_.requests_ >= kMaxGenerations) throw queue_full(intake_.requests_, "requests");
  ++intake_.requests_;
}

Intake::Place::~Place() {
  const std::scoped_lock lock(intake_.mutex_);
  intake_.choices_ -= choices_;
  if (--intake_.requests_ == 0) intake_.emptied_.notify_all();
}

void Intake::Place::widen(size_t choices) {
  const std::scoped_lock lock(intake_.mutex_);
  if (intake_.choices_ + choices > kMaxOpenChoices) throw queue_full(intake_.choices_, "choices");
  intake_.choices_ += choices;
  choices_ += choices;
}

bool Intake::draining() const {
  const std::scoped_lock lock(mutex_);
  return draining_;
}

bool Intake::drain(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  return emptied_.wait_until(lock, deadline, [this] { return requests_ == 0; });
}

}  // namespace tessera
