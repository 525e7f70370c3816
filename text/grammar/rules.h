// A context-free grammar over bytes and control tokens, as a graph of small rules.
#pragma once

#include <array>
#include <bitset>
#include <climits>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"

namespace tessera::grammar {

using ByteSet = std::bitset<256>;
using RuleId = int32_t;

inline constexpr int kUnlimited = INT_MAX;

// Matching carries a count, so that a limit of a million characters or items costs no more rules
// than one of ten. A choice hands its count on to its options. A sequence with a `limit` applies
// only while the count is below it, and adds one for its `rest`. Everything else starts from 0.
//
// Inside an UnorderedList, the count names the members that are written so far: see Subsets.
struct Rule {
  enum class Kind : uint8_t {
    kEmpty,
    kBytes,
    kControl,
    kEnd,
    kSequence,
    kChoice,
    kQuorum,       // `first`, which is viable only if `limit` of the `options` are.
    kIfAvailable,  // `first` and `rest`, if one of the members [begin, end) may come next.
    kIfComplete,   // `first`, if the list may end here.
    kRecord,       // `rest`, with the member `begin` recorded as written.
  };

  Kind kind;
  bool viable = false;  // Whether it matches anything. See Rules::viable.
  int32_t value = 0;    // The control token, or an index of a set of bytes or of a list.
  RuleId first = 0, rest = 0;
  int limit = kUnlimited;
  int begin = 0, end = 0;
  std::vector<RuleId> options;
};

// A property of an object, or an item of an array.
struct Member {
  RuleId rule;
  bool required = false;
  bool repeats = false;  // It may come any number of times, but counts once towards a minimum.
};

// From `min` to `max` members in any order, each at most once.
struct UnorderedList {
  std::vector<Member> members;
  int min = 0, max = kUnlimited;
  int required = 0;  // How many of the members are.
};

// No rule may lead back to itself before it has matched something.
class Rules {
 public:
  static constexpr RuleId kEmpty = 0;
  static constexpr RuleId kNever = 1;
  static constexpr RuleId kEnd = 2;  // Any token that ends a reply.

  // `alphabet` has the bytes that the model can write. No rule matches another.
  explicit Rules(const ByteSet& alphabet);

  RuleId bytes(const ByteSet& set);
  RuleId text(std::string_view bytes);
  RuleId control(Token token);
  RuleId sequence(std::initializer_list<RuleId> parts);
  RuleId counted(RuleId first, RuleId rest, int limit);
  RuleId choice(std::vector<RuleId> options);
  RuleId optional(RuleId rule) { return choice({kEmpty, rule}); }
  RuleId repeat(RuleId rule, int min, int max);

  // A choice whose options are added later, and so may refer to it.
  RuleId open_choice();
  void add_option(RuleId choice, RuleId option);

  // For unordered.cpp, which builds the rules of a list.
  RuleId add(Rule rule);
  int32_t add_list(UnorderedList list);

  // Settles this for all rules so far: none of them may get more options afterwards.
  bool viable(RuleId rule);

  const Rule& operator[](RuleId id) const { return rules_[id]; }
  const ByteSet& bytes_of(RuleId id) const { return sets_[rules_[id].value]; }
  const UnorderedList& list_of(RuleId id) const { return lists_[rules_[id].value]; }
  Budget& budget() { return budget_; }

 private:
  Budget budget_;
  ByteSet alphabet_;
  std::vector<Rule> rules_;
  std::vector<ByteSet> sets_;
  std::vector<UnorderedList> lists_;
  std::array<RuleId, 256> single_bytes_{};
  RuleId settled_ = 0;
};

}  // namespace tessera::grammar
