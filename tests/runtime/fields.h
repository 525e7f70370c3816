// The fields of any small aggregate, so that one check serves every op.
#pragma once

#include <cstddef>
#include <utility>

namespace tessera::test {

// Converts to whatever a field is.
template <size_t>
struct AnyField {
  template <class Field>
  operator Field&() const;
};

template <class Aggregate, size_t... kIndices>
constexpr bool takes_fields(std::index_sequence<kIndices...> /*indices*/) {
  return requires { Aggregate{AnyField<kIndices>{}...}; };
}

template <class Aggregate, size_t kCount = 11>
constexpr size_t count_fields() {
  if constexpr (takes_fields<Aggregate>(std::make_index_sequence<kCount>()))
    return kCount;
  else
    return count_fields<Aggregate, kCount - 1>();
}

// Calls visit(fields...).
template <class Aggregate, class Visit>
void with_fields(const Aggregate& value, Visit visit) {
  constexpr size_t kCount = count_fields<Aggregate>();
  if constexpr (kCount == 1) {
    const auto& [a] = value;
    visit(a);
  } else if constexpr (kCount == 2) {
    const auto& [a, b] = value;
    visit(a, b);
  } else if constexpr (kCount == 3) {
    const auto& [a, b, c] = value;
    visit(a, b, c);
  } else if constexpr (kCount == 4) {
    const auto& [a, b, c, d] = value;
    visit(a, b, c, d);
  } else if constexpr (kCount == 5) {
    const auto& [a, b, c, d, e] = value;
    visit(a, b, c, d, e);
  } else if constexpr (kCount == 6) {
    const auto& [a, b, c, d, e, f] = value;
    visit(a, b, c, d, e, f);
  } else if constexpr (kCount == 7) {
    const auto& [a, b, c, d, e, f, g] = value;
    visit(a, b, c, d, e, f, g);
  } else if constexpr (kCount == 8) {
    const auto& [a, b, c, d, e, f, g, h] = value;
    visit(a, b, c, d, e, f, g, h);
  } else if constexpr (kCount == 9) {
    const auto& [a, b, c, d, e, f, g, h, i] = value;
    visit(a, b, c, d, e, f, g, h, i);
  } else if constexpr (kCount == 10) {
    const auto& [a, b, c, d, e, f, g, h, i, j] = value;
    visit(a, b, c, d, e, f, g, h, i, j);
  } else {
    const auto& [a, b, c, d, e, f, g, h, i, j, k] = value;
    visit(a, b, c, d, e, f, g, h, i, j, k);
  }
}

}  // namespace tessera::test
