// A rule on which tokens may come next, such as a grammar.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/types.h"

namespace tessera {

// One choice's position in the constraint. Calls may be slow, so they are made off the engine's
// thread, one at a time.
class Constraint {
 public:
  virtual ~Constraint() = default;

  virtual std::unique_ptr<Constraint> clone() const = 0;
  virtual void accept(Token token) = 0;
  // Writes every word of a token mask, as in SampleRow::allowed. It allows at least one token.
  virtual void allow(std::span<uint32_t> mask) = 0;
  // How many of the next tokens may be anything. Those are sampled without waiting for a mask.
  virtual int free_tokens() const { return 0; }
  // Up to `most` tokens that spell text which must come next. Other spellings may be allowed too.
  virtual std::vector<Token> forced(int /*most*/) { return {}; }
};

// A constraint, or none, that a copy clones.
struct OwnedConstraint : std::unique_ptr<Constraint> {
  explicit OwnedConstraint(const Constraint* source)
      : unique_ptr(source != nullptr ? source->clone() : nullptr) {}
  OwnedConstraint(const OwnedConstraint& other) : OwnedConstraint(other.get()) {}
  OwnedConstraint& operator=(const OwnedConstraint&) = delete;

  void allow(std::span<uint32_t> mask) const {
    if (*this) return get()->allow(mask);
    for (uint32_t& word : mask) word = ~0U;
  }
};

}  // namespace tessera
