// One choice's Constraint, with the mask for its next token.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/constraints/constraint.h"

namespace tessera {

// The scheduler and a worker alternate: a matcher is the worker's from when it needs work() until
// it is ready().
class GrammarMatcher {
 public:
  // The constraint that a request's choices clone, one at a time.
  struct Origin {
    std::shared_ptr<const Constraint> constraint;
    std::mutex mutex;
  };

  // A new matcher needs work().
  GrammarMatcher(std::shared_ptr<Origin> origin, int vocab);

  // True if the next token needs a mask, and so the matcher needs work().
  bool advance(Token token);
  void work();  // Does not throw what the constraint throws.
  bool ready() const { return ready_; }
  // Whether the reply's token at `index` has to wait for a mask.
  bool needs_mask(int index) const { return !ready_ || index >= next_masked_; }

  const std::optional<std::string>& error() const { return error_; }
  std::span<const uint32_t> mask() const { return mask_; }

 private:
  void find_mask();

  std::shared_ptr<Origin> origin_;
  int vocab_;
  std::unique_ptr<Constraint> constraint_;
  std::vector<Token> pending_;  // Sampled, and not yet given to the constraint.
  int generated_ = 0;
  int64_t next_masked_ = 0;
  std::vector<uint32_t> mask_;
  std::optional<std::string> error_;
  std::atomic<bool> ready_ = false;
};

using MatcherPtr = std::shared_ptr<GrammarMatcher>;

}  // namespace tessera
