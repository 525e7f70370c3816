// Which members of an UnorderedList are written. A grammar would need rules for every subset, so a
// match makes only the subsets that it comes to.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "text/grammar/rules.h"
#include "text/tokenizer/flat_map.h"

namespace tessera::grammar {

class Subsets {
 public:
  using Id = int32_t;  // 0 is the empty subset of every list.

  // For a Rule::Kind::kIfAvailable: whether one of its members may come next, and leave a list that
  // can still be completed.
  bool offers(Id id, RuleId rule, const Rules& rules) const;
  bool is_complete(Id id, const UnorderedList& list) const;
  // For a Rule::Kind::kRecord: the subset with its member added.
  Id record(Id id, RuleId rule, const Rules& rules);
  // Keeps a subset of `other` under the same id, if it has one of that id.
  void adopt(const Subsets& other, Id id);

 private:
  struct Counts {
    int written = 0;  // With repeats.
    int distinct = 0;
    int required = 0;

    Counts with(const Member& member, bool again) const;
    // How many more members the list needs.
    int lacking(const UnorderedList& list) const;
  };
  struct Subset {
    std::vector<bool> members;
    Counts counts;

    bool has(size_t member) const { return member < members.size() && members[member]; }
  };

  std::unordered_map<Id, Subset> subsets_{{0, {}}};
  Id last_ = 0;
  FlatMap<uint64_t, Id> recorded_;  // By the earlier subset and the rule.
};

}  // namespace tessera::grammar
