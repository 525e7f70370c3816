#include "text/grammar/speller.h"

namespace tessera::grammar {
namespace {

struct Step {
  RuleId character;
  int state;
};

// For each state, the fewest characters from there to one that accepts.
std::vector<int> distances(const Automaton& set, const std::vector<std::vector<Step>>& steps) {
  std::vector<int> distance(steps.size(), kUnlimited), queue;
  std::vector<std::vector<int>> sources(steps.size());
  for (int state = 0; state < std::ssize(steps); ++state) {
    for (const Step& step : steps[state]) sources[step.state].push_back(state);
    if (!set.states()[state].accepts) continue;
    distance[state] = 0;
    queue.push_back(state);
  }
  for (size_t done = 0; done < queue.size(); ++done) {
    for (const int source : sources[queue[done]]) {
      if (distance[source] != kUnlimited) continue;
      distance[source] = distance[queue[done]] + 1;
      queue.push_back(source);
    }
  }
  return distance;
}

}  // namespace

RuleId Speller::markup(std::string_view text) {
  for (const ControlToken& tag : tags_)
    if (const size_t at = text.find(tag.spelling); at != std::string_view::npos)
      return rules_.sequence({markup(text.substr(0, at)), rules_.control(tag.id),
                              markup(text.substr(at + tag.spelling.size()))});
  return rules_.text(text);
}

RuleId Speller::strings(const Automaton& set, Escapes escapes, int max_length) {
  std::vector<std::vector<Step>> steps;
  for (const Automaton::State& state : set.states()) {
    std::map<int, std::vector<Range>> by_target;
    for (const Automaton::Edge& edge : state.edges) by_target[edge.target].push_back(edge.on);
    rules_.budget().spend(state.edges.size());
    steps.emplace_back();
    for (auto& [target, ranges] : by_target)
      if (const RuleId rule = character(CharSet(std::move(ranges)), escapes); rule != Rules::kNever)
        steps.back().push_back({rule, target});
  }
  const std::vector<int> distance = distances(set, steps);
  if (distance[0] == kUnlimited || distance[0] > max_length) return Rules::kNever;

  std::vector<RuleId> from(steps.size());
  for (RuleId& rule : from) rule = rules_.open_choice();
  for (size_t state = 0; state < steps.size(); ++state) {
    if (distance[state] == 0) rules_.add_option(from[state], Rules::kEmpty);
    for (const Step& step : steps[state]) {
      // A step is allowed only while there is still room to finish.
      const int limit = max_length == kUnlimited ? kUnlimited : max_length - distance[step.state];
      rules_.add_option(from[state], rules_.counted(step.character, from[step.state], limit));
    }
  }
  return from[0];
}

RuleId Speller::character(const CharSet& set, Escapes escapes) {
  if (set.ranges().empty()) return Rules::kNever;
  std::pair key(escapes, set);
  if (const auto known = characters_.find(key); known != characters_.end()) return known->second;
  static const CharSet ascii{{0, 0x7E}};
  static const CharSet unescaped = ~CharSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  RuleId rule = Rules::kNever;
  if (set.ranges().front().first <= 0x7E && set.ranges().back().last > 0x7E) {
    // Most sets differ only in ASCII, and can share the many rules for the rest.
    rule = rules_.choice({character(set & ascii, escapes), character(set & ~ascii, escapes)});
  } else if (escapes == Escapes::kJson) {
    rule = rules_.choice({utf8(set & unescaped), json_escape(set)});
  } else {
    rule = utf8(set);
  }
  return characters_[std::move(key)] = rule;
}

RuleId Speller::utf8(const CharSet& set) {
  std::vector<RuleId> options;
  ByteSet singles;
  for (const Digits& bytes : split_into_utf8(set)) {
    RuleId rest = Rules::kEmpty;
    for (size_t i = bytes.size(); i-- > 0;) {
      ByteSet allowed;
      for (char32_t byte = bytes[i].first; byte <= bytes[i].last; ++byte) allowed.set(byte);
      if (bytes.size() == 1) {
        singles |= allowed;
      } else {
        rest = rules_.sequence({rules_.bytes(allowed), rest});
      }
    }
    if (bytes.size() > 1) options.push_back(rest);
  }
  options.push_back(rules_.bytes(singles));
  return rules_.choice(std::move(options));
}

// Printable ASCII is never written as \u, and a surrogate never without its partner.
RuleId Speller::json_escape(const CharSet& set) {
  constexpr std::string_view kMeant = "\"\\/\b\f\n\r\t", kWritten = "\"\\/bfnrt";
  ByteSet letters;
  for (size_t i = 0; i < kMeant.size(); ++i)
    if (set.contains(kMeant[i])) letters.set(kWritten[i]);

  std::vector<RuleId> codes;
  const CharSet basic = set & CharSet{{0, 0x1F}, {0x7F, 0xD7FF}, {0xE000, 0xFFFF}};
  for (const Range range : basic.ranges()) codes.push_back(hexadecimal(range));
  const CharSet astral = set & CharSet{{0x10000, kLastCharacter}};
  for (const Range range : astral.ranges())
    for (const Digits& pair :
         split_into_digits({range.first - 0x10000, range.last - 0x10000}, 10, 2))
      codes.push_back(rules_.sequence(
          {hexadecimal({0xD800 + pair[0].first, 0xD800 + pair[0].last}), rules_.text("\\u"),
           hexadecimal({0xDC00 + pair[1].first, 0xDC00 + pair[1].last})}));
  const RuleId coded = rules_.sequence({rules_.text("u"), rules_.choice(std::move(codes))});
  return rules_.sequence({rules_.text("\\"), rules_.choice({rules_.bytes(letters), coded})});
}

RuleId Speller::hexadecimal(Range codes) {
  const auto digit = [this](Range values) {
    ByteSet spellings;
    for (char32_t value = values.first; value <= values.last; ++value)
      spellings.set("0123456789abcdef"[value]).set("0123456789ABCDEF"[value]);
    return rules_.bytes(spellings);
  };
  std::vector<RuleId> options;
  for (const Digits& d : split_into_digits(codes, 4, 4))
    options.push_back(rules_.sequence({digit(d[0]), digit(d[1]), digit(d[2]), digit(d[3])}));
  return rules_.choice(std::move(options));
}

}  // namespace tessera::grammar
