#include "text/grammar/schema/unordered.h"

#include <algorithm>
#include <utility>

namespace tessera::grammar {
namespace {

using Kind = Rule::Kind;

struct Entry {
  Member member;
  std::vector<RuleId> parts;  // Its rule, as a flat sequence.
};

void flatten(Rules& rules, RuleId id, std::vector<RuleId>& parts) {
  for (; rules[id].kind == Kind::kSequence && rules[id].limit == kUnlimited; id = rules[id].rest)
    flatten(rules, rules[id].first, parts);
  rules.budget().spend(1);
  if (id != Rules::kEmpty) parts.push_back(id);
}

// The members as a trie, so that a step of the matcher costs as much as there are different ways to
// go on, and not as much as there are members. A branch is entered only while a member under it is
// available, which keeps the model from starting one that it could not finish.
class MemberTrie {
 public:
  // `entries` are sorted by their parts, and are the list's members. `then` follows each.
  MemberTrie(Rules& rules, const std::vector<Entry>& entries, int32_t list, RuleId then)
      : rules_(rules), entries_(entries), list_(list), then_(then) {}

  RuleId if_available(int begin, int end, RuleId first, RuleId rest) {
    return rules_.add({.kind = Kind::kIfAvailable,
                       .value = list_,
                       .first = first,
                       .rest = rest,
                       .begin = begin,
                       .end = end});
  }

  // What is left of these entries after the `depth` parts that they share.
  RuleId branches(int begin, int end, int depth) {
    std::vector<RuleId> options;
    for (int next = begin; begin < end; begin = next) {
      const std::vector<RuleId>& parts = entries_[begin].parts;
      ++next;
      if (depth < std::ssize(parts))
        while (next < end && entries_[next].parts[depth] == parts[depth]) ++next;
      const auto shared = static_cast<int>(
          std::ranges::mismatch(parts, entries_[next - 1].parts).in1 - parts.begin());
      RuleId prefix = Rules::kEmpty;
      for (int i = shared; i-- > depth;) prefix = rules_.sequence({parts[i], prefix});
      const RuleId rest = next - begin == 1 ? record(begin) : branches(begin, next, shared);
      options.push_back(if_available(begin, next, prefix, rest));
    }
    return rules_.choice(std::move(options));
  }

 private:
  RuleId record(int member) {
    return rules_.add({.kind = Kind::kRecord, .value = list_, .rest = then_, .begin = member});
  }

  Rules& rules_;
  const std::vector<Entry>& entries_;
  int32_t list_;
  RuleId then_;
};

RuleId quorum(Rules& rules, RuleId rule, int needed, std::vector<RuleId> parts) {
  return rules.add(
      {.kind = Kind::kQuorum, .first = rule, .limit = needed, .options = std::move(parts)});
}

}  // namespace

RuleId unordered(Rules& rules, const std::vector<Member>& members, int min, int max,
                 const Brackets& brackets) {
  std::vector<Entry> entries;
  std::vector<RuleId> all, required;
  for (const Member& member : members) {
    if (member.required) required.push_back(member.rule);
    if (member.rule == Rules::kNever) continue;
    all.push_back(member.rule);
    flatten(rules, member.rule, entries.emplace_back(Entry{member}).parts);
  }
  const auto size = static_cast<int>(all.size());
  UnorderedList list{.min = min, .max = max, .required = static_cast<int>(required.size())};
  if (std::max(min, list.required) > std::min(max, size)) return Rules::kNever;
  std::ranges::sort(entries, {}, &Entry::parts);
  for (const Entry& entry : entries) list.members.push_back(entry.member);
  const int32_t index = rules.add_list(std::move(list));

  const RuleId after_member = rules.open_choice();
  MemberTrie trie(rules, entries, index, after_member);
  const RuleId member = trie.branches(0, size, 0);
  const auto go_on = [&](RuleId lead, RuleId close) {
    return rules.choice({trie.if_available(0, size, lead, member),
                         rules.add({.kind = Kind::kIfComplete, .value = index, .first = close})});
  };
  rules.add_option(after_member,
                   go_on(brackets.between, rules.sequence({brackets.after_last, brackets.close})));
  const RuleId whole =
      rules.sequence({brackets.open, go_on(brackets.before_first, brackets.close)});

  // Whether a member is viable is not known yet, as its value may lead back to this list.
  required.insert(required.end(), {whole, brackets.between, brackets.close,
                                   quorum(rules, whole, min, std::move(all))});
  const auto needed = static_cast<int>(required.size());
  return quorum(rules, whole, needed, std::move(required));
}

}  // namespace tessera::grammar
