#include "text/grammar/subsets.h"

#include <algorithm>
#include <utility>

namespace tessera::grammar {

Subsets::Counts Subsets::Counts::with(const Member& member, bool again) const {
  return {written + 1, distinct + (again ? 0 : 1), required + (member.required ? 1 : 0)};
}

int Subsets::Counts::lacking(const UnorderedList& list) const {
  return std::max(list.required - required, list.min - distinct);
}

bool Subsets::offers(Id id, RuleId rule, const Rules& rules) const {
  const Subset& subset = subsets_.at(id);
  const UnorderedList& list = rules.list_of(rule);
  if (subset.counts.written == list.max) return false;
  for (int index = rules[rule].begin; index < rules[rule].end; ++index) {
    const Member& member = list.members[index];
    const bool again = subset.has(index);
    if ((again && !member.repeats) || !rules[member.rule].viable) continue;
    const Counts counts = subset.counts.with(member, again);
    if (counts.lacking(list) <= list.max - counts.written) return true;
  }
  return false;
}

bool Subsets::is_complete(Id id, const UnorderedList& list) const {
  return subsets_.at(id).counts.lacking(list) == 0;
}

Subsets::Id Subsets::record(Id id, RuleId rule, const Rules& rules) {
  const UnorderedList& list = rules.list_of(rule);
  const int index = rules[rule].begin;
  const bool again = subsets_.at(id).has(index);
  if (again && list.max == kUnlimited) return id;  // Its masks serve again.
  const uint64_t key = static_cast<uint64_t>(id) << 32 | static_cast<uint32_t>(rule);
  if (const Id* known = recorded_.find(key)) return *known;

  Subset larger = subsets_.at(id);
  larger.members.resize(list.members.size());
  larger.members[index] = true;
  larger.counts = larger.counts.with(list.members[index], again);
  subsets_.emplace(++last_, std::move(larger));
  recorded_.assign(key, last_);
  return last_;
}

void Subsets::adopt(const Subsets& other, Id id) {
  const auto subset = other.subsets_.find(id);
  if (subset == other.subsets_.end()) return;
  subsets_.insert(*subset);
  last_ = std::max(last_, id);
}

}  // namespace tessera::grammar
