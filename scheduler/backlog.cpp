#include "scheduler/backlog.h"

#include <utility>

namespace tessera {

bool Backlog::hold(const SequencePtr& seq) {
  const auto [entry, first] = requests_.try_emplace(seq->request.get(), Choices{seq.get()});
  if (first) return false;
  entry->second.held.push_back(seq);
  ++size_;
  return true;
}

SequencePtr Backlog::leave(const Sequence& seq) {
  auto& [queued, held] = requests_.at(seq.request.get());
  if (queued != &seq) {
    --size_;
    return nullptr;
  }
  while (!held.empty() && held.front()->ended) held.pop_front();
  if (held.empty()) {
    requests_.erase(seq.request.get());
    return nullptr;
  }
  SequencePtr next = std::move(held.front());
  held.pop_front();
  queued = next.get();
  --size_;
  return next;
}

void Backlog::append_to(std::vector<SequencePtr>& all) const {
  for (const auto& [request, choices] : requests_) {
    for (const SequencePtr& seq : choices.held) {
      if (!seq->ended) all.push_back(seq);
    }
  }
}

}  // namespace tessera
