#include "text/grammar/schema/numbers.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "text/grammar/regex.h"

namespace tessera::grammar {
namespace {

using Key = Automaton::Key;
using AddEdge = Automaton::AddEdge;

constexpr Range only(char code) {
  return {static_cast<char32_t>(code), static_cast<char32_t>(code)};
}

int order_of(int a, int b) { return (a > b) - (a < b); }

// Compares a number with a bound, a character at a time. It takes the syntax on trust.
class Comparison {
 public:
  explicit Comparison(const Bound& bound) : bound_(bound) {}

  Automaton automaton(Budget& budget) const {
    return Automaton::explore(
        {kWhole, 0, 0, 0}, budget, [this](const Key& key, const AddEdge& edge) {
          const State state{key[0], key[1], key[2], key[3]};
          if (state.part == kWhole) {
            if (state.digits == 0) edge(only('-'), {kWhole, 1, 0, 0});
            edge(only('.'), {kFraction, state.negative, 0, whole_order(state)});
          }
          for (char digit = '0'; digit <= '9'; ++digit) edge(only(digit), after(state, digit));
          return holds(state);
        });
  }

 private:
  static constexpr int kWhole = 0, kFraction = 1;

  struct State {
    int part;
    int negative;
    int digits;  // Of this part, up to one more than the bound's.
    int order;   // Of the magnitudes, by the first digits that differ.
  };

  Key after(const State& state, char digit) const {
    const std::string& own = state.part == kWhole ? bound_.value.whole : bound_.value.fraction;
    const auto size = static_cast<int>(own.size());
    const char rival = state.digits < size ? own[state.digits] : '0';
    const int order = state.order != 0 ? state.order : order_of(digit, rival);
    const bool settled = state.part == kFraction && order != 0;
    return {state.part, state.negative, settled ? 0 : std::min(state.digits + 1, size + 1), order};
  }

  int whole_order(const State& state) const {
    const int by_length = order_of(state.digits, static_cast<int>(bound_.value.whole.size()));
    return by_length != 0 ? by_length : state.order;
  }

  bool holds(const State& state) const {
    int order = state.part == kWhole ? whole_order(state) : state.order;
    const int places = state.part == kWhole ? 0 : state.digits;
    if (order == 0 && places < std::ssize(bound_.value.fraction)) order = -1;
    if ((state.negative != 0) != bound_.value.negative) order = 1;
    if (state.negative != 0) order = -order;
    return order == 0 ? !bound_.exclusive : (order < 0) == bound_.upper;
  }

  const Bound& bound_;
};

// Long division. With `places` decimals in the divisor, both are scaled to integers.
Automaton multiples_of(const Decimal& divisor, Budget& budget) {
  constexpr int kBeforePoint = -1;
  const auto places = static_cast<int>(divisor.fraction.size());
  const std::string digits = divisor.whole + divisor.fraction;
  int modulus = INT32_MAX;  // It stays so if the number is larger, and that exhausts the budget.
  std::from_chars(digits.data(), digits.data() + digits.size(), modulus);
  budget.spend(modulus * size_t{10});
  const auto shift = [modulus](int64_t remainder, int digit) {
    return static_cast<int>((remainder * 10 + digit) % modulus);
  };
  return Automaton::explore({0, kBeforePoint}, budget, [&](const Key& key, const AddEdge& edge) {
    int remainder = key[0];
    const int read = key[1];
    if (read == kBeforePoint) {
      edge(only('-'), key);
      edge(only('.'), {remainder, 0});
    }
    for (char digit = '0'; digit <= '9' && read < places; ++digit)
      edge(only(digit), {shift(remainder, digit - '0'), read == kBeforePoint ? read : read + 1});
    for (int place = std::max(read, 0); place < places; ++place) remainder = shift(remainder, 0);
    return remainder == 0;
  });
}

Automaton restricted(Automaton spellings, const NumberLimits& limits, Budget& budget) {
  for (const Bound& bound : limits.bounds) {
    budget.blame(bound.upper ? "maximum" : "minimum");
    spellings = spellings.both(Comparison(bound).automaton(budget), budget);
  }
  for (const Decimal& divisor : limits.divisors) {
    budget.blame("multipleOf");
    spellings = spellings.both(multiples_of(divisor, budget), budget);
  }
  return spellings;
}

Automaton syntax(std::string_view pattern) {
  Budget budget;
  return matching(pattern, budget);
}

}  // namespace

Decimal::Decimal(std::string_view json_number) : negative(json_number.starts_with('-')) {
  json_number.remove_prefix(negative ? 1 : 0);
  const size_t exponent = json_number.find('e');
  std::string digits(json_number.substr(0, exponent));
  auto point = static_cast<int>(std::min(digits.find('.'), digits.size()));
  std::erase(digits, '.');
  if (exponent != std::string_view::npos)
    point += std::stoi(std::string(json_number.substr(exponent + 1)));
  if (point < 1) digits.insert(0, 1 - point, '0');
  point = std::max(point, 1);
  digits.resize(std::max<size_t>(digits.size(), point), '0');
  whole = digits.substr(0, point);
  fraction = digits.substr(point);
  fraction.erase(fraction.find_last_not_of('0') + 1);
  if (whole == "0" && fraction.empty()) negative = false;
}

std::string Decimal::str() const {
  return (negative ? "-" : "") + whole + (fraction.empty() ? "" : ".") + fraction;
}

Automaton number_spellings(const NumberLimits& limits, Budget& budget) {
  static const Automaton integers = syntax(R"(^(0|-?[1-9]\d{0,19})$)");
  static const Automaton floats = syntax(R"(^-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d\d?)?$)");
  static const Automaton decimals =
      syntax(R"(^(?!-0\.?0*$)(?=-?(\d{1,20}|[\d.]{1,16})$)-?(0|[1-9]\d*)(\.\d+)?$)");
  if (limits.bounds.empty() && limits.divisors.empty()) return limits.integer ? integers : floats;
  return restricted(limits.integer ? integers : decimals, limits, budget);
}

std::optional<std::vector<std::string>> list_integers(const NumberLimits& limits, size_t max,
                                                      Budget& budget) {
  if (!limits.integer) return std::nullopt;
  const Automaton spellings = number_spellings(limits, budget);
  std::vector<std::string> integers;
  std::vector<std::pair<int, std::string>> pending{{0, ""}};  // A state, and the text up to it.
  while (!pending.empty()) {
    const auto [index, text] = std::move(pending.back());
    pending.pop_back();
    budget.spend(1);
    const Automaton::State& state = spellings.states()[index];
    if (state.accepts) integers.push_back(text);
    if (integers.size() > max) return std::nullopt;
    for (const Automaton::Edge& edge : state.edges)
      for (char32_t code = edge.on.first; code <= edge.on.last; ++code)
        pending.emplace_back(edge.target, text + static_cast<char>(code));
  }
  return integers;
}

bool meets(const Decimal& number, const NumberLimits& limits, Budget& budget) {
  if (limits.bounds.empty() && limits.divisors.empty()) return true;
  const std::string text = number.str();
  return !restricted(exactly({text}, budget), limits, budget).empty();
}

}  // namespace tessera::grammar
