// The choices that are not queued yet. A request queues one at a time, so that requests take turns
// for the slots however many prompts and choices each has.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "scheduler/sequence.h"

namespace tessera {

class Backlog {
 public:
  // Keeps a new choice, unless it is the first of its request, which the caller queues.
  bool hold(const SequencePtr& seq);
  // For a choice that has got its first slot, or has ended without one. If it was the queued one of
  // its request, gives the next to queue, if any.
  SequencePtr leave(const Sequence& seq);

  int size() const { return size_; }
  void append_to(std::vector<SequencePtr>& all) const;

 private:
  struct Choices {
    const Sequence* queued = nullptr;
    std::deque<SequencePtr> held;  // Those that have ended stay until their turn.
  };

  std::unordered_map<const Request*, Choices> requests_;
  int size_ = 0;
};

}  // namespace tessera
