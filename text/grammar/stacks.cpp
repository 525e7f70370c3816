#include "text/grammar/stacks.h"

#include <algorithm>
#include <functional>
#include <set>
#include <string_view>
#include <utility>

namespace tessera::grammar {
namespace {

// No schema comes near these, but a GBNF grammar can be ambiguous without bound.
constexpr size_t kMaxTops = size_t{1} << 23;
constexpr int kMaxMergeDepth = 4096;

void require_tractable(bool tractable) {
  if (!tractable) throw GrammarError("the grammar is too ambiguous to follow");
}

}  // namespace

Stacks::Stacks() { intern({}); }

Stacks::Id Stacks::intern(std::span<const Top> tops) {
  uint64_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(tops.data()), tops.size_bytes()});
  for (; const Id* known = by_hash_.find(hash); ++hash)
    if (std::ranges::equal(this->tops(*known), tops)) return *known;
  require_tractable(tops_.size() < kMaxTops);
  const auto id = static_cast<Id>(starts_.size()) - 1;
  tops_.insert(tops_.end(), tops.begin(), tops.end());
  starts_.push_back(tops_.size());
  by_hash_.assign(hash, id);
  return id;
}

Stacks::Id Stacks::pop(std::span<const Top> tops) {
  if (tops.size() == 1) return tops[0].below;
  const Id key = intern(tops);
  if (const Id* known = popped_.find(key)) return *known;
  std::vector<Top> all;
  for (const Top& top : tops) {
    const std::span<const Top> below = this->tops(top.below);
    all.insert(all.end(), below.begin(), below.end());
  }
  require_tractable(++merge_depth_ < kMaxMergeDepth);
  const Id id = merge(std::move(all));
  --merge_depth_;
  popped_.assign(key, id);
  return id;
}

Stacks::Id Stacks::merge(std::vector<Top> tops) {
  std::sort(tops.begin(), tops.end());
  tops.erase(std::unique(tops.begin(), tops.end()), tops.end());
  std::vector<Top> merged;
  for (auto first = tops.begin(); first != tops.end();) {
    const auto last = std::find_if(first, tops.end(), [&](const Top& top) {
      return top.rule != first->rule || top.count != first->count;
    });
    merged.push_back({first->rule, first->count, pop({first, last})});
    first = last;
  }
  return intern(merged);
}

Stacks::Id Stacks::unfold(Id id, const Rules& rules) {
  std::vector<Top> pending(tops(id).begin(), tops(id).end()), terminals;
  std::set<Id> resumed;  // A repeat of what may be empty comes back to the same stacks.
  while (!pending.empty()) {
    const auto [rule_id, count, below] = pending.back();
    pending.pop_back();
    const Rule& rule = rules[rule_id];
    if (!rule.viable) continue;
    switch (rule.kind) {
      case Rule::Kind::kEmpty:
        if (resumed.insert(below).second)
          pending.insert(pending.end(), tops(below).begin(), tops(below).end());
        break;
      case Rule::Kind::kChoice:
        for (const RuleId option : rule.options) pending.push_back({option, count, below});
        break;
      case Rule::Kind::kSequence:
        if (count < rule.limit) {
          const int next = rule.limit == kUnlimited ? 0 : count + 1;
          pending.push_back({rule.first, 0, push({rule.rest, next, below})});
        }
        break;
      case Rule::Kind::kQuorum: pending.push_back({rule.first, 0, below}); break;
      case Rule::Kind::kIfAvailable:
        if (subsets_.offers(count, rule_id, rules))
          pending.push_back({rule.first, 0, push({rule.rest, count, below})});
        break;
      case Rule::Kind::kIfComplete:
        if (subsets_.is_complete(count, rules.list_of(rule_id)))
          pending.push_back({rule.first, 0, below});
        break;
      case Rule::Kind::kRecord:
        pending.push_back({rule.rest, subsets_.record(count, rule_id, rules), below});
        break;
      default: terminals.push_back({rule_id, 0, below});
    }
  }
  return merge(std::move(terminals));
}

// A set is made after those below it, so one pass down marks them and one pass up copies them.
void Stacks::keep_only(std::span<Id* const> ids) {
  const auto size = static_cast<Id>(starts_.size()) - 1;
  std::vector<bool> live(size);
  for (const Id* id : ids) live[*id] = true;
  for (Id id = size; id-- > 0;)
    if (live[id])
      for (const Top& top : tops(id)) live[top.below] = true;

  Stacks kept;
  std::vector<Id> renamed(size, kNone);
  for (Id id = 0; id < size; ++id) {
    if (!live[id]) continue;
    std::vector<Top> copies(tops(id).begin(), tops(id).end());
    for (Top& top : copies) {
      top.below = renamed[top.below];
      kept.subsets_.adopt(subsets_, top.count);  // Any count may name a subset.
    }
    renamed[id] = kept.intern(copies);
  }
  for (Id* id : ids) *id = renamed[*id];
  *this = std::move(kept);
}

}  // namespace tessera::grammar
