// What each slot's next span starts from: the token that it sampled last, the drafts after that,
// that token's position, and how many of its last drafts were accepted. It stays on the device, so
// a step can be launched before it is known.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/runner.h"

namespace tessera {

// A view of one block of memory, which is copied whole between stages.
class PendingTokens {
 public:
  PendingTokens() = default;
  PendingTokens(const RunnerLimits& limits, void* memory)
      : slots_(limits.slots), each_(1 + limits.max_drafts), words_(static_cast<int32_t*>(memory)) {}

  static size_t bytes(const RunnerLimits& limits) { return PendingTokens(limits, nullptr).bytes(); }
  // Row 0 is the sampled token. A step's list of tokens names these as EmbedOp takes them.
  static Token name(const RunnerLimits& limits, int slot, int row) {
    return ~(slot * (1 + limits.max_drafts) + row);
  }

  PendingTokens copy_at(void* memory) const {
    PendingTokens copy = *this;
    copy.words_ = static_cast<int32_t*>(memory);
    return copy;
  }

  size_t bytes() const { return sizeof(int32_t) * slots_ * (each_ + 2); }
  Token* data() const { return words_; }
  Token* tokens(int slot) const { return words_ + slot * each_; }
  Token* drafts(int slot) const { return tokens(slot) + 1; }
  int32_t* position(int slot) const { return words_ + slots_ * each_ + slot; }
  int32_t* accepted(int slot) const { return position(slot) + slots_; }

 private:
  ptrdiff_t slots_ = 0;
  ptrdiff_t each_ = 0;
  int32_t* words_ = nullptr;
};

}  // namespace tessera
