// Where a match stands: a set of stacks, each listing the rules that are still to be matched.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "text/grammar/rules.h"
#include "text/grammar/subsets.h"
#include "text/tokenizer/flat_map.h"

namespace tessera::grammar {

// A set is stored once, as its distinct tops and the set below each. So equal sets have equal ids,
// and an ambiguous grammar, whose stacks may double with every level of nesting, stays small.
class Stacks {
 public:
  using Id = int32_t;
  static constexpr Id kNone = 0;

  struct Top {
    RuleId rule;
    int32_t count;  // See Rule.
    Id below;

    auto operator<=>(const Top&) const = default;
  };

  Stacks();

  // Valid until another set is made.
  std::span<const Top> tops(Id id) const {
    return {tops_.data() + starts_[id], tops_.data() + starts_[id + 1]};
  }

  Id push(const Top& top) { return intern({&top, 1}); }
  // All the stacks below these tops.
  Id pop(std::span<const Top> tops);
  // The same positions, with sequences and choices unfolded until each top is a terminal.
  Id unfold(Id id, const Rules& rules);
  // Frees every set that these do not lead to, and gives them their new ids.
  void keep_only(std::span<Id* const> ids);

 private:
  Id merge(std::vector<Top> tops);
  Id intern(std::span<const Top> tops);

  std::vector<Top> tops_;
  std::vector<size_t> starts_{0};
  FlatMap<uint64_t, Id> by_hash_;
  FlatMap<Id, Id> popped_;
  Subsets subsets_;
  int merge_depth_ = 0;
};

}  // namespace tessera::grammar
