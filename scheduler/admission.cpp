// Admission: how the Scheduler gives slots to queued sequences.
#include <algorithm>

#include "scheduler/scheduler.h"

namespace tessera {
namespace {

// Admission looks no further down the queue, so that a step's cost does not grow with it.
constexpr int kMaxRefusals = 32;

// The first of `sequences`, which are in order of rank, that `rank` outranks.
auto first_lower_priority(const std::vector<SequencePtr>& sequences, Rank rank) {
  return std::ranges::upper_bound(sequences, rank, {}, &Sequence::rank);
}

// Whether a queued sequence still waits for its leader to prefill their shared prefix. If so, that
// position is recorded in the leader, so that the planner favours it.
bool awaits_leader(const Sequence& seq) {
  const SequencePtr leader = seq.leader.lock();
  if (!leader || leader->slot == Sequence::kNoSlot || leader->committed >= seq.leader_position) {
    return false;
  }
  if (leader->awaited_position <= leader->committed ||
      leader->awaited_position > seq.leader_position) {
    leader->awaited_position = seq.leader_position;
  }
  return true;
}

// How many of `mine`, the first tokens of `seq`, the other has too, with the same images.
int common_prefix(const Sequence& seq, std::span<const Token> mine, const Sequence& other) {
  auto common = static_cast<int>(std::ranges::mismatch(mine, other.tokens).in1 - mine.begin());
  const auto [own, theirs] = std::ranges::mismatch(seq.image_keys, other.image_keys);
  if (own != seq.image_keys.end()) common = std::min(common, own->position);
  if (theirs != other.image_keys.end()) common = std::min(common, theirs->position);
  return common;
}

void add_branch(Sequence& seq, int position) {
  if (position > seq.committed && std::ranges::count(seq.branches, position) == 0)
    seq.branches.push_back(position);
}

}  // namespace

// Ranks and queues a sequence, if there is one.
void Scheduler::enqueue(const SequencePtr& seq) {
  if (!seq) return;
  const Hit hit = cache_.find(seq->reusable(), seq->provenance());
  seq->matched = hit.matched;
  seq->rank = {tokens_launched_ + seq->known() - hit.position, arrivals_++};
  queued_.emplace(seq->rank, seq);
  may_admit_ = true;
}

void Scheduler::admit() {
  Snapshot now = snapshot();
  const Sequence* blocked = nullptr;  // The first that waits for pages.
  int refusals = 0;
  for (auto next = queued_.begin();
       next != queued_.end() && !free_slots_.empty() && refusals < kMaxRefusals;) {
    const SequencePtr seq = next->second;
    const Admission verdict = consider(seq, now, blocked);
    if (verdict != Admission::kAdmit) {
      if (verdict == Admission::kNoPages && blocked == nullptr) blocked = seq.get();
      ++refusals;
      ++next;
      continue;
    }
    const auto index = first_lower_priority(running_, seq->rank) - running_.cbegin() - 1;
    now.running.insert(now.running.begin() + index, view_of(*seq));
    now.available_pages = cache_.available_pages();
    now.arrivals = arrivals();
    // Its request's next choice may have been queued before those that were refused.
    blocked = nullptr;
    refusals = 0;
    next = queued_.begin();
  }
}

// Starts a queued sequence if it may.
Admission Scheduler::consider(const SequencePtr& seq, const Snapshot& now,
                              const Sequence* blocked) {
  if (awaits_leader(*seq) ||
      cache_.awaits_disk(seq->prefetch, seq->reusable(), seq->provenance(), sizer_.token_seconds()))
    return Admission::kNoBudget;
  const auto outranking = [&](const Sequence& own) {
    return static_cast<int>(first_lower_priority(running_, own.rank) - running_.cbegin());
  };
  const int pages = cache_.pages_for(seq->known());
  if (blocked != nullptr &&
      !may_pass(now, outranking(*blocked), cache_.pages_for(blocked->known()) + pages, limits_))
    return Admission::kNoPages;
  // A hit is no longer than its match. If even that is refused, skip the tree lookup.
  if (!cache_.has_grown(seq->matched, seq->reusable(), seq->provenance())) {
    const Applicant at_best{outranking(*seq), seq->known() - seq->matched.length,
                            pages - cache_.pages_for(seq->matched.length)};
    const Admission verdict = plan_admission(now, at_best, limits_);
    if (verdict == Admission::kNoBudget || (verdict == Admission::kNoPages && blocked != nullptr))
      return verdict;
  }
  const Hit hit = cache_.find(seq->reusable(), seq->provenance());
  seq->matched = hit.matched;
  const Admission verdict = plan_admission(
      now, {outranking(*seq), seq->known() - hit.position, cache_.cost(hit, seq->known())},
      limits_);
  if (verdict == Admission::kNoBudget || follow_leader(*seq, hit.position))
    return Admission::kNoBudget;
  if (verdict == Admission::kAdmit) start(seq, hit);
  return verdict;
}

// Keeps a sequence queued if a running one, its leader, is about to prefill more of their shared
// prefix than is `cached`.
bool Scheduler::follow_leader(Sequence& seq, int cached) {
  seq.leader.reset();
  seq.leader_position = cached;
  const auto mine = seq.reusable();
  if (!seq.scoring() && cache_.resume_point(static_cast<int>(mine.size())) <= cached) return false;
  for (const SequencePtr& other : running_) {
    if (seq.scoring() && other->scores == seq.scores) return true;
    if (other->decoding || other->request->cache_salt != seq.request->cache_salt) continue;
    const int common = common_prefix(seq, mine, *other);
    const int shared =
        cache_.resume_point(std::min({common, seq.prompt_length, other->prompt_length}));
    if (shared > std::max(seq.leader_position, other->committed)) {
      seq.leader = other;
      seq.leader_position = shared;
    }
  }
  if (const SequencePtr leader = seq.leader.lock()) add_branch(*leader, seq.leader_position);
  return awaits_leader(seq);
}

void Scheduler::start(const SequencePtr& seq, const Hit& hit) {
  queued_.erase(seq->rank);
  running_.insert(first_lower_priority(running_, seq->rank), seq);
  seq->slot = free_slots_.back();
  free_slots_.pop_back();
  seq->committed = hit.position;
  seq->decoding = false;
  seq->prefetch = {};
  add_branch(*seq, cache_.resume_point(hit.matched.length));
  add_branch(*seq, cache_.resume_point(seq->request->shared_prefix));
  if (hit.state_slot) runner_.restore(seq->slot, *hit.state_slot);
  seq->table = cache_.acquire(hit, live_state_slot(limits_, seq->slot));
  cache_.extend(seq->table, seq->known());
  if (!seq->admitted) {
    seq->admitted = Clock::now();
    seq->cached_tokens = seq->committed;
    totals_.cached_tokens += seq->committed;
    totals_.loaded_tokens += hit.loads() ? hit.position : 0;
    totals_.unresumed_tokens += hit.matched.length - hit.position;
    if (seq->matcher) matchers_.push_back(seq->matcher);
    enqueue(backlog_.leave(*seq));
  }
  runner_.start(seq->slot, seq->sampling(), {seq->tokens, static_cast<size_t>(seq->prompt_length)});
}

}  // namespace tessera
