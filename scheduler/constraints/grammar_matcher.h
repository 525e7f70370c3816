// One choice's Constraint, with the masks for its next token and for the drafts after that.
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
  GrammarMatcher(std::shared_ptr<Origin> origin, int vocab, int max_forced);

  // True if the next token needs a mask, and so the matcher has come to need work().
  bool advance(Token token);
  // Asks for a mask after each draft too. The matcher then needs work().
  void follow(std::vector<Token> drafts);
  void work();  // Does not throw what the constraint throws.
  bool ready() const { return ready_; }
  // Whether the reply's token at `index` has to wait for a mask.
  bool needs_mask(int index) const { return !ready_ || index >= next_masked_; }

  const std::optional<std::string>& error() const { return error_; }
  // That of the next token, and one after each draft up to the first that is not allowed.
  std::span<const uint32_t> masks() const { return masks_; }
  const std::vector<Token>& forced() const { return forced_; }  // From the next token on.

 private:
  void find_masks();
  bool add_mask(Constraint& constraint);

  std::shared_ptr<Origin> origin_;
  int vocab_;
  int max_forced_;
  std::unique_ptr<Constraint> constraint_;
  std::vector<Token> pending_;  // Sampled, and not yet given to the constraint.
  int generated_ = 0;
  int64_t next_masked_ = 0;
  std::vector<Token> drafts_, forced_;
  std::vector<uint32_t> masks_;
  std::optional<std::string> error_;
  std::atomic<bool> ready_ = false;
};

using MatcherPtr = std::shared_ptr<GrammarMatcher>;

}  // namespace tessera
