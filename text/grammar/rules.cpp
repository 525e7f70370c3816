#include "text/grammar/rules.h"

#include <utility>

namespace tessera::grammar {

using Kind = Rule::Kind;

Rules::Rules(const ByteSet& alphabet) : alphabet_(alphabet) {
  for (const Kind kind : {Kind::kEmpty, Kind::kChoice, Kind::kEnd}) add({.kind = kind});
  for (size_t byte = 0; byte < single_bytes_.size(); ++byte)
    single_bytes_[byte] = bytes(ByteSet().set(byte));
}

RuleId Rules::add(Rule rule) {
  budget_.spend(2);
  rules_.push_back(std::move(rule));
  return static_cast<RuleId>(rules_.size()) - 1;
}

int32_t Rules::add_list(UnorderedList list) {
  lists_.push_back(std::move(list));
  return static_cast<int32_t>(lists_.size()) - 1;
}

RuleId Rules::bytes(const ByteSet& set) {
  if ((set & alphabet_).none()) return kNever;
  sets_.push_back(set & alphabet_);
  return add({.kind = Kind::kBytes, .value = static_cast<int32_t>(sets_.size()) - 1});
}

RuleId Rules::text(std::string_view bytes) {
  RuleId rest = kEmpty;
  for (size_t i = bytes.size(); i-- > 0;)
    rest = sequence({single_bytes_[static_cast<uint8_t>(bytes[i])], rest});
  return rest;
}

RuleId Rules::control(Token token) { return add({.kind = Kind::kControl, .value = token}); }

RuleId Rules::sequence(std::initializer_list<RuleId> parts) {
  RuleId rest = kEmpty;
  for (size_t i = parts.size(); i-- > 0;) {
    const RuleId part = parts.begin()[i];
    if (part != kEmpty) rest = rest == kEmpty ? part : counted(part, rest, kUnlimited);
  }
  return rest;
}

RuleId Rules::counted(RuleId first, RuleId rest, int limit) {
  if (first == kNever || rest == kNever || limit <= 0) return kNever;
  return add({.kind = Kind::kSequence, .first = first, .rest = rest, .limit = limit});
}

RuleId Rules::choice(std::vector<RuleId> options) {
  std::erase(options, kNever);
  if (options.size() <= 1) return options.empty() ? kNever : options[0];
  return add({.kind = Kind::kChoice, .options = std::move(options)});
}

RuleId Rules::repeat(RuleId rule, int min, int max) {
  if (min > max || (rule == kNever && min > 0)) return kNever;
  RuleId rest = open_choice();
  add_option(rest, kEmpty);
  add_option(rest, counted(rule, rest, max == kUnlimited ? max : max - min));
  for (int i = 0; i < min; ++i) rest = sequence({rule, rest});
  return rest;
}

RuleId Rules::open_choice() { return add({.kind = Kind::kChoice}); }

void Rules::add_option(RuleId choice, RuleId option) {
  if (option != kNever) rules_[choice].options.push_back(option);
}

// Viability spreads up from the terminals, so a recursion without a way out never gains it.
bool Rules::viable(RuleId rule) {
  const RuleId first = std::exchange(settled_, static_cast<RuleId>(rules_.size()));
  std::vector<std::vector<RuleId>> users(settled_ - first);
  std::vector<int> lacking(settled_ - first);  // How many more of its parts must be viable.
  std::vector<RuleId> gained;
  for (RuleId id = first; id < settled_; ++id) {
    const Rule& user = rules_[id];
    int& lacks = lacking[id - first];
    const auto uses = [&](RuleId part) {
      if (part >= first) {
        users[part - first].push_back(id);
      } else if (rules_[part].viable) {
        --lacks;
      }
    };
    if (user.kind == Kind::kSequence) {
      lacks = 2;
      uses(user.first);
      uses(user.rest);
    } else if (user.kind == Kind::kChoice || user.kind == Kind::kQuorum) {
      lacks = user.kind == Kind::kChoice ? 1 : user.limit;
      for (const RuleId option : user.options) uses(option);
    }
    if (lacks <= 0) gained.push_back(id);
  }
  while (!gained.empty()) {
    const RuleId id = gained.back();
    gained.pop_back();
    rules_[id].viable = true;
    for (const RuleId user : users[id - first])
      if (--lacking[user - first] == 0) gained.push_back(user);
  }
  return rules_[rule].viable;
}

}  // namespace tessera::grammar
