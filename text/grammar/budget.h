// Refusals, and the limit on the work that one request's schemas may cause.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "text/grammar/grammar.h"

namespace tessera::grammar {

[[noreturn]] inline void refuse(std::string_view keyword, std::string_view reason) {
  throw GrammarError("the schema's '" + std::string(keyword) + "' " + std::string(reason));
}

// A unit is about one rule, or one state or edge of an automaton.
class Budget {
 public:
  // Names the keyword that the coming work is for, if it is a schema's. It must outlive that work.
  void blame(std::string_view keyword) { keyword_ = keyword; }

  void spend(size_t units) {
    spent_ += units;
    if (spent_ <= kUnits) return;
    if (keyword_.empty()) throw GrammarError("it is too complex");
    refuse(keyword_, "makes it too complex to enforce");
  }

 private:
  static constexpr size_t kUnits = 2'000'000;

  size_t spent_ = 0;
  std::string_view keyword_ = "properties";
};

}  // namespace tessera::grammar
